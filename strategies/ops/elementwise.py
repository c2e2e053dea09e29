"""Inputs for elementwise ops. Each element's value follows from its own key, and from nothing else."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.formats import E8M0, FLOAT32, FORMATS, Array, Format, nan_to_num, raw
from tilefuzz.core.op import Op
from tilefuzz.core.ops.elementwise import KEYS, ROW_STEP
from tilefuzz.core.space import Space
from tilefuzz.strategies.values.noise import Noise

_POSITIVE_DOMAIN = ("log", "sqrt", "rsqrt")
# Where exp leaves float16 and float32 at either end, where tanh and erf reach 1, and where kernels switch
# formulas or reduce their argument.
_LANDMARKS = (
    1.0, 1.0, 0.5, 2.0, 0.625, 3.0, 4.0, 5.5, 6.0, 8.0, 9.011, 9.704, 10.0, 11.09, 16.64, 17.33, 20.0, 44.36, 87.34,
    88.72, 103.97, 256.0, 2.0**-12, math.pi / 4, math.pi / 2, math.pi, 2 * math.pi, 100 * math.pi, 2.0**15 * math.pi,
)  # fmt: skip
# The most cases that one dtype's sweep may take when a target's shapes are small. 8×128 needs this many.
_LONGEST_SWEEP = 64


@dataclass(frozen=True)
class _Elements:
    case: Case
    name: str

    @cached_property
    def keys(self) -> Array:
        rows, cols = np.arange(self.case["rows"])[:, None], np.arange(self.case["cols"])
        keys: Array = ((self.case["seed"] + rows * ROW_STEP + cols) & KEYS - 1).ravel()
        return keys

    def normal(self) -> Array:
        return Noise(0).normal(self.name, self.keys).astype(np.float64)

    def below(self, what: str, limit: int) -> Array:
        return Noise(0).below(f"{self.name} {what}", limit, self.keys)

    def among(self, what: str, options: Sequence[float]) -> Array:
        chosen: Array = np.array(options)[self.below(what, len(options))]
        return chosen

    def sign(self) -> Array:
        return self.among("sign", (1.0, -1.0))

    def finite(self, format: Format) -> Array:
        """Returns finite numbers of the format, with every bit pattern equally likely."""
        bits = self.below("high", 2**16) << 16 | self.below("low", 2**16)
        return nan_to_num(format.decode(_from_codes(bits, format)), nan=1.0, posinf=1.0, neginf=-1.0)


def _from_codes(codes: Array, format: Format) -> Array:
    return codes.astype(f"u{format.dtype.itemsize}").view(format.dtype)


def _nearby(elements: _Elements, values: Array, format: Format, steps: Sequence[int]) -> Array:
    moved: Array = format.round(values) + elements.among("steps", steps) * format.step(values)
    return moved


def _values(elements: _Elements, recipe: str, format: Format) -> Array:
    values: Array
    if recipe == "ones":
        values = np.ones(len(elements.keys))
    elif recipe == "integers":
        values = np.rint(4 * elements.normal())
    elif recipe == "moderate":
        values = np.ldexp(elements.normal(), elements.below("scale", 19) - 12)
    elif recipe == "landmarks":
        landmarks = elements.sign() * elements.among("landmark", _LANDMARKS)
        values = _nearby(elements, landmarks, format, (0, 0, 1, -1, 3, -3, 40, -40))
    elif recipe == "tiny":
        values = np.ldexp(elements.normal(), format.min_exponent + 2 - elements.below("scale", format.bits + 2))
    elif recipe == "specials":
        least_normal, least = 2.0**format.min_exponent, float(format.step(np.zeros(())))
        specials = (np.inf, np.nan, 0.0, 1.0, 2.0, format.largest, least_normal, least)
        values = elements.sign() * elements.among("special", specials)
    elif recipe == "midpoints" and "to" in elements.case:
        # Halfway between two results, and the inputs just either side. Past the largest, that is overflow.
        to = FORMATS[elements.case["to"]]
        lower = np.abs(np.where(elements.below("top", 16) == 0, to.largest, elements.finite(to)))
        values = _nearby(elements, elements.sign() * (lower + to.step(lower) / 2), format, (0, 0, 1, -1))
    elif recipe == "bits":
        values = elements.finite(format)
    else:
        values = elements.normal()
    return values


def operand(case: Case, name: str) -> Array:
    recipe, format, elements = case["values"], FORMATS[case["dtype"]], _Elements(case, name)
    if recipe == "every_pattern":
        # For float32, every pattern of the high half.
        codes = elements.keys << 16 | elements.below("low", 2**16) if format is FLOAT32 else elements.keys
        return _from_codes(codes, format).reshape(case["rows"], case["cols"])
    if name == "y" and recipe in ("midpoints", "close"):
        x = format.decode(operand(case, "x")).ravel()
        other = format.step(x) / 2 if recipe == "midpoints" else x
        values = _nearby(elements, other * elements.sign(), format, (0, 0, 1, -1))
    else:
        values = _values(elements, recipe, format)
    if format is E8M0 or (case.op in _POSITIVE_DOMAIN and recipe != "specials"):
        values = np.abs(values)
    stored, is_nan = format.encode(values), np.isnan(values)
    raw(stored)[is_nan] = format.nan_code  # arithmetic leaves a NaN's sign to the machine
    if format.dtype.itemsize > 1 and is_nan.any():
        # NaNs with only their lowest bit set, or with every bit: careless rounding makes numbers of them.
        infinity = int(raw(format.encode(np.array([np.inf])))[0])
        quiet = infinity | (format.nan_code - infinity + 1) // 2
        codes = elements.among("nan", (format.nan_code, infinity + 1, 2 * format.nan_code + 1, quiet))
        raw(stored)[is_nan] = codes[is_nan]
    return stored.reshape(case["rows"], case["cols"])


def inputs_for(op: Op, case: Case) -> Inputs:
    return {name: operand(case, name) for name in op.tensors if name not in op.results}


def sweeps(space: Space) -> Iterator[list[Case]]:
    """Yields cases that hold every bit pattern, for each 8- and 16-bit dtype and each dtype that it is cast to."""
    if "every_pattern" not in space.domains["values"]:
        return
    cast_dtypes = [{"to": to} for to in space.domains.get("to", ())] or [{}]
    for dtype in space.domains["dtype"]:
        rows = {1: 1, 2: 256}.get(FORMATS[dtype].dtype.itemsize, 0)
        whole = {"dtype": dtype, "values": "every_pattern", "rows": rows, "cols": 256}
        tile = space.nearest_valid(whole) or space.simplest()
        corners = [(row, col) for row in range(0, rows, tile["rows"]) for col in range(0, 256, tile["cols"])]
        seeds = [{"seed": row * 256 + col} for row, col in corners[:_LONGEST_SWEEP]]
        nearest = [space.nearest_valid(whole | to | seed) for to in cast_dtypes for seed in seeds]
        if cases := [case for case in nearest if case]:
            yield cases
