"""The ops of LLM layers: their references beside other libraries', their gradients, and their sample faults."""

from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest
import torch
from first_failure import first_failures

from helpers import KERNELS, build, campaign_cases
from kernels import llm_recurrences  # noqa: F401  (it declares its targets)
from tilefuzz.core.nibbles import e2m1_codes
from tilefuzz.core.ops import OPS
from tilefuzz.core.precision import Precision
from tilefuzz.oracles import assert_correct
from tilefuzz.oracles.answers import compute_answers
from tilefuzz.targets.builtin import torch_layers
from tilefuzz.targets.declare import DECLARED

FILES = sorted(file.name for file in KERNELS.glob("llm_*.py"))
# These take hundreds of cases or huge tensors, and the last is missed. benchmarks/llm_ops.py runs them.
LATE = {
    "window_starts_a_key_late", "sink_in_two_splits", "short_last_tile_group", "route_biased_weights_at_one_shape",
    "cache_int32_offset", "delta_rounds_decay",
}  # fmt: skip


def answers_and_tensors(op, **where):
    for case in campaign_cases(op, 25, where={"dtype": "float32", "values": "normal"} | where):
        inputs = build(case)
        answers = compute_answers(OPS[op], inputs, Precision(), OPS[op].resolve_conventions({}))
        tensors = {name: torch.from_numpy(x) if isinstance(x, np.ndarray) else x for name, x in inputs.items()}
        yield {name: answer.value for name, answer in answers.items()}, tensors


def assert_close(value, other):
    np.testing.assert_allclose(value, other.numpy(), rtol=1e-3, atol=1e-4)


def test_the_delta_rule_is_that_of_flash_linear_attention():
    from fla.ops.gated_delta_rule.naive import naive_recurrent_gated_delta_rule

    for answers, given in answers_and_tensors("gated_delta_rule", seq_len=range(1, 70)):
        for sequence, (start, stop) in enumerate(pairwise(given["cu_seqlens"].tolist())):
            own = {name: given[name][None, start:stop] for name in ("q", "k", "v", "g", "beta")}
            out, state = naive_recurrent_gated_delta_rule(
                **own,
                scale=given["scale"],
                initial_state=given["initial_state"][None, sequence],
                output_final_state=True,
            )
            assert_close(answers["out"][start:stop], out[0])
            assert_close(answers["final_state"][sequence], state[0])


def test_rope_is_that_of_flash_linear_attention():
    from fla.modules.rotary.ops import rotary_embedding_ref

    for answers, given in answers_and_tensors("rope"):
        cos, sin = given["cos_sin"][given["positions"]].chunk(2, -1)
        for name in "qk":
            assert_close(
                answers[f"{name}_out"], rotary_embedding_ref(given[name][None], cos, sin, given["interleaved"])[0]
            )


def test_sinks_and_alibi_are_an_extra_key_and_a_mask_in_torch():
    where = {"causal": True, "window": None, "softcap": None, "seq_len": range(1, 70)}
    for answers, given in answers_and_tensors("varlen_attention", **where):
        spans = (pairwise(given[f"cu_seqlens_{side}"].tolist()) for side in "qk")
        for (first, end), (first_key, key_end) in zip(*spans, strict=True):
            q = given["q"][first:end].transpose(0, 1)
            k, v = (
                torch.nn.functional.pad(given[name][first_key:key_end].transpose(0, 1), (0, 0, 0, 1)) for name in "kv"
            )
            age = torch.arange(first - end, 0)[:, None] - torch.arange(first_key - key_end, 0)
            mask = (-given["alibi_slopes"][:, None, None] * age).masked_fill(age < 0, -torch.inf)
            mask = torch.cat([mask, given["sinks"][:, None, None].expand(-1, len(age), 1)], -1)
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=given["scale"], enable_gqa=True)
            assert_close(answers["out"][first:end], out.transpose(0, 1))


def test_an_expert_may_round_its_activation_to_a_subnormal():
    inputs = {"x": np.float16([[1]]), "w1": np.float16([[[-18], [1000]]]), "w2": np.float16([[[1000]]])}
    inputs |= {"topk_weights": np.float32([[1]]), "topk_ids": np.int32([[0]])}
    out = torch_layers.fused_moe(**{name: torch.from_numpy(x) for name, x in inputs.items()})
    assert_correct("fused_moe", inputs, out)
    with pytest.raises(AssertionError):
        assert_correct("fused_moe", inputs, 2 * out)


def test_a_chunk_may_round_its_decayed_scores_to_subnormals():
    (kernel,) = (target for target in DECLARED if target.spec.name == "ok_delta_rounds_summed_gates")
    fields = {"dtype": "float16", "key_dim": 5, "value_dim": 3, "seq_len": [366], "decay": "strong", "scale": 0.02}
    inputs = build(kernel.spec.space.nearest_valid(fields | {"values": "integers", "seed": 2138474100}))
    assert_correct("gated_delta_rule", inputs, kernel.function(**inputs))


def test_four_bit_codes_are_those_of_ml_dtypes():
    numbers = np.arange(-1024, 1025) / 128
    assert np.array_equal(e2m1_codes(numbers), numbers.astype(ml_dtypes.float4_e2m1fn).view(np.uint8))


@pytest.mark.parametrize("file", FILES)
def test_each_fault_is_found(file):
    names = [name for name, case in first_failures(f"{KERNELS / file}::bad_*", 15).items() if case is None]
    later = [name for name in names if name.removeprefix("bad_") not in LATE]
    assert [name for name in later if not first_failures(f"{KERNELS / file}::{name}", 400)[name]] == []


@pytest.mark.parametrize("file", FILES)
def test_no_twin_is_blamed(file):
    assert set(first_failures(f"{KERNELS / file}::ok_*", 15).values()) == {None}


GRADIENTS = """
    import torch
    from tilefuzz.targets.builtin import torch_layers

    def delta_rule(q, k, v, g, beta, cu_seqlens, scale, initial_state):
        from fla.ops.gated_delta_rule.naive import naive_recurrent_gated_delta_rule

        parts = zip(*(x[None].tensor_split(cu_seqlens[1:-1], 1) for x in (q, k, v, beta, g)), initial_state[:, None])
        pairs = [naive_recurrent_gated_delta_rule(*own, scale, state, True) for *own, state in parts]
        return torch.cat([out[0] for out, _ in pairs]), torch.cat([state for _, state in pairs])

    def conv(x, weight, states, cu_seqlens, state_indices, has_initial_state, bias, silu):
        new = states.clone()
        out = torch_layers.causal_conv1d(x, weight, new, cu_seqlens, state_indices, has_initial_state, bias, silu)
        states.copy_(new.detach())
        return out

    class Steeper(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: 1.25 * gradient)

    def steeper(function):
        def kernel(**inputs):
            first = next(name for name in inputs if name in ("q", "x"))
            return function(**inputs | {{first: Steeper.apply(inputs[first])}})
        return functools.wraps(function)(kernel)

    import functools
    function = {function}
    for name, kernel in (("own_sound", function), ("own_faulty", steeper(function))):
        tilefuzz.target("{op}", name=name, framework="torch", backward=True, where={{"dtype": "float32"}})(kernel)
"""


@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("varlen_attention", "torch_layers.varlen_attention"),
        ("fused_moe", "torch_layers.fused_moe"),
        ("gated_delta_rule", "delta_rule"),
        ("causal_conv1d", "conv"),
    ],
)
def test_gradients_are_judged(project, op, function):
    project.write(GRADIENTS.format(op=op, function=function))
    found = first_failures(f"{project.folder}/k.py::own_*", 12)
    assert found["own_sound"] is None and found["own_faulty"]
