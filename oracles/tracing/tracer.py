"""Runs a reference on tracked tensors, and gives each ATen call to the rule for it."""

import re
from collections.abc import Collection
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tilefuzz.core.errors import Unsupported
from tilefuzz.core.formats import FLOAT32, Array
from tilefuzz.oracles.bounds.calculator import Calculator
from tilefuzz.oracles.bounds.interval import Bounded
from tilefuzz.oracles.expected import EPSILON
from tilefuzz.oracles.tracing.aten_rules import FACTORIES, INDICES, MOVES, RULES, SELECTIONS
from tilefuzz.oracles.tracing.decompositions import COMPOSED
from tilefuzz.oracles.tracing.tracked import CannotBound, Storage, Tracked, format_for

_CASTS = ("to", "_to_copy", "type_as", "convert_element_type")
# The parameters of a move that hold what is moved. The other tensors say where.
_MOVED = ("self", "tensors", "src", "source", "values", "weight")
# A product's terms are far cheaper than a step that makes an array. A call costs as much as a small array.
_WORK_PER_ELEMENT, _WORK_PER_TERM, _WORK_PER_CALL = 3, 1 / 8, 200


class Tracer(TorchDispatchMode):
    """Follows the ATen calls of a reference.

    Use it under `torch.inference_mode`, in which composite operations arrive whole.
    """

    def __init__(self, calculator: Calculator, stored: Collection[int] = ()) -> None:
        """Starts a trace, in which the tensors at the positions `stored` in `made` may be rounded before use."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.calculator, self._stored = calculator, stored
        self.made: list[Storage] = []
        self.work: list[float] = []  # of each step
        self._within: list[Any] = []  # the operations that are being decomposed

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, self._tracked, (args, kwargs or {}))
        name, schema = func.overloadpacket.__name__, func._schema
        if torch.Tag.inplace_view in func.tags:
            with no_dispatch():
                func(args[0].value, *args[1:], **kwargs)
                func(args[0].error, *args[1:], **kwargs)
                return func(args[0], *args[1:], **kwargs)
        if schema.is_mutable and func.namespace == "aten":
            return self._in_place(func, name, args, kwargs)
        return self._call(func, name, args, kwargs)

    def _tracked(self, tensor: torch.Tensor) -> Tracked:
        if isinstance(tensor, Tracked):
            return tensor
        if tensor.is_complex():
            raise CannotBound("complex numbers")
        value = tensor.detach().double() if tensor.is_floating_point() else tensor
        error = Bounded.constant(value.numpy()).error * tensor.is_floating_point()
        return self.track(Bounded(value.numpy(), error), tensor.dtype)

    def track(self, bounded: Bounded, dtype: torch.dtype) -> Tracked:
        return self._noted(Tracked.of(bounded, dtype))

    def _noted(self, tensor: Tracked) -> Tracked:
        if len(self.made) in self._stored:
            tensor.shared.keep_in(self.calculator.storage)
        self.made.append(tensor.shared)
        self.work += [_WORK_PER_ELEMENT * max(tensor.value.numel(), 1), _WORK_PER_CALL]
        return tensor

    def _operand(self, tensor: Tracked) -> Bounded:
        bounded, format = tensor.read(), tensor.shared.kept_in
        tensor.shared.is_used = True
        if format is FLOAT32:
            return bounded
        # Rounding it to the input dtype again would change nothing.
        is_computed = bounded.lineage.is_computed and format.bits > self.calculator.storage.bits
        return replace(bounded.rounded_to(format), lineage=replace(bounded.lineage, is_computed=is_computed))

    def _refuse(self, func: Any) -> CannotBound:
        inner = func.overloadpacket.__name__
        outer = self._within[0].overloadpacket.__name__ if self._within else inner
        what = f"{func.namespace}.{inner}" if outer == inner else f"aten.{outer} (by way of {inner})"
        if torch.Tag.nondeterministic_seeded in func.tags:
            return CannotBound(what, "its result is random")
        return CannotBound(what)

    def _call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tracked)]
        if name in _CASTS:
            return self._cast(args, kwargs)
        if func.namespace == "prims":
            return self._decomposed(func, func.prim_impl, args, kwargs)
        if func.namespace != "aten" or re.search("complex|polar|fft", name) or func is torch.ops.aten.view.dtype:
            raise self._refuse(func)
        if func.is_view or (name in MOVES and func._schema.arguments[0].name in _MOVED):
            return self._move(func, args, kwargs)
        if name in FACTORIES:
            return self._factory(func, name, args, kwargs)
        if name == "_local_scalar_dense":
            return self._item(args[0])
        if name in (*SELECTIONS, *INDICES) and func._overloadname != "other":
            return self._selection(func, name, args, kwargs)
        dtype = None
        has_floats = any(tensor.is_floating_point() for tensor in tensors)
        if not has_floats and torch.Tag.nondeterministic_seeded not in func.tags:
            # Integers and masks are exact, whatever is done with them.
            plain = self._call_on(func, "value", args, kwargs)
            dtype = getattr(tree_leaves(plain)[0], "dtype", torch.int64)
            if not dtype.is_floating_point and all(tensor.is_exact for tensor in tensors):
                for tensor in tensors:
                    tensor.refuse_if_ambiguous()
                return tree_map_only(torch.Tensor, self._tracked, plain)
        if name in RULES and not self._is_other_overload(func, name, tensors):
            return self._by_rule(name, args, kwargs, tensors, dtype)
        is_composite = func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
        steps = COMPOSED.get(name) or (func.decompose if is_composite else decomposition_table.get(func))
        if steps is None:
            raise self._refuse(func)
        return self._decomposed(func, steps, args, kwargs)

    @staticmethod
    def _is_other_overload(func: Any, name: str, tensors: list[Tracked]) -> bool:
        """Whether this is an overload that the rule of its name was not written for."""
        on_bits = name.startswith("bitwise") and any(tensor.dtype != torch.bool for tensor in tensors)
        return on_bits or func in (torch.ops.aten.round.decimals, torch.ops.aten.where.default)

    def _decomposed(self, func: Any, steps: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in self._within:  # it has come back to itself
            raise self._refuse(func)
        self._within.append(func)
        try:
            with self:
                return steps(*args, **kwargs)
        except CannotBound as error:
            if len(self._within) > 1 or f".{func.overloadpacket.__name__}" in str(error):
                raise
            raise self._refuse(func) from None  # the user wrote this call, and not the one inside it
        finally:
            self._within.pop()

    @staticmethod
    def _call_on(func: Any, part: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls `func` on one part of each tracked tensor: its "value" or its "error"."""
        args, kwargs = tree_map_only(Tracked, lambda tensor: getattr(tensor, part), (args, kwargs))
        return func(*args, **kwargs)

    def _by_rule(self, name: str, args: Any, kwargs: dict[str, Any], tensors: list[Tracked], dtype: Any) -> Tracked:
        asked = next((arg for arg in (*args, kwargs.pop("dtype", None)) if isinstance(arg, torch.dtype)), None)
        operands, options = tree_map_only(Tracked, self._operand, (args, kwargs))
        if name in ("mm", "bmm"):
            self.work.append(max(args[0].numel() * args[1].shape[-1], 1) * _WORK_PER_TERM)
        result = RULES[name](self.calculator, *operands, **options)
        if result.value.dtype == bool:
            return self.track(result, torch.bool)
        return self.track(result, asked or dtype or _promoted_dtype(tensors))

    def _cast(self, args: Any, kwargs: dict[str, Any]) -> Tracked:
        """Casts a tensor. The exact value is not rounded to a 16-bit float, but a kernel's copy may be."""
        tensor, given = args[0], [*args[1:], kwargs.get("dtype")]
        named = (arg.dtype if isinstance(arg, Tracked) else arg for arg in given)
        dtype: torch.dtype = next((arg for arg in named if isinstance(arg, torch.dtype)), tensor.dtype)
        if dtype.is_complex:
            raise CannotBound("complex numbers")
        # The casts inside torch's decompositions are not the reference's own.
        format = FLOAT32 if self._within else format_for(dtype)
        is_copy = kwargs.get("copy") or any(arg is True for arg in given[2:-1])
        if dtype == tensor.dtype and not is_copy and (format is FLOAT32 or tensor.is_exact):
            return tensor  # type: ignore[no-any-return]
        if dtype.is_floating_point and dtype.itemsize == 1:  # quantising is the point, so it is part of the truth
            rounded = self.calculator.extreme(format_for(dtype).round, self._operand(tensor))
            error = np.where(rounded.most > format_for(dtype).largest, np.inf, rounded.error)
            return self.track(Bounded(rounded.value, error, replace(rounded.lineage, is_computed=False)), dtype)
        if dtype.is_floating_point:
            if format is not tensor.shared.kept_in and FLOAT32 not in (format, tensor.shared.kept_in):
                result = self.track(self._operand(tensor), dtype)
            else:
                result = self.track(tensor.read(), dtype)
                result.shared.keep_in(tensor.shared.kept_in)
            result.shared.keep_in(format)
            result.shared.cast_from = tensor.shared
            return result
        bounded = self._operand(tensor)
        if dtype == torch.bool:
            return self.track(RULES["ne"](self.calculator, bounded, 0), dtype)
        whole = self.calculator.extreme(np.trunc, bounded)
        fits = (whole.value >= torch.iinfo(dtype).min) & (whole.value <= torch.iinfo(dtype).max)
        if not tensor.is_floating_point():  # between integers a cast wraps
            return self.track(Bounded(tensor.value.to(dtype).numpy(), bounded.error), dtype)
        return self.track(Bounded(np.where(fits, whole.value, 0), np.where(fits, whole.error, np.inf)), dtype)

    def _move(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        if named.get("accumulate") or named.get("reduce"):
            raise self._refuse(func)
        keys = [key for key in named if key in _MOVED or key == func._schema.arguments[0].name]
        moved = [leaf for leaf in tree_leaves([named[key] for key in keys]) if isinstance(leaf, Tracked)]
        if not func.is_view:
            tensors = [leaf for leaf in tree_leaves(named) if isinstance(leaf, Tracked)]
            indices = [tensor for tensor in tensors if all(tensor is not other for other in moved)]
            for index in indices:
                index.refuse_if_ambiguous()
                if not index.is_exact:
                    raise Unsupported("rounding decides an index")
        floats = [tensor.dtype for tensor in moved if tensor.is_floating_point()]
        dtype = reduce(torch.promote_types, floats or [tensor.dtype for tensor in moved])

        def part(which: str) -> Any:
            def take(tensor: Tracked) -> torch.Tensor:
                return getattr(tensor, which).double() if floats else getattr(tensor, which)  # type: ignore[no-any-return]

            given = named | {key: tree_map_only(Tracked, take, named[key]) for key in keys}
            if which == "error" and "value" in named:
                given["value"] = float(Bounded.constant(named["value"]).error)
            return self._call_on(func, "value", list(given.values())[: len(args)], {key: given[key] for key in kwargs})

        values, errors = part("value"), part("error")
        if func.is_view:
            pairs = zip(tree_leaves(values), tree_leaves(errors), strict=True)
            views = [Tracked(value, error, dtype, moved[0].shared) for value, error in pairs]
            return views if isinstance(values, list | tuple) else views[0]
        result = self._noted(Tracked(values.contiguous(), errors.contiguous(), dtype, Storage()))
        for tensor in moved:
            _merge(result.shared, tensor.shared)
        return result

    def _in_place(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        has_out = "out" in kwargs
        into = kwargs.pop("out") if has_out else args[0]
        functional_name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
        functional = getattr(torch.ops.aten, functional_name, None)
        if functional is None or not isinstance(into, Tracked) or (functional_name == name and not has_out):
            raise self._refuse(func)
        with self:
            result = (
                COMPOSED[functional_name](*args, **kwargs)
                if functional_name in ("copy", "fill")
                else functional(*args, **kwargs)
            )
            if functional_name == "copy" or not into.is_floating_point():
                result = result.to(into.dtype)
        result = self._tracked(result)
        into.value.copy_(result.value.clone())
        into.error.copy_(result.error.clone())
        if into.value.numel() == into.value.untyped_storage().nbytes() // into.value.element_size():
            into.shared.kept_in = FLOAT32  # nothing is left of what it held
        _merge(into.shared, result.shared)
        return into

    def _factory(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Tracked:
        like = args[0].dtype if isinstance(args[0], Tracked) else None
        kwargs = {key: option for key, option in kwargs.items() if key != "device"}
        dtype = kwargs.get("dtype") or like or self._call_on(func, "value", args, kwargs).dtype
        kwargs["dtype"] = torch.float64 if dtype.is_floating_point else dtype
        value: Array = self._call_on(func, "value", args, kwargs).numpy()
        if "empty" in name:
            return self.track(Bounded(np.zeros_like(value), np.full(value.shape, np.inf)), dtype)
        error = Bounded.constant(value).error * dtype.is_floating_point
        if name in ("arange", "linspace") and error.any():  # start + i·step
            error = np.full(value.shape, 4 * EPSILON * np.abs(value).max())
        result = self.track(Bounded(value, error), dtype)
        result.shared.keep_in(FLOAT32 if self._within or like else format_for(dtype))
        return result

    def _item(self, tensor: Tracked) -> Any:
        if not self._operand(tensor).error.any():
            return tensor.value.item()
        if tensor.is_floating_point():
            raise CannotBound("Tensor.item", "a computed float loses its error on the way into Python")
        raise Unsupported("rounding decides a branch of the reference")

    def _selection(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        tensor, returned = args[0], self._call_on(func, "value", args, kwargs)
        results = []
        if name not in INDICES:

            def pick(x: Array) -> Array:
                values = tree_leaves(func(torch.tensor(x), *args[1:], **kwargs))[0].numpy()
                return np.full_like(values, np.nan) if np.isnan(x).any() else np.asarray(values)

            results.append(self.track(self.calculator.extreme(pick, self._operand(tensor)), tensor.dtype))
        if name in INDICES or not isinstance(returned, torch.Tensor):
            results.append(self._tracked(tree_leaves(returned)[-1]))
            results[-1].shared.ambiguous = f"aten.{name}"
        return results[0] if len(results) == 1 else tuple(results)


def _promoted_dtype(tensors: list[Tracked]) -> torch.dtype:
    """Returns the float dtype of a result. Tensors without axes count only if no float has any."""
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    with_axes = [tensor for tensor in floats if tensor.ndim]
    dtypes = {tensor.dtype for tensor in with_axes or floats}
    if len(dtypes) == 1:
        return dtypes.pop()
    return torch.float64 if torch.float64 in dtypes else torch.float32


def _merge(into: Storage, other: Storage) -> None:
    into.lineage, into.ambiguous = into.lineage | other.lineage, into.ambiguous or other.ambiguous
    into.keep_in(other.kept_in)
    other.is_used = True
