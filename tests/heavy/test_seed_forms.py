"""Other forms of the same kernels: PyPTO's with NZ caches, and the elementwise harness on a TensorCore mesh."""

import json
import subprocess
import sys
import textwrap

import pytest

from helpers import ENVIRONMENT
from tilefuzz.core.errors import UsageError
from tilefuzz.targets.frameworks.pallas.elementwise import elementwise

SMALL = {"dtype": "float32", "rows": [3], "cols": [130]}


def test_the_nz_models_run_clean(project):
    result = project.run(target="model.pypto*_nz", cases=20)
    ran = {each["name"]: each["cases"] for each in result.json["targets"]}
    assert (result.status, ran) == (0, {"model.pypto_mla_nz": 20, "model.pypto_mla_imm_scalar_nz": 20}), result.out


@pytest.mark.parametrize(("cache", "kinds"), [("tiles", set()), ("rows", {"wrong-value"})])
def test_an_nz_model_needs_its_pages_in_strips(project, cache, kinds):
    project.write(f"""
        from tilefuzz.targets.builtin import pypto_models
        from tilefuzz.targets.declare import DECLARED

        (model,) = (each.function for each in DECLARED if each.spec.name == "model.pypto_mla_nz")

        def rows(cache):
            return cache.reshape(len(cache), 2, 2, 16, 16)

        def tiles(cache):
            return cache.reshape(len(cache), 2, 16, 2, 16).transpose(0, 3, 1, 2, 4)

        sizes = dict.fromkeys(["head_dim", "rope_dim", "block_size", "seq_len"], 32)

        @tilefuzz.target("paged_mla", where={{"dtype": "float16", "heads": 4, "values": "normal", **sizes}})
        def kernel(q_nope, q_rope, k_nope_cache, k_rope_cache, v_cache, block_table, seq_lens, scale):
            caches = map({cache}, (k_nope_cache, k_rope_cache, v_cache))
            return model(q_nope, q_rope, *caches, block_table, seq_lens, scale, head_tile=2)
    """)
    assert {each["kind"] for each in project.run(target="k.py::kernel", cases=5).target["findings"]} == kinds


@pytest.mark.parametrize("name", ["divide", "exp"])
def test_the_mesh_form_runs_in_the_tpu_interpreter(project, name):
    result = project.run("--where", "form=mesh", "--where", "disable_checks=True", target=f"pallas.tpu_{name}", cases=3)
    assert (result.status, result.target["cases"], result.target["declined"]) == (0, 3, 0), result.out
    assert "Pallas TPU interpreter" in result.target["ran_on"]


def test_a_wrong_function_on_a_mesh_is_caught(project):
    project.write(f"""
        harness = tilefuzz.pallas.elementwise(lambda x, y: x - y, form="mesh")

        @tilefuzz.target("add", framework="jax", where={SMALL})
        def kernel(x, y):
            return harness(x, y)
    """)
    assert project.run(cases=2).finding["kind"] == "wrong-value"


def test_a_case_without_the_knobs_replays_on_a_builtin(project):
    project.write(f"""
        @tilefuzz.target("add", framework="jax", where={SMALL})
        def kernel(x, y):
            return x - y
    """)
    result = project.cli("replay", project.run(cases=2).finding["id"], "--target", "pallas.tpu_add")
    assert result.status == 0 and "Pallas TPU interpreter" in result.out, result.out


def test_each_form_lowers_for_a_tpu_with_the_flags_that_it_was_given():
    script = """
        import json, re
        import jax, numpy as np, tilefuzz

        tile = jax.ShapeDtypeStruct((8, 128), "float32")
        mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("mine",))
        for form in ("pallas_call", "mesh"):
            for flags in ([], ["disable_bounds_checks"], ["disable_semaphore_checks"]):
                kernel = tilefuzz.pallas.elementwise(lambda x: -x, form=form, **dict.fromkeys(flags, True))
                nested = jax.shard_map(kernel, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
                for function in (kernel, jax.jit(nested)):
                    traced = function.trace(tile)
                    text = traced.lower(lowering_platforms=("tpu",)).as_text()
                    lowered = re.findall(r"(disable_\\w+_checks)\\S* true", text)
                    print(json.dumps([form, flags, lowered, "tpu_custom_call" in text, str(traced.jaxpr)]))
    """
    command, env = [sys.executable, "-c", textwrap.dedent(script)], ENVIRONMENT | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and len(done.stdout.splitlines()) == 12, done.stderr
    for form, flags, lowered, is_kernel, jaxpr in map(json.loads, done.stdout.splitlines()):
        assert is_kernel and lowered == flags
        assert ("pallas_call[" in jaxpr) == (form == "pallas_call")
        assert form == "pallas_call" or jaxpr.count("shard_map[") == 1


def test_an_unknown_form_is_refused():
    with pytest.raises(UsageError, match="pallas_call"):
        elementwise(abs, form="grid")
