"""How a kernel wants a tensor arranged: its axes in another order, and perhaps in Ascend's or NVIDIA's tiles."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilefuzz.core.formats import Array

_TILE_ROWS = 16


def nz_shape(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """Returns the shape in FRACTAL_NZ tiles.

    [... R C] is stored as [... ceil(C / C0), ceil(R / 16), 16, C0]. C0 is 32 for 8-bit types, else 16.
    """
    *outer, rows, cols = shape
    tile_cols = 32 if itemsize == 1 else 16
    return (*outer, -(-cols // tile_cols), -(-rows // _TILE_ROWS), _TILE_ROWS, tile_cols)


def to_nz(array: Array) -> Array:
    """Returns the array in FRACTAL_NZ tiles, padded with zero bytes."""
    *outer, across, down, tile_rows, tile_cols = nz_shape(array.shape, array.itemsize)
    padded = np.zeros((*outer, down * tile_rows, across * tile_cols), array.dtype)
    padded[..., : array.shape[-2], : array.shape[-1]] = array
    return np.ascontiguousarray(np.moveaxis(padded.reshape(*outer, down, tile_rows, across, tile_cols), -2, -4))


def from_nz(tiled: Array, shape: Sequence[int]) -> Array:
    *outer, across, down, tile_rows, tile_cols = tiled.shape
    padded = np.moveaxis(tiled, -4, -2).reshape(*outer, down * tile_rows, across * tile_cols)
    return padded[..., : shape[-2], : shape[-1]]


def swizzled_shape(shape: Sequence[int]) -> tuple[int, ...]:
    *outer, rows, cols = shape
    return (*outer, -(-rows // 128) * 128, -(-cols // 4) * 4)


def to_swizzled(array: Array) -> Array:
    """Returns block scales in the tiles of 128 rows by 4 columns that NVIDIA's tensor cores read, padded with zeros."""
    *outer, rows, cols = shape = swizzled_shape(array.shape)
    padded = np.zeros(shape, f"u{array.itemsize}").view(array.dtype)
    padded[..., : array.shape[-2], : array.shape[-1]] = array
    return padded.reshape(*outer, rows // 128, 4, 32, cols // 4, 4).swapaxes(-4, -2).reshape(shape)


def from_swizzled(tiled: Array, shape: Sequence[int]) -> Array:
    *outer, rows, cols = tiled.shape
    padded = tiled.reshape(*outer, rows // 128, cols // 4, 32, 4, 4).swapaxes(-4, -2).reshape(tiled.shape)
    return padded[..., : shape[-2], : shape[-1]]


@dataclass(frozen=True)
class Layout:
    order: Sequence[int] = ()  # the op's axis at each of the kernel's axes
    nz: bool = False  # then the last two are tiled
    swizzled: bool = False  # or are laid out as block scales

    @property
    def is_tiled(self) -> bool:
        return self.nz or self.swizzled

    def _applies(self, rank: int) -> bool:
        """Whether the layout is for this rank. An argument that has another rank in some case is left as it is."""
        return len(self.order) == rank

    def axes(self, names: list[str]) -> list[str]:
        if not self._applies(len(names)):
            return names
        ordered = [names[axis] for axis in self.order]
        if self.swizzled:
            return [*ordered[:-2], *(f"{axis}_tile" for axis in ordered[-2:])]
        if not self.nz:
            return ordered
        *outer, rows, cols = ordered
        return [*outer, f"{cols}_tile", f"{rows}_tile", rows, cols]

    def apply(self, array: Array) -> Array:
        if not self._applies(array.ndim):
            return array
        ordered = array.transpose(self.order)
        return to_nz(ordered) if self.nz else to_swizzled(ordered) if self.swizzled else ordered

    def shape(self, shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
        if not self._applies(len(shape)):
            return shape
        ordered = tuple(shape[axis] for axis in self.order)
        return nz_shape(ordered, itemsize) if self.nz else swizzled_shape(ordered) if self.swizzled else ordered

    def undo(self, array: Array, shape: tuple[int, ...]) -> Array:
        """Returns the array in the op's own axis order. It must have the laid-out form of `shape`."""
        if not self._applies(len(shape)):
            return array
        ordered = (
            (from_nz if self.nz else from_swizzled)(array, [shape[axis] for axis in self.order])
            if self.is_tiled
            else array
        )
        return ordered.transpose(np.argsort(self.order))
