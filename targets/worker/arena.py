"""The shared memory in which a call's tensors lie, each between two guards."""

import contextlib
import mmap
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilefuzz.core.failure import Failure, Kind
from tilefuzz.core.formats import Array, numpy_dtype, raw, stored_name
from tilefuzz.core.strides import Placement, place

_ALIGNMENT = 512  # as CUDA's allocator gives
_SMALLEST_GUARD, _LARGEST_GUARD = 2**12, 2**20
# Calls take turns along this stretch, so that a kernel which keeps an earlier call's tensor finds the
# earlier values in it, as it would in a real program.
_RING = 2**22
# An ordinary number in every format, so that adding to it or zeroing it both show.
_OUTPUT_GUARD = 0x3D


@dataclass(frozen=True)
class TensorSlot:
    """A tensor and its guards, as byte offsets: `begin` ≤ `start` < `end`."""

    name: str
    dtype: np.dtype[Any]
    placement: Placement
    begin: int
    start: int
    end: int
    is_output: bool

    def view(self, memory: Array, base: int = 0) -> Array:
        return self.placement.view(memory, self.start - base, self.dtype)

    @property
    def first(self) -> int:
        """Where its first element lies."""
        return self.start + self.placement.offset * self.dtype.itemsize

    def following(self, memory: Array) -> Array:
        return memory[self.first : self.end]

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"dtype": stored_name(self.dtype), "placement": vars(self.placement)}

    @staticmethod
    def from_json(record: dict[str, Any]) -> "TensorSlot":
        record.update(dtype=numpy_dtype(record["dtype"]), placement=Placement(**record["placement"]))
        return TensorSlot(**record)


@dataclass(frozen=True)
class Tensor:
    """An input, or with no `data` a buffer for the kernel to fill. An input that is updated in place is both."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    style: str
    guard_byte: int
    data: Array | None = None
    is_output: bool = True


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Arena:
    def __init__(self) -> None:
        self.fd = os.memfd_create("tilefuzz")  # it has no name, so a killed run leaves nothing behind
        self.memory: Array = np.zeros(0, np.uint8)
        self._next = 0

    def close(self) -> None:
        self.memory = np.zeros(0, np.uint8)
        os.close(self.fd)

    def give_back(self) -> None:
        """Frees what only large calls use."""
        if len(self.memory) > 2 * _RING:
            with mmap.mmap(self.fd, len(self.memory)) as pages, contextlib.suppress(OSError):
                pages.madvise(mmap.MADV_REMOVE, 2 * _RING)

    def stage(self, tensors: dict[str, Tensor], fresh_byte: int) -> "Staged":
        base = end = _LARGEST_GUARD + self._next
        slots = []
        for name, tensor in tensors.items():
            placement = place(tensor.shape, tensor.style)
            # Wide enough for an index of -1, or one past the end, on the outermost axis.
            outer = max(placement.strides) * tensor.dtype.itemsize
            guard = _aligned(min(max(2 * outer, _SMALLEST_GUARD), _LARGEST_GUARD))
            begin, end = end, end + 2 * guard + _aligned(placement.span * tensor.dtype.itemsize)
            slots.append(TensorSlot(name, tensor.dtype, placement, begin, begin + guard, end, tensor.is_output))
        self._next = end - _LARGEST_GUARD if end < _RING else 0
        if end + _LARGEST_GUARD > len(self.memory):
            size = 1 << (end + _RING).bit_length()
            os.ftruncate(self.fd, size)
            self.memory = np.frombuffer(mmap.mmap(self.fd, size), np.uint8)
        image = np.empty(end - base, np.uint8)
        for slot, tensor in zip(slots, tensors.values(), strict=True):
            guard_byte = _OUTPUT_GUARD if slot.is_output else tensor.guard_byte
            covered = slot.placement.span * slot.dtype.itemsize * (tensor.style == "contiguous" and all(tensor.shape))
            image[slot.begin - base : slot.start - base] = guard_byte
            image[slot.start + covered - base : slot.end - base] = guard_byte
            fresh = int.from_bytes(bytes([fresh_byte]) * slot.dtype.itemsize)
            raw(slot.view(image, base))[...] = fresh if tensor.data is None else raw(tensor.data)
        self.memory[base:end] = image
        return Staged(slots, self.memory, image, base)


@dataclass(frozen=True)
class Staged:
    slots: list[TensorSlot]
    memory: Array
    image: Array  # a private copy of what was staged at `base`
    base: int

    def outputs(self) -> dict[str, Array]:
        return {slot.name: slot.view(self.memory).copy() for slot in self.slots if slot.is_output}

    def damage(self) -> list[Failure]:
        """Every write outside the outputs."""
        for slot in self.slots:
            if slot.is_output:
                raw(slot.view(self.image, self.base))[...] = raw(slot.view(self.memory))
        now = self.memory[self.base : self.base + len(self.image)]
        if np.array_equal(now.view(np.uint64), self.image.view(np.uint64)):
            return []
        changed = (now != self.image).view(np.uint8)
        modified, overrun = [], []
        for slot in self.slots:
            elements = raw(slot.view(changed, self.base))
            if count := np.count_nonzero(elements):
                first = [int(each) for each in np.unravel_index((elements != 0).argmax(), elements.shape)]
                cause = f"changed {count} of the {elements.size} elements of {slot.name}, first {first}"
                modified.append(Failure(Kind.INPUT_MODIFIED, slot.name, cause))
                elements[...] = 0
            if len(touched := np.flatnonzero(changed[slot.begin - self.base : slot.end - self.base])):
                failure = Failure(Kind.OUT_OF_BOUNDS, slot.name, _overrun(slot, touched + slot.begin))
                overrun.append((not slot.is_output, failure))
        # A long overrun goes on through its neighbours. It most likely began at the first output hit.
        spilled = len(overrun) > 1
        return [failure for _, failure in sorted(overrun, key=lambda each: each[0])[:1]] + modified[: not spilled]


def _overrun(slot: TensorSlot, addresses: Array) -> str:
    elements = np.unique((addresses - slot.start) // slot.dtype.itemsize)
    side = "before the start of" if elements[0] < 0 else "in the gaps of"
    if elements[0] >= slot.placement.span:
        side = "past the end of"
    return f"wrote {len(elements)} element{'s' * (len(elements) > 1)} {side} {slot.name}"
