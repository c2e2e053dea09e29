"""What a user's op can declare: ragged lengths, tables, distinct indices, packed data, several updated arguments."""

import itertools

import numpy as np
import pytest

import tilefuzz
from in_process import findings_of
from tilefuzz import BlockTable, Lengths, Offsets, Size, Tensor, oracles
from traced import some_inputs

FLOAT32 = {"dtype": "float32"}


@tilefuzz.op(
    {"x": "token dim", "offsets": Offsets("seq", total="token")},
    where=FLOAT32 | {"seq": range(1, 9), "token": range(1, 300), "dim": range(1, 9)},
)
def ragged_sum(x, offsets):
    return np.stack([x[start:end].sum(0) for start, end in itertools.pairwise(offsets)])


@tilefuzz.op(
    {
        "cache": "page slot dim",
        "table": BlockTable("seq column", below="page", lengths="seq_lens", page_size="slot"),
        "seq_lens": Lengths("seq", high="column*slot"),
    },
    where={**FLOAT32, **dict.fromkeys(("page", "slot", "dim", "seq", "column"), range(1, 17))},
)
def paged_sum(cache, table, seq_lens):
    pages = [row[: -(-length // cache.shape[1])] for row, length in zip(table, seq_lens, strict=True)]
    rows = [cache[own].reshape(-1, cache.shape[2])[:length] for own, length in zip(pages, seq_lens, strict=True)]
    return np.stack([own.sum(0) for own in rows])


def test_offsets_run_from_zero_to_the_total_in_ragged_steps():
    seen = list(some_inputs(ragged_sum, 100))
    for inputs in seen:
        assert inputs["offsets"][[0, -1]].tolist() == [0, len(inputs["x"])] and (np.diff(inputs["offsets"]) >= 0).all()
    assert sum(len(set(np.diff(inputs["offsets"]))) > 1 for inputs in seen) > 20


def test_ragged_lengths_shrink():
    def kernel(x, offsets):
        return np.stack([x[start:end][:32].sum(0) for start, end in itertools.pairwise(offsets)])

    (finding,) = findings_of(kernel, ragged_sum, 40, {})
    assert list(finding.case["offsets_lengths"]) == [33]


def test_a_sound_paged_kernel_passes_and_a_read_of_a_dead_slot_shows():
    def masks_by_multiplying(cache, table, seq_lens):
        rows = cache[table].reshape(len(table), -1, cache.shape[2])
        return (rows * (np.arange(rows.shape[1]) < seq_lens[:, None])[..., None]).sum(1)

    assert not findings_of(lambda cache, table, seq_lens: paged_sum(cache, table, seq_lens), paged_sum, 60, {})
    findings = findings_of(masks_by_multiplying, paged_sum, 8, {})
    assert {finding.failure.kind.value for finding in findings} == {"reads-dead-memory"}


def test_distinct_indices_are_distinct_and_some_are_padding():
    arguments = {"cache": "slots", "at": Tensor("token", below="slots", unique=True, pad=-1)}
    seen = list(some_inputs(tilefuzz.op(arguments)(lambda cache, at: np.where(at < 0, 0, cache[at])), 100))
    for inputs in seen:
        live = inputs["at"][inputs["at"] != -1]
        assert len(set(live)) == len(live) and ((live >= 0) & (live < len(inputs["cache"]))).all()
    assert 10 < sum((inputs["at"] == -1).any() for inputs in seen) < 90


def test_derived_axes_a_size_and_a_tensor_without_axes():
    arguments = {"x": "m k", "s": "m cdiv(k,128)", "d": "k-1", "scale": "", "width": Size("2*k")}
    op = tilefuzz.op(arguments)(lambda x, s, d, scale, width: x * np.repeat(s, 128, 1)[:, : x.shape[1]] * scale)
    for inputs in some_inputs(op, 40):
        m, k = inputs["x"].shape
        assert [inputs[name].shape for name in ("s", "d", "scale")] == [(m, -(-k // 128)), (k - 1,), ()]
        assert inputs["width"] == 2 * k


def test_an_axis_may_be_empty():
    op = tilefuzz.op({"x": "m n"}, where={"m": [0, 2], **FLOAT32})(lambda x: x.sum(0) + 1)
    (finding,) = findings_of(lambda x: x.sum(0) + bool(len(x)), op, 20, {})
    assert finding.case["m"] == 0


def test_packed_numbers_take_every_code_in_every_nibble():
    def dequantise(w, scale):
        return np.stack([w & 15, w >> 4], -1).astype(np.float32) * scale.astype(np.float32)

    arguments = {"w": Tensor("n", dtype="int4_x2"), "scale": Tensor("1", dtype="float8_e8m0fnu")}
    op = tilefuzz.op(arguments)(dequantise)
    codes = np.concatenate([inputs["w"] for inputs in some_inputs(op, 40)])
    assert codes.dtype == np.uint8 and set(codes & 15) == set(codes >> 4) == set(range(16))
    assert not findings_of(dequantise, op, 30, {})
    assert findings_of(lambda w, scale: dequantise(w, scale)[:, ::-1], op, 30, {})


@pytest.mark.parametrize(
    ("reference", "valid", "invalid"),
    [
        (lambda x: np.argmax(x, -1), [[1], [3]], [[2], [4], [-1]]),
        (lambda x: np.argsort(x, -1), [[[0, 2, 1, 3]], [[0, 2, 3, 1]]], [[[0, 2, 1, 1]], [[2, 0, 1, 3]]]),
    ],
    ids=["argmax", "argsort"],
)
def test_any_valid_choice_among_ties_passes(reference, valid, invalid):
    op, inputs = tilefuzz.op({"x": "m n"})(reference), {"x": np.array([[0, 5, 2, 5]], np.float32)}
    for indices in valid:
        oracles.assert_correct(op, inputs, np.array(indices))
    for indices in invalid:
        with pytest.raises(AssertionError):
            oracles.assert_correct(op, inputs, np.array(indices))


def test_several_updated_arguments_are_each_judged(project):
    project.write("""
        @tilefuzz.op({"x": "n", "k_cache": "slots", "v_cache": "slots",
                      "at": tilefuzz.Tensor("n", below="slots", unique=True)}, where={"dtype": "float32"})
        def write(x, k_cache, v_cache, at):
            k_cache[at], v_cache[at] = x, -x

        @tilefuzz.target(write, inplace=["k_cache", "v_cache"])
        def kernel(x, k_cache, v_cache, at):
            k_cache[at], v_cache[at // 2 * 2] = x, -x
    """)
    assert {finding["output"] for finding in project.run(cases=30).target["findings"]} == {"v_cache"}


def test_a_result_must_have_the_declared_dtype(project):
    project.softmax("", 'where={"dtype": "float16"}, result_dtype="float16"')
    assert project.run(cases=3).finding["kind"] == "wrong-shape"
