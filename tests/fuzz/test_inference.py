"""What `from_example` infers from a reference and one call."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tilefuzz
from tilefuzz.fuzz.reporting.declaration_text import inferred_text
from tilefuzz.targets.adapters import Example, share_weights
from tilefuzz.targets.declare import DECLARED
from traced import some_inputs


def randn(*shapes):
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(shape, generator=generator) for shape in shapes)


CACHE_WRITE = (*randn((4, 16), (32, 16)), torch.tensor([5, -1, 0, 17]))


def op_of(reference, example, **options):
    tilefuzz.from_example(reference, reference, example, **options)
    return DECLARED.pop().spec.space.op


def described(reference, example, **options):
    arguments = op_of(reference, example, **options).declaration.arguments
    return {name: getattr(each, "axes", None) or each for name, each in arguments.items()}


def grouped_attention(q, k, v):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v)


def write_cache(key, cache, slots):
    cache[slots[slots >= 0]] = key[slots >= 0]


def ragged_sum(x, cu_seqlens):
    ends = cu_seqlens.cpu().numpy()
    return torch.stack([x[ends[at] : ends[at + 1]].sum(0) for at in range(len(ends) - 1)])


@pytest.mark.parametrize(
    ("reference", "example", "axes"),
    [
        (lambda a, b: a @ b, randn((64, 64), (64, 64)), {"a": "a_0 a_1", "b": "a_1 b_1"}),
        (lambda a, b: a @ b, [x.numpy() for x in randn((8, 8), (8, 8))], {"a": "a_0 a_1", "b": "a_1 b_1"}),
        (lambda a, b: a @ b, [jnp.asarray(x) for x in randn((8, 8), (8, 8))], {"a": "a_0 a_1", "b": "a_1 b_1"}),
        (lambda x, w: x * w, randn((1, 32, 64), (64,)), {"x": "x_0 x_1 x_2", "w": "x_2"}),
        (
            lambda x, s: x * s.repeat_interleave(128, 1)[:, : x.shape[1]], randn((4, 512), (4, 4)),
            {"x": "x_0 x_1", "s": "x_0 cdiv(x_1,128)"},
        ),
        (
            grouped_attention, randn(*[(2, 4, 16, 8)] * 3),
            {"q": "q_0 q_1*q_1_group q_2 q_3", "k": "q_0 q_1 k_2 q_3", "v": "q_0 q_1 k_2 v_3"},
        ),
    ],
    ids=["equal by chance", "numpy", "jax", "a batch of one", "scales of blocks", "groups of one head"],
)  # fmt: skip
def test_sizes_are_tied_only_where_the_reference_ties_them(reference, example, axes):
    assert described(reference, example) == axes


def test_a_number_that_is_a_size_follows_its_axis_and_others_stay():
    arguments = described(lambda x, n_cols, eps: x.sum(1) / n_cols + eps, (*randn((8, 96)), 96, 1e-6))
    assert arguments["x"] == "x_0 n_cols" and arguments["n_cols"] == tilefuzz.Size("n_cols")
    assert list(arguments["eps"]) == [1e-6]


def test_written_slots_are_distinct_and_the_cache_is_the_result():
    op = op_of(write_cache, CACHE_WRITE)
    slots = tilefuzz.Tensor("key_0", dtype="int64", below="cache_0", unique=True, pad=-1)
    assert (op.declaration.arguments["slots"], op.results) == (slots, ("cache",))


def test_a_call_that_only_pads_changes_nothing():
    op = tilefuzz.op(op_of(write_cache, CACHE_WRITE).declaration.arguments)(write_cache)
    key, cache, _ = CACHE_WRITE
    tilefuzz.oracles.assert_correct(op, {"key": key, "cache": cache, "slots": torch.full((4,), -1)}, cache)


def test_slots_that_are_read_and_then_written_are_distinct():
    def update(state, x, at):
        state[at] = new = state[at] / 2 + x
        return new

    op = op_of(update, (*randn((10, 8), (4, 8)), torch.tensor([7, 2, 9, 0])))
    assert op.declaration.arguments["at"].unique
    # Here the result and the updated argument happen to be the same elements.
    inputs = {"state": torch.ones(1, 2), "x": torch.ones(1, 2), "at": torch.tensor([0])}
    tilefuzz.oracles.assert_correct(op.name, inputs, {"out": inputs["x"] * 1.5, "state": inputs["x"] * 1.5})


@pytest.mark.parametrize(
    ("special", "options"),
    [
        (torch.arange(12).flip(0), {"dtype": "int64", "below": "special_0", "unique": True}),
        (torch.full((6, 6), -torch.inf).triu(1), {"structure": "additive_mask"}),
        (torch.tensor([[1.0, 0, 1, 1]] * 3), {"structure": "zeros_and_ones"}),
    ],
)
def test_permutations_and_masks_stay_so(special, options):
    op = op_of(lambda x, special: (x * 2, special + 0), (*randn((3,)), special))
    assert op.declaration.arguments["special"].options == options
    if special.is_floating_point():
        drawn = np.concatenate([inputs["special"].ravel() for inputs in some_inputs(op.name, 20)])
        assert set(drawn) == set(special.flatten().tolist())


@pytest.mark.parametrize(
    ("reference", "example", "fixed"),
    [
        (lambda x, group_size: x.view(len(x), -1, group_size).amax(-1), (*randn((4, 128)), 128), "group_size"),
        (lambda x, k: x.topk(k).values, (*randn((8, 64)), 8), "k"),
    ],
)
def test_a_setting_that_equals_a_size_by_chance_stays(reference, example, fixed):
    arguments = described(reference, example)
    assert arguments["x"] == "x_0 x_1" and list(arguments[fixed]) == [example[1]]


def test_lengths_that_add_up_to_their_padded_width_are_no_offsets():
    def masked(x, lens):
        return x * (torch.arange(x.shape[1]) < lens[:, None])

    assert op_of(masked, (*randn((3, 16)), torch.tensor([3, 5, 8]))).declaration.arguments["lens"].high == "x_1"


def test_the_batches_of_queries_and_keys_are_tied():
    arguments = described(lambda q, k, cos: (q * cos, k * cos), randn((2, 4, 9, 8), (2, 3, 9, 8), (9, 8)))
    assert (arguments["q"], arguments["k"]) == ("q_0 q_1 q_2 q_3", "q_0 k_1 q_2 q_3")


def test_the_longest_length_follows_the_offsets_and_a_matrix_keeps_its_strides():
    def kernel(x, cu_seqlens, max_seqlen):
        x[0] = 7
        return max_seqlen, x.stride()

    example = Example(kernel, kernel, (randn((8, 40))[0].T, torch.tensor([0, 7, 8, 40]), 32), None)
    x = torch.zeros(5, 3)
    assert example.kernel_for(["a", "b", "c"], ())(x=x, cu_seqlens=torch.tensor([0, 1, 5])) == (4, 1, 5)
    assert (x[0] == 7).all()


def module(**weights):
    made = torch.nn.Module()
    for name, weight in weights.items():
        made.register_parameter(name, torch.nn.Parameter(weight.clone()))
    return made


def test_weights_are_paired_by_value_first_and_a_transposed_one_is_left_alone():
    a, b = randn((4, 4), (4, 4))
    assert share_weights(module(gate=a, up=b), module(w1=b, w2=a)) == {"gate": "w2", "up": "w1"}
    assert share_weights(module(w=a), transposed := module(w=a.T)) == {} and transposed.w.equal(a.T)
    assert share_weights(module(w=a, bias=b), module(w=b, bias=a + 1)) == {"w": "w", "bias": "bias"}
    assert share_weights(module(w=a), other := module(v=b)) == {"w": "v"} and other.v.equal(a)


def test_cumulative_lengths_are_recognised():
    op = op_of(ragged_sum, (*randn((40, 8)), torch.tensor([0, 7, 8, 40], dtype=torch.int32)))
    assert op.declaration.arguments["cu_seqlens"] == tilefuzz.Offsets("cu_seqlens_0", total="x_0")


@pytest.mark.parametrize(("second", "has_empty"), [(7, False), (8, True)])
def test_sequences_are_empty_only_if_one_in_the_example_is(second, has_empty):
    op = op_of(
        ragged_sum,
        (*randn((40, 8)), torch.tensor([0, second, 8, 40], dtype=torch.int32)),
        where={"cu_seqlens_0": [4], "x_0": range(1, 99)},
    )
    assert any(0 in np.diff(inputs["cu_seqlens"]) for inputs in some_inputs(op.name, 60)) == has_empty


def test_floats_are_restricted_only_where_the_reference_or_their_structure_says_so():
    x, y, z = randn((8, 9), (8, 9), (8, 9))
    arguments = op_of(lambda x, y, p: x + y.log() + p, (x.abs(), y.abs(), z.softmax(-1))).declaration.arguments
    assert [each.options for each in arguments.values()] == [{}, {"positive": True}, {"structure": "probabilities"}]


def test_a_modules_weights_are_arguments_and_have_gradients():
    op = op_of(torch.nn.Linear(12, 5), randn((3, 12)), backward=True)
    assert op.results == ("out", "d_input", "d_weight", "d_bias")


def test_optional_arguments_and_a_result_without_axes():
    op = op_of(lambda x, bias, *, scale: (x * scale).sum() + (bias or 0), (*randn((3, 7)), None), kwargs={"scale": 0.5})
    assert list(op.declaration.arguments) == ["x", "scale"] and op.declaration.results["out"].axes == ""


def test_what_was_inferred_can_be_overridden():
    arguments = described(lambda a, b: a @ b, randn((8, 8), (8, 8)), where={"b_1": "a_0"})
    assert arguments == {"a": "a_0 a_1", "b": "a_1 a_0"}
    arguments = described(lambda x, eps: x + eps, (*randn((3, 7)), 1e-6), arguments={"eps": [1e-6, 0.1]})
    assert list(arguments["eps"]) == [1e-6, 0.1]
    assert described(lambda x, w: x * w, randn((3, 7), (7,)), arguments={"x": "m n"}) == {"x": "m n", "w": "n"}


def test_the_printed_declaration_can_be_pasted():
    inferred = op_of(write_cache, CACHE_WRITE)
    pasted = eval(inferred_text(inferred).removeprefix("@"))(write_cache)
    inputs = next(some_inputs(pasted, 1))
    assert list(inputs) == ["key", "cache", "slots"] and inputs["slots"].dtype == np.int64


@pytest.mark.parametrize(
    ("reference", "example", "options", "phrase"),
    [
        (lambda x: x, (1, 2), {}, "the example has no array"),
        (lambda x: x @ x, randn((3, 4)), {}, r"the reference raises on the example.*test_inference.py, line \d+"),
        (lambda x: x.lgamma(), randn((3, 4)), {}, r"cannot bound aten.lgamma.*test_inference.py, line \d+"),
        (lambda x: x + 1, randn((3, 4)), {"backwards": True}, "Did you mean 'backward'"),
        (lambda x: x + 1, randn((3, 4)), {"arguments": {"y": "n"}}, "unknown name in arguments 'y'"),
        (lambda x: x + 1, (torch.ones(3, dtype=torch.complex64),), {}, "dense array of real numbers"),
        (lambda x: x + 1, randn([2] * 9), {}, "9 axes, past the limit of 8"),
        (lambda x, n: x + 1, (*randn((3,)), 2**70), {}, "does not fit 64 bits"),
        (lambda x: x + 1, randn((3,)), {"framework": "jax"}, "its example is in torch"),
        (lambda x: x + 1, randn((3,)), {"name": 5}, "name must be a string"),
        (torch.nn.ReLU, randn((3,)), {}, "an instance of a module"),
        (None, randn((3, 4)), {}, "the kernel is None"),
    ],
)
def test_a_bad_example_is_explained(reference, example, options, phrase):
    with pytest.raises(tilefuzz.UsageError, match=phrase):
        op_of(reference, example, **options)
