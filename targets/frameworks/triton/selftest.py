"""Whether Triton's interpreter computes each dtype correctly, with torch as the judge."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

DTYPES = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
_SIDE = 16


@triton.jit  # type: ignore[untyped-decorator]
def _probe(codes: Any, wide: Any, small: Any, narrowed: Any, results: Any, side: tl.constexpr) -> None:
    at = tl.arange(0, side)[:, None] * side + tl.arange(0, side)[None, :]
    tl.store(narrowed + at, tl.load(wide + at).to(narrowed.dtype.element_ty))
    tl.store(results + at, tl.load(codes + at).to(tl.float32))
    x = tl.load(small + at)
    tl.store(results + at + side * side, tl.dot(x, x, input_precision="ieee"))
    if x.dtype.primitive_bitwidth == 8:  # Triton has no arithmetic in float8
        x = x.to(tl.float32)
    tl.store(results + at + 2 * side * side, tl.where(x < x * x, x * 0.5 - x, -x).to(tl.float32))
    tl.store(results + at + 3 * side * side, (tl.sum(x, 1, keep_dims=True) + tl.cumsum(x, 1)).to(tl.float32))


def _wrong_steps(dtype: torch.dtype) -> list[str]:
    index = torch.arange(_SIDE * _SIDE).reshape(_SIDE, _SIDE)
    # Every code of an 8-bit format; for a wider one, every value of its top byte.
    codes = index.to(torch.uint8).repeat_interleave(dtype.itemsize, 1).view(dtype)
    # Steps of 1/64 hit ties and carries in float8, and the small offsets do so in 16 bits.
    wide = (index - 128) / 64 + (index % 4) * 2.0**-9 + (index % 3) * 2.0**-12
    x = (index * 7 % 5 - 2).float()
    narrowed, results = torch.zeros(_SIDE, _SIDE, dtype=dtype), torch.zeros(4, _SIDE, _SIDE)
    _probe[(1,)](codes, wide, x.to(dtype), narrowed, results, _SIDE)
    steps = {
        "narrowing": (narrowed.float(), wide.to(dtype).float()),
        "widening": (results[0], codes.float()),
        "dot": (results[1], x @ x),
        "arithmetic": (results[2], torch.where(x < x * x, -x / 2, -x)),
        "sums": (results[3], x.sum(1, keepdim=True) + x.cumsum(1)),
    }
    return [name for name, (got, wanted) in steps.items() if not np.array_equal(got, wanted, equal_nan=True)]


def failures() -> dict[str, str]:
    """Returns what is wrong with each dtype that fails."""
    found = {}
    for name in DTYPES:
        try:
            with np.errstate(all="ignore"):
                if wrong := _wrong_steps(getattr(torch, name)):
                    found[name] = f"wrong {', '.join(wrong)}"
        except Exception as error:
            found[name] = f"raised {error}"[:120]
    return found
