"""The shared memory in which the tensors of calls lie, each tensor between two guards.

Each call in flight has a region to itself. In the worker, pages that cannot be touched lie around every region, so a
kernel that runs off its tensors crashes before it reaches those of another call.
"""

import contextlib
import ctypes
import mmap
import os
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tilefuzz.core.failure import Failure, Kind
from tilefuzz.core.flush import End, Flush
from tilefuzz.core.formats import Array, numpy_dtype, raw, stored_name
from tilefuzz.core.strides import place
from tilefuzz.targets.worker.memory_file import memory_file

# Calls take the regions in turn. So a kernel that keeps an earlier call's tensor finds the earlier values in it, as it
# would in a real program.
REGIONS = 40
WIDEST_RESULT = 8  # bytes in an element of a returned array, for which a region has room
_ALIGNMENT = 512  # as CUDA's allocator gives
_SMALLEST_GUARD, _LARGEST_GUARD = 2**12, 2**20
# A region is a fence, a margin, the call's tensors, room for what it returns, a margin and a fence.
_FENCE, _MARGIN = 2**23, 2**20
_FIRST_BYTE = _FENCE + _MARGIN
# A region keeps this many bytes between calls. A larger call's pages go back to the system.
_KEPT_BYTES = 2**20
PROT_NONE = 0
_LIBC = ctypes.CDLL(None)
# An ordinary number in every format, so that adding to it or zeroing it both show.
_OUTPUT_GUARD = 0x3D


class TensorSlot(NamedTuple):
    """Where a tensor and its guards lie in a region.

    `strides` count elements. The other numbers are byte offsets: the guards are from `begin` to `start` and from
    `stop` to `end`, and the tensor's first element is at `first`. The kernel may read `readable` bytes into each guard.
    The pages from the first to the second number in `unmapped` cannot be touched during the call.
    """

    name: str
    dtype_name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    begin: int
    start: int
    first: int
    stop: int
    end: int
    is_output: bool
    readable: int = 0
    unmapped: tuple[int, int] | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.dtype_name)

    def view(self, memory: Array, base: int = 0) -> Array:
        """Returns the tensor inside `memory`, whose first byte is the region's byte `base`."""
        dtype = self.dtype
        strides = [stride * dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, dtype, memory, self.first - base, strides)

    def following(self, memory: Array) -> Array:
        """Returns the bytes from the tensor's first element to the end of its guard, or to an unmapped page."""
        return memory[self.first : self.unmapped[0] if self.unmapped and self.unmapped[0] > self.first else self.end]


class TensorToStage(NamedTuple):
    """An input, or with no `data` a buffer for the kernel to fill. An input that is updated in place is both."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    style: str
    guard_byte: int
    data: Array | None = None
    is_output: bool = True


def aligned(size: int, alignment: int = _ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


class Region:
    """The fuzzer's side of the memory for one call."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.fd = memory_file("tilefuzz")
        self.memory: Array = np.zeros(0, np.uint8)
        self._pages: mmap.mmap | None = None
        self._used = 0

    def reserve(self, end: int) -> None:
        """Grows the region, if need be, so that it has room up to the byte `end`."""
        if end + _MARGIN + _FENCE > len(self.memory):
            size = 2 * _FIRST_BYTE + max(_KEPT_BYTES, 1 << (end - _FIRST_BYTE).bit_length())
            os.ftruncate(self.fd, size)
            self._pages = mmap.mmap(self.fd, size)
            self.memory = np.frombuffer(self._pages, np.uint8)
        self._used = end

    def trim(self) -> None:
        """Frees the pages that only a large call uses."""
        if self._pages and self._used > _FIRST_BYTE + _KEPT_BYTES:
            with contextlib.suppress(OSError):
                self._pages.madvise(mmap.MADV_REMOVE, _FIRST_BYTE + _KEPT_BYTES)

    def close(self) -> None:
        self.memory, self._pages = np.zeros(0, np.uint8), None
        os.close(self.fd)


class Arena:
    def __init__(self, regions: int) -> None:
        self._regions = [Region(number) for number in range(regions)]
        self._free = deque(self._regions)

    @property
    def descriptors(self) -> list[int]:
        return [region.fd for region in self._regions]

    def close(self) -> None:
        for region in self._regions:
            region.close()

    def release(self, staged: "Staged") -> None:
        staged.region.trim()
        self._free.append(staged.region)

    def release_all(self) -> None:
        """Takes back the regions of calls that nobody is going to collect."""
        self._free.extend(region for region in self._regions if region not in self._free)

    def stage(
        self,
        tensors: dict[str, TensorToStage],
        fresh_byte: int,
        returned_bytes: int,
        readable: int,
        flush: Flush | None,
    ) -> "Staged":
        """Lays out a call's tensors in a free region, which is the call's until it is released.

        `readable` is the bytes around each tensor that the kernel may read.
        """
        slots, end = [], _FIRST_BYTE
        for name, tensor in tensors.items():
            slot = _slot(name, tensor, end, readable)
            slots.append(_flush_against_a_page(slot, flush) if flush else slot)
            end = slots[-1].end
        image = np.empty(end - _FIRST_BYTE, np.uint8)
        for slot, tensor in zip(slots, tensors.values(), strict=True):
            guard_byte = _OUTPUT_GUARD if slot.is_output else tensor.guard_byte
            if tensor.style == "contiguous" and all(tensor.shape):
                image[slot.begin - _FIRST_BYTE : slot.start - _FIRST_BYTE] = guard_byte
                image[slot.stop - _FIRST_BYTE : slot.end - _FIRST_BYTE] = guard_byte
            else:  # the gaps between its elements are guards too
                image[slot.begin - _FIRST_BYTE : slot.end - _FIRST_BYTE] = guard_byte
            bits = raw(slot.view(image, _FIRST_BYTE))
            bits[...] = int.from_bytes([fresh_byte] * bits.itemsize) if tensor.data is None else raw(tensor.data)
        region = self._free.popleft()
        region.reserve(end + _SMALLEST_GUARD + returned_bytes)
        region.memory[_FIRST_BYTE:end] = image
        return Staged(region, slots, image, return_at=end + _SMALLEST_GUARD)


def _slot(name: str, tensor: TensorToStage, begin: int, readable: int) -> TensorSlot:
    placement, itemsize = place(tensor.shape, tensor.style), tensor.dtype.itemsize
    # Wide enough for an index of -1, or one past the end, on the outermost axis.
    guard = aligned(min(max(2 * max(placement.strides, default=0) * itemsize, _SMALLEST_GUARD), _LARGEST_GUARD))
    guard += aligned(readable)
    start, size = begin + guard, placement.span * itemsize
    return TensorSlot(
        name=name,
        dtype_name=stored_name(tensor.dtype),
        shape=tensor.shape,
        strides=placement.strides,
        begin=begin,
        start=start,
        first=start + placement.offset * itemsize,
        stop=start + size,
        end=start + aligned(size) + guard,
        is_output=tensor.is_output,
        readable=readable,
    )


def _flush_against_a_page(slot: TensorSlot, flush: Flush) -> TensorSlot:
    """Moves a tensor up, until one of its ends meets whole pages of its guard."""
    pages, gap = aligned(slot.start - slot.begin, mmap.PAGESIZE), slot.readable + flush.slack
    if flush.end is End.FIRST:
        first_page = aligned(slot.begin, mmap.PAGESIZE)
        start = first_page + pages + aligned(gap)
    else:
        first_page, alignment = (
            aligned(slot.stop + gap + _ALIGNMENT, mmap.PAGESIZE),
            max(flush.alignment, slot.dtype.itemsize),
        )
        start = (first_page - gap - (slot.stop - slot.start)) // alignment * alignment
    shift, is_unmapped = start - slot.start, flush.unmapped is None or slot.name in flush.unmapped
    return slot._replace(
        start=start,
        first=slot.first + shift,
        stop=slot.stop + shift,
        end=max(aligned(slot.end + shift), first_page + pages),
        unmapped=(first_page, first_page + pages) if is_unmapped else None,
    )


@dataclass(frozen=True)
class Staged:
    """The tensors of one call in their region."""

    region: Region
    slots: list[TensorSlot]
    image: Array  # a private copy of what was staged
    return_at: int

    def restore(self) -> None:
        """Undoes what a call that was cut off has written."""
        self.region.memory[_FIRST_BYTE : _FIRST_BYTE + len(self.image)] = self.image

    def outputs(self) -> dict[str, Array]:
        return {slot.name: slot.view(self.region.memory).copy() for slot in self.slots if slot.is_output}

    def damage(self) -> list[Failure]:
        """Returns a failure for writes to the guards, and one for writes to an input."""
        memory = self.region.memory
        for slot in self.slots:
            if slot.is_output:
                raw(slot.view(self.image, _FIRST_BYTE))[...] = raw(slot.view(memory))
        now = memory[_FIRST_BYTE : _FIRST_BYTE + len(self.image)]
        if (now.view(np.uint64) == self.image.view(np.uint64)).all():
            return []
        changed = (now != self.image).view(np.uint8)
        modified, overruns = [], {}
        for slot in self.slots:
            elements = raw(slot.view(changed, _FIRST_BYTE))
            if count := np.count_nonzero(elements):
                first = list(map(int, np.unravel_index((elements != 0).argmax(), elements.shape)))
                cause = f"changed {count} of the {elements.size} elements of {slot.name}, first {first}"
                modified.append(Failure(Kind.INPUT_MODIFIED, place=slot.name, cause=cause))
                elements[...] = 0
            if len(touched := np.flatnonzero(changed[slot.begin - _FIRST_BYTE : slot.end - _FIRST_BYTE])):
                overruns[slot] = Failure(Kind.OUT_OF_BOUNDS, place=slot.name, cause=_overrun(slot, touched))
        if len(overruns) > 1:
            # A long overrun goes on through its neighbours. It most likely began at the first output that it hit.
            return [overruns[min(overruns, key=lambda slot: not slot.is_output)]]
        return [*overruns.values(), *modified[:1]]


def _overrun(slot: TensorSlot, offsets: Array) -> str:
    """Describes writes to a slot's guards, given their offsets from its beginning."""
    addresses = offsets + slot.begin
    elements = len(np.unique((addresses - slot.start) // slot.dtype.itemsize))
    side = "in the gaps of"
    if addresses[0] < slot.start:
        side = "before the start of"
    elif addresses[0] >= slot.stop:
        side = "past the end of"
    return f"wrote {elements} {'elements' if elements > 1 else 'element'} {side} {slot.name}"


def protect(memory: Array, start: int, stop: int, access: int) -> None:
    """Sets how this process may touch some pages of a region."""
    _LIBC.mprotect(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(stop - start), access)


class MappedArena:
    """The worker's side of the arena."""

    def __init__(self, descriptors: Sequence[int]) -> None:
        self._descriptors = descriptors
        self._mapped: dict[int, Array] = {}

    def memory(self, region: int, size: int) -> Array:
        """Returns a region, with its fences shut."""
        if len(self._mapped.get(region, ())) != size:
            memory = self._mapped[region] = np.frombuffer(mmap.mmap(self._descriptors[region], size), np.uint8)
            for fence in (0, size - _FENCE):
                protect(memory, fence, fence + _FENCE, PROT_NONE)
        return self._mapped[region]
