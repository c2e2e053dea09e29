"""Infers the declaration of an op from one call of its reference."""

import contextlib
import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from tilefuzz.core.arrays import to_numpy
from tilefuzz.core.axes import axis_names
from tilefuzz.core.case import Inputs
from tilefuzz.core.declaration import Declaration, Described
from tilefuzz.core.domain import Domain
from tilefuzz.core.errors import Unsupported, UsageError
from tilefuzz.core.formats import Array, dtype_name
from tilefuzz.core.ops.declared import declared_op, lengths_field
from tilefuzz.core.tensor import MOST_AXES, PACKED, Offsets, Size, Tensor
from tilefuzz.fuzz.user_ops import described
from tilefuzz.fuzz.user_ops.examples.axes import Axes, Slot, Values
from tilefuzz.fuzz.user_ops.examples.declaration import case_dtype, with_values
from tilefuzz.fuzz.user_ops.examples.probing import infer_axes
from tilefuzz.fuzz.user_ops.examples.values import even_lengths, plain_values, ragged_total
from tilefuzz.oracles.tracing.frontends import front_end
from tilefuzz.oracles.tracing.places import error_text
from tilefuzz.oracles.tracing.reference import Reference, Trace
from tilefuzz.targets.adapters import Example, flattened, is_array

# A small integer is more likely an axis's number or an option than a size, unless its name says so.
_SMALLEST_SIZE = 5
_SIZE_NAMES = re.compile(r"^(n|m|k|b|h|t|d)$|(^|_)(n|num|len|length|size|batch|heads|rows|cols|shape)($|_)|seqlen")
_CACHE_NAMES = re.compile(r"cache|pages|pool|buffer")
# These are settings of a kernel, even if they equal a size. But a block's size may be that of a cache's pages.
_TILE_NAMES = re.compile(r"(?<!num_)(?<!n_)(block|tile|chunk)|group_?size|warps|stages|window|kernel|dilation|padding")
_PAGE_NAMES = re.compile(r"(block|page)_?size")


class ExampleInference:
    """The axes and the arguments of an example.

    Attributes:
        framework: that of its arrays.
        dtype: the one that the case's dtype stands for, if it has such a tensor.
    """

    def __init__(self, example: Example) -> None:
        self._example = example
        arrays = {name: leaf for name, leaf in example.leaves.items() if is_array(leaf)}
        if not arrays:
            raise UsageError(
                "the example has no array. Give it as a tuple of the arguments, such as (x, weight, 1e-6)."
            )
        homes = {type(array).__module__.partition(".")[0].removesuffix("lib") for array in arrays.values()}
        self.framework = next((name for name in ("torch", "jax") if name in homes), "numpy")
        self._arrays = {name: _read(name, array) for name, array in arrays.items()}
        self._scalars = {name: np.asarray(leaf).item() for name, leaf in example.leaves.items() if name not in arrays}
        for name, value in self._scalars.items():
            if type(value) is int and abs(value) >= 2**63:
                raise UsageError(f"{name} does not fit 64 bits. Bind it with functools.partial.")
        self._device = next((array.device for array in arrays.values()), None) if self.framework == "torch" else None
        self.dtype = case_dtype(self._arrays)
        self._twins = _twins(self._arrays)
        self._slots = self._find_slots()
        self._totals = self._find_totals()
        self._error: Exception | None = None
        self._is_abstract = self.framework == "jax" and self._runs_abstractly(self._arrays | self._scalars)
        # Zeros are valid indices at any size. Where the reference refuses them, it gets ones, or the example's own.
        for self._largest_index in (0, 1, None):
            if axes := infer_axes(self._slots, self._runs, self._traces):
                break
        else:
            assert self._error is not None
            raise UsageError(f"the reference raises on the example: {error_text(self._error)}")
        self.axes: Axes = axes
        self._settle_scalars()
        self._settle_offsets()
        self._tie_batches()

    def run(self, inputs: Inputs) -> tuple[Any, Inputs]:
        """Calls the reference untraced, where the example lies."""
        with warnings.catch_warnings(action="ignore"):
            if self._device is None or self._device.type == "cpu":
                return front_end(self.framework).run(self._example.call_reference, inputs)
            moved: Inputs = {}

            def on_device(**values: Any) -> Any:
                moved.update(
                    {name: value.to(self._device) if is_array(value) else value for name, value in values.items()}
                )
                return self._example.call_reference(**moved)

            return front_end("torch").run(on_device, inputs)[0], moved

    def _find_slots(self) -> list[Slot]:
        modules = [
            part
            for module in (self._example.kernel, self._example.reference)
            if self._example.weights
            for part in module.modules()
        ]
        # A module that has noted a size cannot take weights of another.
        noted = {value for module in modules for value in vars(module).values() if type(value) is int}
        slots = [
            Slot(f"{name}_{position}", size, name, position, array.shape)
            for name, array in self._arrays.items()
            for position, size in enumerate(array.shape)
            if name not in self._twins and not (name in self._example.weights and size in noted)
        ]
        sizes = {slot.value for slot in slots}
        for name, value in self._scalars.items():
            is_size = (
                type(value) is int and value in sizes and (value >= _SMALLEST_SIZE or _SIZE_NAMES.search(name.lower()))
            )
            inner_sizes = {slot.value for slot in slots if 0 < slot.position < len(slot.shape) - 1}
            is_page = _PAGE_NAMES.search(name.lower()) and value in inner_sizes
            if is_size and value > 1 and (is_page or not (_TILE_NAMES.search(name.lower()) or self._is_top_k(name))):
                slots.append(Slot(name, value, name))
        return slots

    def _find_totals(self) -> dict[str, tuple[int, bool]]:
        """Returns, for each tensor of offsets or lengths, the slot that it adds up to, and whether it is cumulative."""
        totals: dict[str, tuple[int, bool]] = {}
        for name, array in self._arrays.items():
            if found := ragged_total(array, name):
                fitting = [
                    at
                    for at, slot in enumerate(self._slots)
                    if slot.value == found[0]
                    and slot.owner != name
                    and slot.shape
                    # A tensor with a row for each sequence is padded, and its width is their total only by chance.
                    and (found[1] or len(array) == 1 or len(array) not in slot.shape[: slot.position])
                ]
                # Positions such as 0, 1, 2 look like offsets too, but then a tensor has as many rows.
                if fitting and not (found[1] and len(array) > 2 and (np.diff(array) == 1).all() and "cu_" not in name):
                    own = [at for at in fitting if set(self._slots[at].owner.split("_")) & set(name.split("_"))]
                    totals[name] = min(own or fitting, key=lambda at: self._slots[at].position), found[1]
        return totals

    def _inputs(self, values: Values) -> Inputs:
        shapes, inputs = {name: list(array.shape) for name, array in self._arrays.items()}, dict(self._scalars)
        for slot, value in zip(self._slots, values, strict=True):
            if slot.shape:
                shapes[slot.owner][slot.position] = value
            else:
                inputs[slot.owner] = value
        for name, array in self._arrays.items():
            if name in self._totals:
                at, cumulative = self._totals[name]
                inputs[name] = even_lengths(shapes[name][0], values[at], cumulative=cumulative).astype(array.dtype)
            else:
                inputs[name] = plain_values(
                    name, array, tuple(shapes[self._twins.get(name, name)]), self._largest_index
                )
        return inputs

    def _runs_abstractly(self, inputs: Inputs) -> bool:
        """Whether JAX can trace the reference. That takes milliseconds, where running it would compile each step."""
        import jax

        arrays = {name: value for name, value in inputs.items() if isinstance(value, np.ndarray)}
        try:
            jax.eval_shape(lambda traced: self._example.call_reference(**inputs | traced), arrays)
        except Exception as error:
            self._error = error
            return False
        return True

    def _runs(self, values: Values) -> bool:
        if self._is_abstract:
            return self._runs_abstractly(self._inputs(values))
        try:
            self.run(self._inputs(values))
        except Exception as error:
            self._error = error
            return False
        return True

    def _traces(self, values: Values) -> bool:
        """Whether the traced reference takes these sizes too. torch skips its checks where an operand is empty."""
        if self.framework == "torch":
            try:
                Trace(Reference(self._example.call_reference, "torch"), self._inputs(values))
            except (UsageError, Unsupported):
                pass  # which says nothing of the sizes
            except Exception:
                return False
        return True

    def _settle_scalars(self) -> None:
        """Decides on each integer that equals a size, although the reference lets it differ.

        A kernel often takes a size that its reference reads from a shape, so it is that size.
        """
        axes = self.axes
        of_tensors = [formula for formula, slot in zip(axes.formulas, self._slots, strict=True) if slot.shape]
        for at, slot in enumerate(self._slots):
            if slot.shape or set(axis_names(axes.formulas[at])) <= {
                name for formula in of_tensors for name in axis_names(formula)
            }:
                continue
            equal = [
                formula for formula, other in zip(of_tensors, self._slots, strict=False) if other.value == slot.value
            ]
            # Of equal sizes, a name such as `n_rows` or `m` means the first, and any other the last.
            tied = equal[0] if re.search(r"rows?$|batch|^[mb]$", slot.name.lower()) else equal[-1]
            for formula in (tied, str(slot.value)):
                trial = replace(
                    axes, formulas=[formula if position == at else own for position, own in enumerate(axes.formulas)]
                )
                if self._runs(trial.values()):
                    axes.formulas[at] = formula
                    break
        used = {name for formula in axes.formulas for name in axis_names(formula)}
        axes.limits = [limit for limit in axes.limits if used.issuperset(limit)]
        for formula, slot in zip(list(axes.formulas), self._slots, strict=True):
            if not slot.shape and formula in axes.sizes and formula != slot.name:
                self.rename(formula, slot.name)

    def _is_top_k(self, name: str) -> bool:
        """Whether a number says how many elements to select, and is not the size that a product sums over."""
        if not re.fullmatch(r"k|top_?k", name):
            return False
        inputs = self._arrays | self._scalars
        try:
            results = [flattened(self.run(inputs | {name: self._scalars[name] - less})[0]) for less in (0, 1)]
        except Exception:
            return False
        return [np.shape(result) for result in results[0]] != [np.shape(result) for result in results[1]]

    def _tie_batches(self) -> None:
        """Ties the batches of tensors that the reference handles side by side, as RoPE does queries and keys."""
        for names in combinations((name for name, array in self._arrays.items() if array.ndim > 2), 2):
            first, second = map(self._axes_of, names)
            are_alike = len(first) == len(second) and first[-1] == second[-1] and first[0] != second[0]
            if are_alike and self.axes.example.get(first[0], 0) == self.axes.example.get(second[0]):
                is_indexed = any(_CACHE_NAMES.search(name.lower()) for name in names)
                if not (is_indexed or self._totals) and self._runs(
                    self.axes.values(**{second[0]: self.axes.sizes[first[0]]})
                ):
                    self.rename(second[0], first[0])

    def _settle_offsets(self) -> None:
        """Names the count of sequences behind each tensor of offsets, which is one less than its length."""
        for name, (_, cumulative) in self._totals.items():
            (axis,) = self._axes_of(name)
            if cumulative and axis in self.axes.sizes:
                self.axes.substitute(axis, f"{axis}+1")
                self.axes.sizes[axis] -= 1
                self.axes.example[axis] -= 1
                self.axes.ranges.pop(axis, None)

    def rename(self, old: str, new: str) -> None:
        """Gives an axis another name, which ties it to the axis of that name if there is one."""
        axes = self.axes
        for known in (axes.sizes, axes.example, axes.ranges, axes.start):
            if old in known:
                known.setdefault(new, known[old])  # type: ignore[arg-type]
        axes.substitute(old, new)
        axes.limits = [(small, large) for small, large in axes.limits if small != large]

    def name_axes(self, name: str, tensor: Tensor) -> None:
        """Gives the axes of an argument, wherever they occur, the new names that they have in a description of it."""
        for position, new in enumerate(tensor.axes.split()[: self._arrays[name].ndim] if name in self._arrays else ()):
            if (old := self._axes_of(name)[position]) in self.axes.sizes and new.isidentifier() and new != old:
                self.rename(old, new)

    def _axes_of(self, name: str) -> list[str]:
        axes = list(map(str, self._arrays[name].shape))
        for formula, slot in zip(self.axes.formulas, self._slots, strict=True):
            if slot.owner == self._twins.get(name, name):
                axes[slot.position] = formula
        return axes

    def arguments(self) -> dict[str, Described]:
        """Returns the description of each array and each number."""
        tensors = {name: self._tensor(name) for name in self._arrays}
        reference = Reference(self._example.call_reference, self.framework)
        probes, axes = self._inputs(self.axes.values()), self.axes
        tensors = with_values(tensors, self._arrays, probes, axes.sizes, axes.example, reference, self.run)
        for name in self._example.weights:
            if self._arrays[name].ndim > 1 and not tensors[name].is_whole:
                tensors[name] = Tensor(tensors[name].axes, dtype=tensors[name].dtype, structure="weights")
        sizes = {slot.name: formula for formula, slot in zip(axes.formulas, self._slots, strict=True) if not slot.shape}
        scalars = {
            name: Size(sizes[name]) if axis_names(sizes.get(name, "")) else described(name, [value])
            for name, value in self._scalars.items()
            if np.isfinite(value)
        }
        found = tensors | scalars
        return {name: found[name] for name in self._example.leaves if name in found}

    def with_empty_sequences(self, draft: Declaration) -> dict[str, Domain]:
        """Returns the domain, with 0, of the lengths behind each tensor in which the example has an empty sequence."""
        defaults = {field.name: field.default for field in declared_op(draft).fields}
        names = [
            lengths_field(name, draft.tensors[name])
            for name, (_, cumulative) in self._totals.items()
            if not (np.diff(self._arrays[name]) if cumulative else self._arrays[name]).all()
        ]
        return {name: Domain.of(range(defaults[name].numbers[-1] + 1)) for name in names if name in defaults}

    def _tensor(self, name: str) -> Tensor:
        axes, dtype = self._axes_of(name), self._arrays[name].dtype.name
        if "0" in axes:
            raise UsageError(f"{name} is empty in the example, which shows nothing of its axes. Give it some elements.")
        if name in self._totals:
            at, cumulative = self._totals[name]
            with contextlib.suppress(UsageError):
                return Offsets(axes[0], total=self.axes.formulas[at], cumulative=cumulative, dtype=dtype)
            raise UsageError(
                f"{name} holds the lengths of sequences, but their number or their total cannot vary. "
                "Bind it with functools.partial."
            )
        packed = dtype_name(self._example.leaves[name].dtype)
        return Tensor(" ".join(axes), dtype=packed if packed in PACKED else None if dtype == self.dtype else dtype)


def _twins(arrays: Mapping[str, Array]) -> dict[str, str]:
    """Returns the first of each cache's twins, such as k_cache for v_cache.

    A reference handles each on its own, but no kernel takes two caches of one shape to be so by chance.
    """
    caches = [name for name in arrays if _CACHE_NAMES.search(name.lower())]
    firsts = {name: next(other for other in caches if arrays[other].shape == arrays[name].shape) for name in caches}
    return {name: first for name, first in firsts.items() if first != name}


def _read(name: str, array: Any) -> Array:
    """Returns an example's array in numpy. There is no case in float64, so that becomes float32."""
    if "complex" in str(array.dtype) or getattr(array, "is_meta", False) or getattr(array, "is_sparse", False):
        raise UsageError(f"{name} must be a dense array of real numbers, which holds its values.")
    if array.ndim > MOST_AXES:
        raise UsageError(f"{name} has {array.ndim} axes, past the limit of {MOST_AXES}.")
    read = to_numpy(array)
    return read.astype(np.float32) if read.dtype == np.float64 else read
