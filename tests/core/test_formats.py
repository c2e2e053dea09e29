"""Formats agree, on every code, with libraries that implement them independently."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

from tilefuzz.core.formats import E8M0, FORMATS, HIFLOAT8, INT8, decoded
from tilefuzz.core.layout import from_nz, to_nz

NARROW = [each for each in FORMATS.values() if each.name != "float32"]


def codes(format):
    return np.arange(256**format.dtype.itemsize).astype(f"u{format.dtype.itemsize}")


def finite_values(format):
    values = decoded(codes(format).view(format.dtype))
    return np.unique(values[np.isfinite(values)])


@pytest.mark.parametrize("format", NARROW, ids=lambda each: each.name)
def test_every_code_decodes_as_elsewhere_and_encodes_back(format):
    ours = decoded(codes(format).view(format.dtype))
    if format is HIFLOAT8:
        other = np.loadtxt(Path(__file__).with_name("hifloat8.txt")).ravel()
    else:
        other = torch.frombuffer(bytearray(codes(format)), dtype=getattr(torch, format.name)).double().numpy()
    assert np.array_equal(ours, other, equal_nan=True)
    assert np.array_equal(decoded(format.encode(ours)), ours, equal_nan=True)
    assert finite_values(format).max() == format.largest
    assert np.isinf(ours).any() == format.has_infinity
    assert format is INT8 or np.isnan(ours[format.nan_code])


@pytest.mark.parametrize("format", [each for each in NARROW if each is not E8M0], ids=lambda each: each.name)
def test_steps_are_the_gaps_between_neighbours_and_rounding_is_to_nearest_even(format):
    values = finite_values(format)
    values = values[values >= 0]
    assert np.array_equal(format.step(values[:-1]), np.diff(values))
    middles = ((values[:-1] + values[1:]) / 2).astype(np.float32)
    for side, neighbours in ((0, values[:-1]), (np.inf, values[1:])):
        assert np.array_equal(format.round(np.nextafter(middles, np.float32(side)).astype(float)), neighbours)
    if format not in (HIFLOAT8, INT8):
        assert np.array_equal(format.round(middles.astype(float)), middles.astype(format.dtype).astype(float))


@pytest.mark.parametrize(("dtype", "tile"), [(np.float32, 16), (np.float16, 16), (ml_dtypes.float8_e5m2, 32)])
def test_nz_puts_each_element_where_ascend_does(dtype, tile):
    matrix = np.random.default_rng(0).integers(1, 8, (2, 19, 37)).astype(dtype)
    tiled = to_nz(matrix)
    assert tiled.shape == (2, -(-37 // tile), 2, 16, tile) and np.count_nonzero(tiled.astype(float)) == matrix.size
    for page, row, col in np.ndindex(matrix.shape):
        assert tiled[page, col // tile, row // 16, row % 16, col % tile] == matrix[page, row, col]
    assert np.array_equal(from_nz(tiled, matrix.shape), matrix)
