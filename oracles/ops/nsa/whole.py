"""The oracle for all of Native Sparse Attention. Each stage's result may be rounded to the input dtype.

Block scores carry the errors of every stage before them, so more than one selection can be valid. The result
is then judged against each of them.
"""

import math
from dataclasses import replace
from itertools import combinations

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.formats import Array
from tilefuzz.core.op import Conventions, need
from tilefuzz.core.ops.nsa import blocks
from tilefuzz.oracles.bounds.arithmetic import Arithmetic, extra_roundoff
from tilefuzz.oracles.bounds.attention import Attention, Operand
from tilefuzz.oracles.expected import EPSILON, Expected
from tilefuzz.oracles.ops.nsa import stages
from tilefuzz.oracles.selection import Selection

# With more valid selections than this, a head's selected branch is only held to the range of their values.
_MOST_SELECTIONS = 10


def whole(inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> dict[str, Expected]:
    length, format = inputs["k"].shape[2], arithmetic.input
    need(length >= inputs["compress_block"], "k and v must be padded to at least compress_block keys.")
    shape = (*inputs["q"].shape[:2], inputs["v"].shape[3])
    if not shape[0]:
        return {"out": Expected.zeros(shape)}
    k_compressed, v_compressed = (_compressed(name, inputs, arithmetic) for name in "kv")
    inputs = stages.one_query_each(inputs)
    attention = stages.attention_for(inputs, arithmetic, conventions)
    q = stages.by_group(inputs["q"], inputs["k"].shape[1])
    k, v = (Operand(stages.only(blocks.first(inputs["seq_lens"], length), inputs[name])) for name in "kv")

    visible = blocks.compressed(inputs, k_compressed.value.shape[2])[:, :, None]
    compressed, _ = attention(q, k_compressed, v_compressed, visible, None)
    probs = attention.probabilities(q, k_compressed, visible)
    probs.bound = np.minimum(probs.bound, 2.0)  # undecided, and so anything that a weight can be
    scores = stages.scores_of(probs, inputs, arithmetic, conventions, length).rounded_to(format)
    choice = stages.choice_of(scores.value, inputs, arithmetic)
    choice = replace(choice, error=choice.error + scores.bound)

    windowed, _ = attention(q, k, v, blocks.in_window(inputs)[:, :, None], None)
    gates = stages.gate(inputs, arithmetic, conventions)["out"].rounded_to(format)

    def result(selected: Expected) -> Expected:
        branches = [branch.rounded_to(format).reshaped(shape) for branch in (compressed, selected, windowed)]
        return stages.gated_sum(branches, gates, arithmetic)

    first, *others = map(result, _selected_branches(attention, q, k, v, choice, inputs))
    return {"out": replace(first, others=others)}


def _compressed(name: str, inputs: Inputs, arithmetic: Arithmetic) -> Operand:
    """Returns the compressed keys or values [query kv_head block dim] that each query sees."""
    if name == "v":  # only keys rotate
        inputs = {key: value for key, value in inputs.items() if key not in ("cos", "sin")}
    if f"{name}_w1" in inputs:
        out = stages.through_mlp(inputs[name], inputs[f"{name}_w1"], inputs[f"{name}_w2"], inputs, arithmetic)
    else:
        out = stages.averaged(inputs[name], inputs[f"{name}_weight"], inputs, arithmetic)
    owner = blocks.owners(inputs)
    out = stages.whole_blocks(out.rearranged(lambda array: array[owner]), blocks.by_query(inputs))
    return Operand(out.value, error=out.rounded_to(arithmetic.input).bound)


def _selected_branches(
    attention: Attention, q: Array, k: Operand, v: Operand, choice: Selection, inputs: Inputs
) -> list[Expected]:
    """Returns the selected branch for the best selection, and then for the other valid selections.

    The n-th of the others holds the n-th valid selection of each head that has so many.
    """
    best = blocks.listed(choice.example(), choice.scores.shape[-1])
    branches = [attention(q, k, v, blocks.in_blocks(inputs, best)[:, :, None], None)[0]]
    certain, possible = choice.certain_and_possible()
    reachable = blocks.in_blocks(inputs, possible)
    for unit in map(tuple, np.argwhere((possible & ~best).any(-1))):
        keys, open_blocks = np.flatnonzero(reachable[unit]), np.flatnonzero(possible[unit] & ~certain[unit])
        slots = choice.k - int(certain[unit].sum())
        if math.comb(len(open_blocks), slots) > _MOST_SELECTIONS:
            options = _any_average(v.value[unit][keys], attention)
        else:
            block = keys // inputs["select_block"]
            visible = [certain[unit][block] | np.isin(block, picks) for picks in combinations(open_blocks, slots)]
            own_k, own_v = (Operand(operand.value[unit][keys]) for operand in (k, v))
            options, _ = attention(q[unit], own_k, own_v, np.array(visible)[:, None], None)
        while len(branches) <= len(options.value):
            value, bound, size = (array.copy() for array in branches[0].arrays)
            branches.append(Expected(value, bound, size))
        for position, branch in enumerate(branches[1 : len(options.value) + 1]):
            for destination, array in zip(branch.arrays, options.arrays, strict=True):
                destination[unit] = array[position]
    return branches


def _any_average(values: Array, attention: Attention) -> Expected:
    """Returns a bound that holds for any selection among the values [key dim].

    Whatever keys are selected, the result is an average of their values, up to the rounding of its weights.
    """
    arithmetic = attention.arithmetic
    least, most, count = values.min(0), values.max(0), len(values)
    size = np.maximum(-least, most)
    relative = arithmetic.sum_error(2 * count + 8) + 2 * extra_roundoff(arithmetic.input) + 4 * arithmetic.roundoff
    relative += 2 * attention.exp_error + 2 * count * max(arithmetic.input.underflow, arithmetic.underflow)
    bound = (most - least) / 2 + (relative + 4 * EPSILON) * size + (count + 2) * arithmetic.underflow
    return Expected(((most + least) / 2)[None], bound[None], size[None])
