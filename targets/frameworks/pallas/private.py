"""PRIVATE API: every patch to JAX's Pallas TPU interpreter is in this module.

The patches say which kernels ran, change the DMA mode and fresh memory without a new compilation, catch negative
indices, and add accesses through reshaped and bitcast refs. On a version that is not listed nothing is patched:
the interpreter's own checks still run, and a kernel that it cannot run is declined.
"""

import dataclasses
import importlib
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import tpu as pltpu

from tilefuzz.core.formats import Array

KNOWN_VERSIONS = ("0.10.2", "0.11.2")
_PADDING, _OUTSIDE = -1, -2
_INTERPRETERS = {
    "pallas.hlo_interpreter": "pallas_call_hlo_interpret",
    "pallas.mosaic.interpret.interpret_pallas_call": "interpret_pallas_call",
}


@dataclasses.dataclass(eq=False)
class Kernel:
    """One pallas_call, as it was traced."""

    for_tpu: bool = True
    copies: bool = True  # whether it starts DMAs of its own
    call: Callable[..., Any] = lambda: None  # the same call, but not interpreted
    arguments: Sequence[Any] = ()
    compiled: Any = None


launched: list[Kernel] = []  # since `prepare`
_state: dict[str, Any] = {"patched": False}


def _private(name: str) -> Any:
    return importlib.import_module(f"jax._src.{name}")


def prepare(dma_mode: Any, fresh: int) -> Any:
    """Returns the interpreter's parameters for the next call, and forgets the kernels launched so far."""
    launched.clear()
    _state.update(dma_mode=dma_mode, fresh=fresh)
    if _state["patched"]:
        return pltpu.InterpretParams(detect_races=True)
    return pltpu.InterpretParams(
        detect_races=True, dma_execution_mode=dma_mode, uninitialized_memory="nan" if fresh else "zero",
        grid_point_recorder=_record_grid_point,
    )  # fmt: skip


def _record_grid_point(token: Any, *_: Any) -> Any:
    launched[:] = [Kernel()]
    return token


def recover() -> None:
    """Resets the interpreter after an error, which the next call would otherwise inherit."""
    try:
        jax.effects_barrier()
    except Exception:
        _private("dispatch").runtime_tokens.clear()
    pltpu.reset_tpu_interpret_mode_state()


def install(generation: str | None) -> bool:
    """Patches the interpreter if this version of jax is known, and returns whether it did."""
    # It logs a long traceback for each error that it also raises.
    logging.getLogger("jax._src.callback").disabled = True
    if not jax.__version__.startswith(KNOWN_VERSIONS):
        return False
    core = _private("pallas.mosaic.interpret.interpret_pallas_call")
    core.interpret_pallas_call = partial(_interpret, core.interpret_pallas_call)
    core._initialize_shared_memory = partial(_initialise, core._initialize_shared_memory)
    for name in ("get", "store", "swap"):
        setattr(core, name, core.fail_on_exception(partial(_access, core, name, getattr(core, name).__wrapped__)))
    _private("pallas.mosaic.interpret.utils").get_uninitialized_array = _fresh_array
    # Kernels that ask which chip they are on.
    info = _private("pallas.mosaic.tpu_info")
    info.registry["cpu"] = lambda: info.get_tpu_info_for_chip(info.ChipVersion(generation or "v5e"), 1)
    _state["patched"] = True
    return True


def when_interpreting(note: Callable[[], None]) -> None:
    """Calls `note` whenever a kernel goes to either interpreter, and changes nothing. Use it instead of `install`."""

    def noted(original: Callable[..., Any], *arguments: Any, **params: Any) -> Any:
        note()
        return original(*arguments, **params)

    if jax.__version__.startswith(KNOWN_VERSIONS):
        for module, name in _INTERPRETERS.items():
            setattr(_private(module), name, partial(noted, getattr(_private(module), name)))


def _equations(jaxpr: Any) -> Iterator[Any]:
    yield from jaxpr.eqns
    for inner in _private("core").subjaxprs(jaxpr):
        yield from _equations(inner)


def _interpret(original: Callable[..., Any], *arguments: Any, interpret_params: Any, **params: Any) -> Any:
    equations = list(_equations(params["jaxpr"]))
    names = {equation.primitive.name for equation in equations}
    masked_loads = (equation for equation in equations if equation.primitive.name == "masked_load")
    # A TPU has neither masked loads nor atomics, so such a kernel is one for a GPU.
    for_tpu = isinstance(params["compiler_params"], pltpu.CompilerParams | None) and not (
        names & {"atomic_rmw", "atomic_cas"}
        or any(jax.tree.unflatten(load.params["args_tree"], load.invars)[2] is not None for load in masked_loads)
    )
    native = partial(_private("pallas.pallas_call").pallas_call_p.bind, interpret=False, **params)
    shapes = [jax.ShapeDtypeStruct(argument.shape, argument.dtype) for argument in arguments]
    kernel = Kernel(for_tpu, "dma_start" in names, native, shapes)
    jax.experimental.io_callback(lambda: launched.append(kernel), None, ordered=True)
    if not for_tpu:
        return _private("pallas.hlo_interpreter").pallas_call_hlo_interpret(*arguments, **params)
    semantics = getattr(params["compiler_params"], "dimension_semantics", None)
    if semantics and len(semantics) < len(grid := params["grid_mapping"].grid):
        # vmap adds axes to the grid. The compiler takes them as parallel; the interpreter forgets them.
        longer = ("parallel",) * (len(grid) - len(semantics)) + tuple(semantics)
        params["compiler_params"] = params["compiler_params"].replace(dimension_semantics=longer)
    results = original(*arguments, interpret_params=interpret_params, **params)
    # It pads inputs to whole blocks, and leaves that padding on an output that aliases one.
    return [
        result if result.shape == wanted.shape else result[tuple(map(slice, wanted.shape))]
        for result, wanted in zip(results, params["out_avals"], strict=True)
    ]


def _initialise(original: Callable[..., Any], *arguments: Any, interpret_params: Any) -> Any:
    params = dataclasses.replace(interpret_params, dma_execution_mode=_state["dma_mode"])
    return original(*arguments, interpret_params=params)


def _fresh_array(shape: Sequence[int], dtype: Any, _: str) -> Any:
    dtype = np.dtype(dtype)

    def fresh() -> Array:
        data = np.full(dtype.itemsize, _state["fresh"], np.uint8)
        return (data.astype(bool) if dtype.kind == "b" else data.view(dtype)).reshape(())

    return jnp.full(shape, jax.pure_callback(fresh, jax.ShapeDtypeStruct((), dtype)), dtype)


def _access(
    core: Any, name: str, original: Callable[..., Any], token: Any, device: Any, local_core: Any, space: Any,
    buffer: Any, transforms: Any, *rest: Any, **options: Any,
) -> Any:  # fmt: skip
    """Serves a get, store or swap. Passes those that are plain and in bounds on to the original."""
    shared, space_name = core._get_shared_memory(), core.TPU_MEMORY_SPACE_NAMES[int(space)]
    key = (space_name, int(buffer), int(device), core._local_core_id_or_zero_if_hbm(int(local_core), space_name))
    content, steps = shared.mem[key].content, jax.tree.map(int, transforms)
    mask = np.asarray(rest[1]) if name == "swap" and rest[1] is not None else None
    if mask is None and all(hasattr(step, "indices") for step in steps):
        ranges = list(map(_indices, core.interpret_utils.to_range(steps)))
        spans_and_sizes = zip(ranges, content.shape, strict=False)
        if all(span.step == 1 and 0 <= span.start <= span.stop <= size for span, size in spans_and_sizes):
            return original(token, device, local_core, space, buffer, transforms, *rest, **options)

    offsets, dtype = _byte_offsets(core, content, steps, is_dma=options.get("clock") is not None)
    real = offsets != _PADDING if mask is None else mask[..., None] & (offsets != _PADDING)
    active = offsets[real]
    verb = "read" if name == "get" else "write"
    if (active < 0).any():
        source_info = options.get("source_info")
        frame = _private("source_info_util").user_frame(source_info.traceback) if source_info else None
        line = f" at {Path(frame.file_name).name}:{frame.start_line}" if frame else " by a BlockSpec"
        index = "".join(_index_text(core, step) for step in steps)
        raise IndexError(f"Out-of-bounds {verb} of ref{index}{line}, in a buffer of shape {content.shape}")
    memory = content.reshape(-1).view(np.uint8)
    old = np.where(offsets < 0, np.uint8(_state["fresh"]), memory.take(offsets, mode="clip")).view(dtype)[..., 0]
    if name != "get":
        new = np.array(rest[0], order="C", ndmin=1).view(np.uint8).reshape(offsets.shape)
        memory[active] = new[real]
    elements = np.unique(active // content.itemsize)
    coordinates = np.unravel_index(elements, content.shape) if elements.size and content.ndim else ()
    box = tuple(slice(int(along_axis.min()), int(along_axis.max()) + 1, 1) for along_axis in coordinates)
    # Races are judged on boxes. An access with gaps would be blamed for what lies in them.
    if elements.size == math.prod(side.stop - side.start for side in box):
        thread = int(device), int(local_core)
        has_thread_keys = hasattr(shared, "ThreadKey")  # from jax 0.11 on
        own_clock = shared.get_buffer_content(
            key, box, thread if has_thread_keys else shared.get_global_core_id(*thread)
        )[2]
        clock = own_clock if options.get("clock") is None else options["clock"]
        check = getattr(core.races, f"check_{verb}")
        check(*([thread] if has_thread_keys else thread), clock, key, box, source_info=options.get("source_info"))
    return token if name == "store" else (token, old)


def _indices(index: slice | int) -> range:
    return range(index, index + 1) if isinstance(index, int) else range(index.start, index.stop, index.step or 1)


def _index_text(core: Any, step: Any) -> str:
    if not hasattr(step, "indices"):
        return ".view"
    indices = core.interpret_utils.to_range([step])
    parts = (index if isinstance(index, int) else f"{index.start}:{index.stop}" for index in indices)
    return f"[{', '.join(map(str, parts))}]"


def _ends_a_tile(wanted: range, size: int, shape: tuple[int, ...]) -> bool:
    """Whether a range starts inside an axis, and stops at the end of its last tile.

    A buffer is allocated in whole tiles, and a DMA of its last, partial block is rounded up to one.
    """
    tiles: list[int] = []
    if size == shape[-1]:
        tiles += [128, 256, 512, 1024] if len(shape) == 1 else [128]
    if len(shape) > 1 and size == shape[-2]:
        tiles += [2, 4, 8, 16, 32]
    return wanted.start < size and any(wanted.stop == -(-size // tile) * tile for tile in tiles)


def _byte_offsets(core: Any, content: Array, steps: Sequence[Any], *, is_dma: bool) -> tuple[Array, np.dtype[Any]]:
    """Returns where the bytes of each element of a view lie in the buffer, on a last axis, and the view's dtype.

    A byte that is not in the buffer gets _OUTSIDE or _PADDING.
    """
    offsets, dtype = np.arange(content.nbytes).reshape(*content.shape, content.itemsize), content.dtype
    for step in steps:
        if hasattr(step, "indices"):
            for axis, index in reversed(list(enumerate(core.interpret_utils.to_range([step])))):
                wanted = np.array(_indices(index), np.int64)
                size = offsets.shape[axis]
                if size:
                    offsets = offsets.take(wanted, axis, mode="clip")
                along = np.moveaxis(offsets, axis, 0)
                if is_dma and _ends_a_tile(_indices(index), size, content.shape):
                    along[wanted >= size] = np.minimum(along[wanted >= size], _PADDING)
                else:
                    along[wanted >= size] = _OUTSIDE
                along[wanted < 0] = _OUTSIDE
                if isinstance(index, int):
                    offsets = offsets.squeeze(axis)
        elif type(step).__name__ == "ReshapeTransform":
            offsets = offsets.reshape(*step.shape, dtype.itemsize)
        elif type(step).__name__ == "BitcastTransform":
            # A TPU packs narrow elements from neighbouring rows into one word, so each column is one run of bytes.
            dtype, columns = np.dtype(step.dtype), offsets.swapaxes(-2, -3)
            offsets = columns.reshape(*columns.shape[:-2], -1, dtype.itemsize).swapaxes(-2, -3)
        else:
            raise AttributeError(f"'{type(step).__name__}' object has no attribute 'indices'")
    return np.ascontiguousarray(offsets), dtype
