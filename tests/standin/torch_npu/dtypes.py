"""The dtypes that torch lacks: their integer codes, and decoders for the two that the ops here read."""

import math

import torch

CODES = {
    "int4": 285,
    "hifloat8": 290,
    "float8_e5m2": 291,
    "float8_e4m3fn": 292,
    "float8_e8m0fnu": 293,
    "float4_e2m1fn_x2": 296,
    "float4_e1m2fn_x2": 297,
}
# A schema takes output_dtype as an int, so a torch dtype arrives as its ScalarType number.
SCALAR_TYPES = {1: torch.int8, 3: torch.int32, 5: torch.float16, 6: torch.float32, 15: torch.bfloat16}
# HiFloat8 opens with a prefix code that says how many of the remaining bits are exponent.
_EXPONENT_WIDTHS = {"11": 4, "10": 3, "01": 2, "001": 1, "0001": 0}


def _hifloat8_magnitude(code):
    if code == 0x6F:
        return math.inf
    if code < 8:
        return 2.0 ** (code - 23) if code else 0.0
    bits = f"{code:07b}"
    prefix = next(prefix for prefix in _EXPONENT_WIDTHS if bits.startswith(prefix))
    split = len(prefix) + _EXPONENT_WIDTHS[prefix]
    field, fraction = bits[len(prefix) : split], bits[split:]
    # The exponent is a sign and a magnitude whose leading one is not stored.
    exponent = (-1) ** int(field[0]) * int("1" + field[1:], 2) if field else 0
    return math.ldexp(int("1" + fraction, 2), exponent - len(fraction))


_MAGNITUDES = [_hifloat8_magnitude(code) for code in range(128)]
_HIFLOAT8 = torch.tensor([*_MAGNITUDES, math.nan, *(-value for value in _MAGNITUDES[1:])], dtype=torch.float64)
_E8M0 = torch.tensor([*(2.0 ** (code - 127) for code in range(255)), math.nan], dtype=torch.float64)


def decode_hifloat8(codes):
    return _HIFLOAT8[codes.long()]


def decode_e8m0(codes):
    return _E8M0[codes.view(torch.uint8).long()]
