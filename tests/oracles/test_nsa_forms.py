"""NSA's optional forms, MLP compression and several queries, against a plain float64 loop over queries and heads."""

import numpy as np
import pytest

from helpers import build, campaign_cases
from kernels import nsa
from tilefuzz import Precision, UsageError
from tilefuzz.core.ops import OPS
from tilefuzz.core.space import Space
from tilefuzz.fuzz.export.new_case import NewCase
from tilefuzz.oracles import assert_correct
from tilefuzz.oracles.verdict import Judge
from tilefuzz.strategies import cases

MLP = ("k_w1", "k_w2", "v_w1", "v_w2", "cos", "sin")
KERNELS = {
    "nsa_compressed_attention": nsa.compressed_queries, "nsa_selected_attention": nsa.selected_queries,
    "nsa_window_attention": nsa.window_queries, "nsa": nsa.whole_mlp_queries,
}  # fmt: skip
FIELDS = {
    "dtype": "float32", "batch": 4, "seq_len": [43, 3, 9, 26], "q_len": [11, 3, 0, 1], "spare_keys": 2, "kv_heads": 2,
    "group": 3, "head_dim": 7, "value_dim": 5, "hidden": 4, "inner": 6, "k_inner": 9, "v_inner": 2, "rope_dim": 4,
    "compress_block": 4, "compress_stride": 2, "select_block": 6, "top_k": 3, "first_blocks": 1, "last_blocks": 1,
    "window": 5, "values": "normal", "poison": "nan", "seed": 3,
}  # fmt: skip


def inputs_of(op, optional, **changes):
    return build(
        Space.of(OPS[op], optional)
        .where({"q_len": range(99)} if "q_lens" in optional else {})
        .nearest_valid(FIELDS | changes)
    )


def exact(op, inputs):
    optional = [name for name in OPS[op].optional if name in inputs]
    return Judge(OPS[op], inputs, optional, Precision(), OPS[op].resolve_conventions({})).answers


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def attend(q, k, v, scale):
    weights = np.exp(q @ k.T * scale)
    weights /= weights.sum(-1, keepdims=True)
    return weights @ v, weights


def compressed(given, name, x):
    size, rows = given["compress_block"], []
    for start in range(0, len(x) - size + 1, given["compress_stride"]):
        block = x[start : start + size].copy()
        if name == "k" and "cos" in given:
            half = given["cos"].shape[1] // 2
            pairs = block[:, -2 * half :: 2] + 1j * block[:, 1 - 2 * half :: 2]
            pairs *= given["cos"][:, :half] + 1j * given["sin"][:, :half]
            block[:, -2 * half :] = np.hstack([pairs.real, pairs.imag])
        if f"{name}_w1" in given:
            rows.append(sigmoid(np.tensordot(block, given[f"{name}_w1"])) @ given[f"{name}_w2"])
        else:
            rows.append(block.mean(0) * given[f"{name}_weight"])
    return np.reshape(rows, (-1, x.shape[1]))


def one_group(op, given, token, seq, head, length):
    """The result for one query's heads that share a KV head."""
    group = FIELDS["group"]
    heads, scale = slice(head * group, (head + 1) * group), given["scale"]
    q = given["q"][token, heads]
    if op == "nsa_compressed_attention":
        count = len(range(given["compress_block"], length + 1, given["compress_stride"]))
        return attend(q, *(given[f"{name}_compressed"][seq, head, :count] for name in "kv"), scale)[0]
    k, v = (given[name][seq, head, :length] for name in "kv")

    def over_blocks(chosen):
        keys = [key for key in range(length) if key // given["select_block"] in chosen]
        return attend(q, k[keys], v[keys], scale)[0]

    if op == "nsa_selected_attention":
        return over_blocks(given["indices"][token, head])
    windowed = attend(q, k[-given["window"] :], v[-given["window"] :], scale)[0]
    if op == "nsa_window_attention":
        return windowed
    coarse, probs = attend(q, compressed(given, "k", k), compressed(given, "v", v), scale)
    r, c = (given[name] // given["compress_stride"] for name in ("select_block", "compress_block"))
    scores = [
        sum(probs[:, r * block + at :][:, :c].sum() for at in range(r))
        for block in range(-(-length // given["select_block"]))
    ]
    scores[0] = scores[-1] = np.inf
    gates = (sigmoid(given["x"][token] @ given["w1"]) @ given["w2"]).reshape(3, -1, 1)[:, heads]
    return (gates * [coarse, over_blocks(np.argsort(scores)[-given["top_k"] :]), windowed]).sum(0)


def plain(op, inputs):
    given = {name: x.astype(float) if getattr(x, "dtype", None) == np.float32 else x for name, x in inputs.items()}
    counts = inputs.get("q_lens", [1] * len(inputs["seq_lens"]))
    queries = [(seq, n - later) for seq, n in enumerate(inputs["seq_lens"]) for later in reversed(range(counts[seq]))]
    return np.array([
        np.concatenate([one_group(op, given, token, seq, head, length) for head in range(FIELDS["kv_heads"])])
        for token, (seq, length) in enumerate(queries)
    ])  # fmt: skip


def check(op, inputs, bug=None):
    with np.errstate(all="ignore"):
        result = KERNELS[op](**inputs, bug=bug)
    assert_correct(op, inputs, result, conventions={"block_scores": "paper"} if op == "nsa" else None)


def every_argument(op):
    return [name for name in OPS[op].optional if name != "probs"]


@pytest.mark.parametrize(
    ("op", "optional"),
    [
        *((op, ["q_lens"]) for op in KERNELS),
        *(("nsa", each) for each in (MLP, MLP[:2], MLP[2:4], MLP[4:], [*MLP, "q_lens"])),
    ],
)
def test_the_oracle_agrees_with_a_plain_loop(op, optional):
    inputs = inputs_of(op, optional)
    assert np.allclose(exact(op, inputs)["out"].value, plain(op, inputs), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("op", KERNELS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_kernel_passes_only_if_each_query_stops_at_its_position(op, dtype):
    inputs = inputs_of(op, every_argument(op), dtype=dtype, poison="noise")
    check(op, inputs)
    with pytest.raises(AssertionError, match="wrong-value"):
        check(op, inputs, "all_see_all_keys")


@pytest.mark.parametrize("bug", ["rope_not_interleaved", "values_averaged"])
def test_wrong_compression_shows_in_the_whole(bug):
    with pytest.raises(AssertionError, match="wrong-value"):
        check("nsa", inputs_of("nsa", every_argument("nsa"), dtype="float16"), bug)


@pytest.mark.parametrize("op", KERNELS)
def test_one_query_each_is_the_same_problem_as_without_q_lens(op):
    without, packed = inputs_of(op, []), inputs_of(op, ["q_lens"], q_len=[1] * 4)
    for name, value in OPS[op].with_neutral_arguments(without, ["q_lens"]).items():
        assert np.array_equal(value, packed[name], equal_nan=True), name
    assert np.array_equal(exact(op, without)["out"].bound, exact(op, packed)["out"].bound)


@pytest.mark.parametrize("op", KERNELS)
def test_a_call_may_have_no_queries(op):
    inputs = inputs_of(op, every_argument(op), q_len=[0] * 4)
    assert exact(op, inputs)["out"].shape == (0, 6, 5)


def test_a_key_is_dead_only_if_no_query_sees_it():
    k = inputs_of("nsa_window_attention", ["q_lens"])["k"]
    live = [np.flatnonzero(~np.isnan(keys)).tolist() for keys in k[:, 0, :, 0]]
    assert live == [list(range(28, 43)), [0, 1, 2], [], list(range(21, 26))]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q_lens": np.array([1, 1, 1, 1])}, "add up to the 15 rows"),
        ({"q_lens": np.array([16, -1, 0, 0])}, "not be negative"),
        ({"v_w2": None}, "v_w1 and v_w2 go together"),
        ({"sin": None}, "cos and sin go together"),
        ({"compress_block": 2}, "axis position"),
    ],
)
def test_senseless_inputs_are_refused(change, message):
    with pytest.raises(UsageError, match=message):
        assert_correct("nsa", inputs_of("nsa", every_argument("nsa")) | change, np.zeros(1))


def test_huge_tensors_need_one_query_each():
    assert campaign_cases("nsa", 1, where={"strides": "past_int32"}, optional=MLP)
    with pytest.raises(UsageError, match="do not go with q_lens"):
        cases("nsa", where={"strides": "past_int32"}, optional="q_lens")


def test_presets_turn_on_no_optional_argument():
    assert not any(NewCase(name, {}, []).case(OPS["nsa"], ()).optional for name in OPS["nsa"].presets)
