"""Every npu.* adapter, through torch's dispatcher and torch_npu's own schemas, onto strict CPU stand-ins.

Run by `make test-npu`, which downloads the wheel. No Ascend code runs.
"""

import os

import pytest

from helpers import with_path
from tilefuzz.targets.builtin import SPECS


def on(chip):
    assert os.path.isfile(os.environ.get("TORCH_NPU_WHEEL", "")), "run this with `make test-npu`"
    return with_path("standin") | {"STANDIN_CHIP": chip}


@pytest.mark.parametrize("chip", ["Ascend910B1", "Ascend950PR"])
def test_each_adapter_runs_clean_on_its_chips_and_is_skipped_on_others(project, chip):
    runs = project.cli("run", "npu.*", "--cases", 16, "--seed", 1, env=on(chip)).json["targets"]
    about = {spec.name: spec.about for spec in SPECS if spec.name.startswith("npu.")}
    family = "950" if "950" in chip else "A2"
    assert {run["name"]: (run["cases"], run["declined"], run["findings"]) for run in runs} == {
        name: (16 * (family in text.rpartition("(")[2]), 0, []) for name, text in about.items()
    }
    assert all(chip in run["skipped"] for run in runs if not run["cases"])


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        ("y, x1.t(), x2, x2_scale, group_list, x1_scale=x1_scale.transpose(0, 1), **options", None),
        ("y, x1.t(), x2, x2_scale, group_list, x1_scale.transpose(0, 1), **options", "exception"),
        ("y, x1.t().contiguous(), x2, x2_scale, group_list, x1_scale=x1_scale.transpose(0, 1), **options", "exception"),
        ("y, x1.t(), x2, x2_scale, group_list, x1_scale=x1_scale, **options", "exception"),
        ("y, x1.t(), x2, x2_scale.flip(2), group_list, x1_scale=x1_scale.transpose(0, 1), **options", "wrong-value"),
    ],
    ids=["right", "argument", "stride", "scale shape", "scale order"],
)
def test_a_wrong_call_is_caught(project, call, kind):
    project.write(f"""
        @tilefuzz.target(
            "add_quant_gmm", framework="torch", device="npu", layout={{"x1": "k m", "x1_scale": "r m pair"}},
            where={{"dtype": "e4m3", "scaling": "mx", "m": 5, "n": 3, "k": 64, "groups": 1, "unused_k": 0}},
        )
        def kernel(y, x1, x2, x1_scale, x2_scale, group_list, group_list_type):
            import torch, torch_npu
            x1_scale, x2_scale = x1_scale.view(torch.uint8), x2_scale.view(torch.uint8)
            options = dict.fromkeys(["x1_scale_dtype", "x2_scale_dtype"], torch_npu.float8_e8m0fnu)
            options["group_list_type"] = group_list_type
            return torch_npu.npu_add_quant_gmm({call})
    """)
    run = project.cli("run", "k.py", "--cases", 10, "--seed", 1, env=on("Ascend950PR")).target
    assert {each["kind"] for each in run["findings"]} == {kind} - {None} and run["cases"] == 10


@pytest.mark.parametrize(("chip", "status"), [("Ascend910B1", 1), ("Ascend950PR", 0)])
def test_torchs_own_gelu_takes_the_tanh_form_before_the_950(project, chip, status):
    project.write("""
        import torch

        @tilefuzz.target("gelu", framework="torch", device="npu", where={"dtype": "float32", "values": "normal"})
        def kernel(x):
            return torch.nn.functional.gelu(x)
    """)
    assert project.run(cases=10, env=on(chip)).status == status
