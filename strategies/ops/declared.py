"""Inputs for a user's op, whose meaning is unknown: each recipe exposes mistakes in some sort of computation.

Most recipes shape one chosen tensor, and leave the others ordinary or positive. That is what gives a sum of
products one dominant term, or a softmax only very negative scores.
"""

import math
from typing import Any

import numpy as np

from tilefuzz.core.axes import axis_size
from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.declaration import Declaration
from tilefuzz.core.errors import UsageError
from tilefuzz.core.formats import E8M0, FLOAT16, FORMATS, Array, Format
from tilefuzz.core.op import Op
from tilefuzz.core.ops.declared import lengths_field
from tilefuzz.core.tensor import BlockTable, Lengths, Offsets, Size, Tensor
from tilefuzz.strategies.values.integers import integers
from tilefuzz.strategies.values.logits import Tokens, edges
from tilefuzz.strategies.values.noise import Noise

_ON_ONE_TENSOR = ("spike", "negative", "offset", "rising", "falling", "flat", "peaked")
_SHORTEST_TILED = 15
# The product of two such entries still fits float16.
_HEAVIEST = 64


def inputs_for(op: Op, case: Case) -> Inputs:
    assert op.declaration is not None
    return op.defined().inputs(case) if op.declaration.recipes else declared_inputs(op.declaration, case)


def declared_inputs(declaration: Declaration, case: Case) -> Inputs:
    """Returns the tensors of a case, made from their declarations alone."""
    noise, tensors, recipe = Noise(case["seed"]), declaration.tensors, case["values"]
    floats = [name for name, tensor in tensors.items() if not tensor.is_whole] or [""]
    chosen_tensor = noise.option("odd one", floats)
    everywhere = recipe not in _ON_ONE_TENSOR and noise.option("everywhere", (True, False))
    inputs: Inputs = {}
    for name, tensor in tensors.items():
        if tensor.is_whole:
            inputs[name] = integers(name, tensor, case)
            continue
        shape = tensor.shape(case)
        format, x = FORMATS[tensor.dtype or case["dtype"]], noise.normal(name, *shape or (1,)).astype(np.float64)
        if not x.size:
            pass
        elif format is E8M0:  # scales that differ by orders of magnitude between neighbours
            x = np.ldexp(1.0, np.rint(x * (0 if recipe == "ones" else 3)).astype(np.int32))
        elif recipe == "last":
            x = _with_heavy_ends(x, tensor, declaration, case)
        elif name == chosen_tensor or everywhere or recipe in ("ones", "integers", "positive"):
            x = _shaped(recipe, name, x, noise, format)
        elif recipe in _ON_ONE_TENSOR and noise.option(f"sign of {name}", (True, True, False)):
            x = np.abs(x)
        inputs[name] = _restricted(name, _structured(x, tensor.structure), tensor, format).reshape(shape)
        if tensor.structure == "additive_mask":  # in which the first of each row is visible, as in a causal one
            is_masked = (x < 0) & (np.arange(x.shape[-1]) > 0)
            inputs[name] = np.where(is_masked, -np.inf, 0.0).astype(format.dtype).reshape(shape)
    sizes = {name: size for name, size in declaration.arguments.items() if isinstance(size, Size)}
    return inputs | {name: axis_size(size.axis, case) for name, size in sizes.items()}


def _shaped(recipe: str, name: str, x: Array, noise: Noise, format: Format) -> Array:
    """Applies a recipe to `x`, which is normal noise. A recipe of the user's own leaves it as it is."""
    axis = noise.option("axis", (-1, -1, -2, -2, 0)) % x.ndim
    along = [size if at == axis else 1 for at, size in enumerate(x.shape)]
    rows, position = (*x.shape[:-1], 1), np.arange(x.shape[axis]).reshape(along)
    match recipe:
        case "ones":
            x = np.ones_like(x)
        case "integers":
            x = noise.below(name, 5, *x.shape) - 2.0
        case "positive":
            x = np.abs(x)
        case "spike":
            lines = math.prod(rows) if axis == x.ndim - 1 else 1
            at = edges(noise, Tokens.of([x.shape[axis]] * lines), None, noise.option("tile", (8, 32, 128)))
            height = noise.option("height", (16 << x.shape[axis].bit_length() // 2, 8, 24))
            x = np.where(position == (at.reshape(rows) if lines > 1 else at[0]), height, x)
        case "negative":
            x = x - noise.option("level", (128.0, 20.0, 20.0, 96.0, 1024.0, 16384.0, 4.0))
        case "offset":
            # Past where exp overflows, or so far above the spread that E[x²] − E[x]² cancels.
            x = x + noise.option("level", (128.0, 20.0, *(2.0 ** (min(format.bits, 19) - less) for less in (3, 5, 8))))
        case "rising" | "falling":
            distance = x.shape[axis] - 1 - position if recipe == "rising" else position
            x = x - distance * min(noise.option("slope", (4.0, 1.0, 0.125)), 2048 / x.shape[axis])
        case "flat":
            x = np.broadcast_to(x.take([0], axis), x.shape) * noise.option("level", (1.0, 100.0, 0.0))
        case "sparse":
            x = x * (noise.below(f"zero {name}", 2, *x.shape) > 0) * (noise.below(f"row {name}", 3, *rows) > 0)
        case "small":  # where an epsilon matters as much as the values
            x = np.ldexp(x, noise.option("scale", (-9, -10, -4, -20)))
        case "peaked":
            x = x * noise.option("spread", (8.0, 4.0, 32.0, 3.0))
        case "huge":
            x = np.ldexp(x, noise.option("scale", (13, 7) if format.largest <= FLOAT16.largest else (20, 40, 7)))
        case "tiny":
            x = np.ldexp(x, max(format.min_exponent - 2, -40))
        case "wild":  # rows on very different scales, so that anything shared between rows shows
            x = np.ldexp(x + noise.normal(f"base {name}", *rows), noise.below(f"row {name}", 19, *rows) - 9)
    return x


def _with_heavy_ends(x: Array, tensor: Tensor, declaration: Declaration, case: Case) -> Array:
    """Makes the last entry of the longest axes, and of each sequence, positive and far larger than the others."""
    axes, weights = tensor.axes.split(), np.ones(x.shape)

    def weigh(length: int, positions: dict[str, Any]) -> None:
        if length > 1 and positions.keys() <= set(axes):
            weights[tuple(positions.get(axis, slice(None)) for axis in axes)] = min(
                2 << length.bit_length() // 2, _HEAVIEST
            )

    longest = max(case[name] for name in declaration.sizes) if declaration.sizes else 0
    for axis, size in sorted(zip(axes, x.shape, strict=False), key=lambda pair: pair[1]):
        if size >= min(longest, _SHORTEST_TILED):
            weigh(size, {axis: -1})
    for name, ragged in declaration.tensors.items():
        if not isinstance(ragged, Offsets | Lengths | BlockTable):
            continue
        lengths = np.array(case[ragged.lengths if isinstance(ragged, BlockTable) else lengths_field(name, ragged)])
        rows, length = np.flatnonzero(lengths), int(lengths.max())
        if isinstance(ragged, Offsets):
            weigh(length, {ragged.total: np.cumsum(lengths)[rows] - 1})
        elif isinstance(ragged, Lengths):
            weigh(length, {ragged.axes: rows, str(ragged.high): lengths[rows] - 1})
        else:
            column, slot = np.divmod(lengths[rows] - 1, max(axis_size(ragged.page_size, case), 1))
            weigh(length, {str(ragged.below): integers(name, ragged, case)[rows, column], ragged.page_size: slot})
    return np.where(weights > 1, (1 + np.abs(x) / 4) * weights, x)


def _restricted(name: str, x: Array, tensor: Tensor, format: Format) -> Array:
    """Returns `x` in its format. Folds values into the tensor's range, and keeps them there as they are rounded."""
    low = -math.inf if tensor.low is None else tensor.low
    high = math.inf if tensor.high is None else float(tensor.high)
    if tensor.positive:
        x, low = np.where(x == 0, 1.0, np.abs(x)), max(low, min(high, 2.0 ** max(format.min_exponent, -40)))
    if (low, high) == (-math.inf, math.inf):
        return format.encode(x)
    least, most = _inwards(low, 1, format), _inwards(high, -1, format)
    if least > most or (tensor.positive and most <= 0):
        raise UsageError(f"{format.name} has no value between the low and high of {name}. Leave it out with where.")
    folded = low + np.abs(x) if high == math.inf else high - np.abs(x)
    if 0 < high - low < math.inf:
        folded = low + np.mod(x - low, high - low)
    return format.encode(np.clip(np.where((x < low) | (x > high), folded, x), least, most))


def _inwards(limit: float, direction: int, format: Format) -> float:
    """Returns the number of the format that is nearest to `limit`, on the side that `direction` points to."""
    value = np.array(max(limit * direction, -format.largest))
    return float(np.ceil(value / format.step(value)) * format.step(value) * direction)


def _structured(x: Array, structure: str | None) -> Array:
    match structure:
        case "weights":
            x = np.ldexp(x, -(math.prod(x.shape[1:]).bit_length() // 2))
        case "unit_rows" | "probabilities":
            # Sums of integers are the same in any order, and so on every machine.
            largest = np.abs(x).max(-1, keepdims=True, initial=0.0)
            x = np.where(largest > 0, np.rint(x / np.where(largest > 0, largest, 1.0) * 2**16), 1.0)
            if structure == "probabilities":
                x = (np.abs(x) + 1) / (np.abs(x) + 1).sum(-1, keepdims=True)
            else:
                x = x / np.sqrt(np.square(x).sum(-1, keepdims=True))
        case "signs":
            x = np.where(x < 0, -1.0, 1.0)
        case "zeros_and_ones":
            x = np.where(x < 0, 0.0, 1.0)
        case "upper" | "lower":
            x = np.triu(x) if structure == "upper" else np.tril(x)
        case "symmetric":
            x = np.triu(x) + np.triu(x, 1).swapaxes(-1, -2)
    return x
