"""Oracles for quantising. Several scales may be right, and the codes have to go with those that the kernel gave."""

import math
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.formats import E8M0, FLOAT8_E4M3FN, FLOAT8_E4M3FNUZ, FLUSH, FORMATS, INT8, Array, Format, decoded
from tilefuzz.core.nibbles import E2M1, PAIR, e2m1_codes, packed
from tilefuzz.core.op import Conventions, Op
from tilefuzz.core.ops.quantize import block_of
from tilefuzz.oracles.answers import Answers
from tilefuzz.oracles.bounds.arithmetic import Arithmetic, extra_roundoff
from tilefuzz.oracles.expected import EPSILON, Expected

# So that they never divide by zero, kernels take the largest magnitude to be at least something up to these: vLLM's for
# a row or a tensor, and DeepGEMM's for a block.
_ROW_FLOOR, _BLOCK_FLOOR = 1 / 512, 1e-4
# torchao keeps NVFP4's scales to normal numbers.
_LEAST_NORMAL_SCALE = 2.0**FLOAT8_E4M3FN.min_exponent
# vLLM keeps to this, although the format goes up to 240.
_FNUZ_LARGEST = 224.0


def _one_of(choices: list[Array], relative: float, is_free: Array) -> Expected:
    """Returns an answer that is any of some values, give or take a relative error, or any number where `is_free`."""
    first, *others = (
        Expected(value, np.where(is_free, E8M0.largest, relative * value), np.where(is_free, np.inf, value), final=True)
        for value in choices
    )
    return replace(first, others=others)


def _powers_of_two(scales: Array, largest: Array, format: Format, error: float) -> list[Array]:
    """Returns the scales rounded up, so that nothing saturates, and as the MX standard has them."""
    rounded_up = [np.ceil(np.log2(scales * (1 + side * error))) for side in (0, 1, -1)]
    standard = [
        np.floor(np.log2(largest * (1 + side * error))) - math.floor(math.log2(format.largest)) for side in (0, 1, -1)
    ]
    return [2.0 ** np.clip(exponent, -127, 127) for exponent in (*rounded_up, *standard)]


def _scales(inputs: Inputs, format: Format, error: float, conventions: Conventions) -> Expected:
    x, scheme = np.abs(decoded(inputs["x"])), inputs["scheme"]
    starts = np.arange(0, x.shape[1], block_of(inputs, x.shape[1]))
    largest = x.max(keepdims=True) if scheme == "per_tensor" else np.maximum.reduceat(x, starts, 1)
    exact, is_zero = largest * inputs.get("global_scale", 1.0) / format.largest, largest < FLUSH
    if scheme == "nvfp4":
        step, most = FLOAT8_E4M3FN.step(exact), FLOAT8_E4M3FN.largest
        neighbours = [np.rint(exact / step), np.ceil(exact * (1 + error) / step), np.floor(exact * (1 - error) / step)]
        choices = [np.minimum(steps * step, most) for steps in neighbours]
        return _one_of([*choices, np.maximum(choices[0], _LEAST_NORMAL_SCALE)], 0.0, is_zero)
    if scheme in ("mx", "mxfp4") or conventions.get("scales") == "power_of_two":
        answer = _one_of(_powers_of_two(exact, largest, format, error), 0.0, is_zero)
    else:
        other_largest = [exact * format.largest / _FNUZ_LARGEST] * (format is FLOAT8_E4M3FNUZ)
        answer = _one_of([exact, *other_largest], error, is_zero)
    # Below the floor, a scale may be anything from its own value up to the floor's.
    floor = _ROW_FLOOR if scheme in ("per_token", "per_tensor") else _BLOCK_FLOOR
    room = np.maximum(2 * floor / format.largest - exact, 0) * (largest < floor)
    raised = Expected(exact, room, exact, under=FLUSH + 0 * exact, final=True)
    return replace(answer, others=[*answer.others, raised])


def _quotients(inputs: Inputs, scales: Array) -> tuple[Array, Array]:
    """Returns x over its scales, and a mask of the elements that flushing or a missing reciprocal leave open."""
    x = decoded(inputs["x"])
    scales = np.broadcast_to(scales, (len(x), scales.shape[1]))[
        :, np.arange(x.shape[1]) // block_of(inputs, x.shape[1])
    ]
    quotients = np.where(scales == 0, 0.0, x * inputs.get("global_scale", 1.0) / scales)
    is_open = (x != 0) & ((np.abs(x) < FLUSH) | (np.abs(scales) < FLUSH)) | ~np.isfinite(quotients)
    return np.where(np.isfinite(quotients), quotients, 0.0), is_open


def _codes(inputs: Inputs, format: Format, error: float, scales: Array) -> Expected:
    quotients, is_open = _quotients(inputs, decoded(scales))
    value, size = np.clip(quotients, -format.largest, format.largest), np.full_like(quotients, format.largest)
    # Dividing by a power of two rounds nothing, so a tie must go to the even code. For int8, C's round is usual too.
    is_exact = format is not INT8 and (np.abs(np.frexp(decoded(scales))[0]) == 0.5).all() and error < 2.0**-16
    bound = np.where(is_open, np.abs(value) + format.step(value), 0.0)
    first, *others = (
        Expected(
            np.clip(format.round(value * (1 + side * error)), -format.largest, format.largest), bound, size, final=True
        )
        for side in ((0,) if is_exact else (0, 1, -1))
    )
    if format is FLOAT8_E4M3FNUZ:
        others.append(replace(first, value=np.clip(first.value, -_FNUZ_LARGEST, _FNUZ_LARGEST)))
    return replace(first, others=others)


def _packed_codes(inputs: Inputs, format: Format, error: float, scales: Array) -> Expected:
    """Returns every pair of the codes that each element may have. A zero may have either sign."""
    quotients, is_open = _quotients(inputs, decoded(scales))
    error = 0.0 if inputs["scheme"] == "mxfp4" and error < 2.0**-16 else error
    nearest = [e2m1_codes(quotients * (1 + side * error)) for side in (0, 1, -1)]
    options = [*nearest, np.where(nearest[2] % 8 == 0, nearest[2] ^ 8, nearest[0])]
    bound = 255.0 * (is_open[:, ::2] | is_open[:, 1::2])
    first, *others = (
        Expected(
            packed(np.stack([low[:, ::2], high[:, 1::2]], -1), PAIR)[..., 0].astype(np.float64),
            bound,
            np.ones_like(bound),
            final=True,
        )
        for low, high in product(options, repeat=2)
    )
    return replace(first, others=others)


def answers_for(op: Op, inputs: Inputs, arithmetic: Arithmetic, conventions: Conventions) -> Answers:
    format = FORMATS[inputs["to"]] if "to" in inputs else E2M1
    # A scale, its reciprocal and the product each round.
    error = 4 * EPSILON + 2 * arithmetic.error_of("reciprocal") + 3 * extra_roundoff(arithmetic.operands)
    scales = _scales(inputs, format, error, conventions)
    codes_for = partial(_codes if "to" in inputs else _packed_codes, inputs, format, error)
    first = codes_for(scales.value)
    for_others = [codes_for(other.value) for other in scales.others if (other.value != scales.value).any()]
    others = [*first.others, *(option for codes in for_others for option in (codes, *codes.others))]
    return {"codes": replace(first, others=others, given=("scales", codes_for)), "scales": scales}
