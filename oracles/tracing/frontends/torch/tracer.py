"""Runs a reference on tracked tensors, and gives each ATen call to the rule for it."""

import contextlib
import re
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tilefuzz.core.formats import Array, dtype_name
from tilefuzz.oracles.expected import EPSILON
from tilefuzz.oracles.tracing.frontends.torch.aten_rules import FACTORIES, MOVES, RULES, Indices
from tilefuzz.oracles.tracing.frontends.torch.decompositions import COMPOSED
from tilefuzz.oracles.tracing.frontends.torch.tracked import Tracked
from tilefuzz.oracles.tracing.graph import CannotBound, Graph
from tilefuzz.oracles.tracing.places import current_place
from tilefuzz.oracles.tracing.traced import Traced, format_for

aten = torch.ops.aten
_CASTS = ("to", "_to_copy", "type_as", "convert_element_type")
# The parameters of a move that hold what is moved. The other tensors say where.
_MOVED = ("self", "tensors", "src", "source", "values", "weight")
_GIVE_TRUTH_VALUES = re.compile(r"eq|ne|lt|le|gt|ge|isnan|signbit|any|all|(logical|bitwise)_\w+")
# On a CPU these would choose one opaque call for a whole layer.
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_BYTES_OF = {torch.float4_e2m1fn_x2: torch.uint8}


def _mapped(function: Any, kind: type, value: Any) -> Any:
    """Applies a function to each instance of `kind` in an operation's arguments. torch's own `tree_map` is slow."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {key: _mapped(function, kind, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_mapped(function, kind, item) for item in value]
    return value


def _tensors_in(value: Any) -> list[Tracked]:
    found: list[Tracked] = []
    _mapped(found.append, Tracked, value)
    return found


def _without_mkldnn() -> Any:
    """Keeps torch from decomposing an LSTM into one opaque call for each layer."""
    return torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)


def _plain(tensor: Tracked) -> torch.Tensor:
    if tensor.is_floating_point():
        return torch.from_numpy(tensor.graph.plain(tensor.traced.ids))
    return torch.from_numpy(tensor.plain())


class Tracer(TorchDispatchMode):
    """Follows the ATen calls of a reference.

    Use it under `torch.inference_mode`, in which composite operations arrive whole.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._graph = graph
        self._within: list[Any] = []  # the operations that are being decomposed
        self._fused = 0  # how many of those torch runs as one kernel, which rounds only its result
        self._met: dict[int, tuple[torch.Tensor, Tracked]] = {}  # ordinary tensors by id, in case they are assigned to

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would take a second to import

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _mapped(self.tracked, torch.Tensor, (args, kwargs or {}))
        name, first_step = func.overloadpacket.__name__, len(self._graph.steps)
        if torch.Tag.inplace_view in func.tags:
            with no_dispatch():
                func(args[0].ids, *args[1:], **kwargs)
                return func(args[0], *args[1:], **kwargs)
        is_in_place = func._schema.is_mutable and func.namespace == "aten" and name not in COMPOSED
        result = (self._in_place if is_in_place else self._call)(func, name, args, kwargs)
        if self._graph.rounds_as_written and not self._fused:
            for tensor in _tensors_in(result):
                self._graph.round_as_written(tensor.traced.ids, format_for(dtype_name(tensor.dtype)), first_step)
        return result

    def tracked(self, tensor: torch.Tensor) -> Tracked:
        """Returns any tensor as one of the graph. A module's parameter counts as an input, and others as constants."""
        if isinstance(tensor, Tracked):
            return tensor
        if id(tensor) in self._met:
            return self._met[id(tensor)][1]
        if tensor.is_complex():
            raise CannotBound("complex numbers")
        name = f"parameter {len(self._met)}" if isinstance(tensor, torch.nn.Parameter) else ""
        value = tensor.detach().cpu()
        ids = self._graph.constant((value.double() if value.is_floating_point() else value).numpy(), name=name)
        result = Tracked.of(Traced(self._graph, ids), tensor.dtype)
        self._met[id(tensor)] = tensor, result
        return result

    def _refuse(self, func: Any) -> CannotBound:
        inner = func.overloadpacket.__name__
        outer = self._within[0].overloadpacket.__name__ if self._within else inner
        what = f"{func.namespace}.{inner}" if outer == inner else f"aten.{outer} (by way of {inner})"
        if torch.Tag.nondeterministic_seeded in func.tags:
            return CannotBound(what, "its result is random")
        return CannotBound(what)

    def _call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in _CASTS:
            return self._cast(args, kwargs)
        if func.namespace == "prims":
            return self._decomposed(func, func.prim_impl, args, kwargs)
        if func.namespace != "aten" or re.search("complex|polar|fft(?!_i?fftshift|shift)", name):
            raise self._refuse(func)
        if func is aten.view.dtype:
            dtype = _BYTES_OF.get(args[1], args[1])
            if dtype == args[0].dtype:
                return args[0]
            return Tracked.of(args[0].traced.bits_as(dtype_name(args[0].dtype), dtype_name(dtype)), dtype)
        if name == "detach" and self._graph.is_differentiated and args[0].is_floating_point():
            return Tracked.of(args[0].traced.without_gradient(), args[0].dtype)
        if func.is_view:
            # view_as and its kin read only the shape of their other tensor.
            views = func(args[0].ids, *_mapped(_ids if name.endswith("_as") else _plain, Tracked, args[1:]), **kwargs)
            return _mapped(lambda ids: Tracked(self._graph, ids, args[0].dtype), torch.Tensor, views)
        if name in MOVES and func._schema.arguments[0].name in _MOVED:
            return self._move(func, args, kwargs)
        if name in FACTORIES:
            return self._factory(func, name, args, kwargs)
        if name == "_local_scalar_dense":
            return self._item(args[0])
        tensors = _tensors_in((args, kwargs))
        has_rule = name in RULES and not _is_other_overload(func, name, tensors)
        dtype = None
        if (
            not any(tensor.is_floating_point() for tensor in tensors)
            and torch.Tag.nondeterministic_seeded not in func.tags
        ):
            # Integers and masks are exact, whatever is done with them, unless a float had a say in them.
            values = _mapped(lambda x: torch.from_numpy(x.traced.value).to(x.dtype), Tracked, (args, kwargs))
            plain = func(*values[0], **values[1])
            dtype = getattr(tree_leaves(plain)[0], "dtype", torch.int64)
            is_certain = all(self._graph.is_certain(tensor.traced.ids) for tensor in tensors)
            if not dtype.is_floating_point and (is_certain or not (has_rule or name in COMPOSED)):
                _mapped(_plain, Tracked, tensors)  # which records that they must be exact
                results = _mapped(self.tracked, torch.Tensor, plain)
                return tuple(results) if isinstance(plain, tuple) else results
        with self._graph.in_integers(dtype is not None and not dtype.is_floating_point):
            if has_rule:
                return self._by_rule(name, args, kwargs, tensors, dtype)
            is_composite = _is_composite(func) and name not in _RECURRENT
            steps = COMPOSED.get(name) or (func.decompose if is_composite else decomposition_table.get(func))
            if steps is None:
                raise self._refuse(func)
            return self._decomposed(func, steps, args, kwargs)

    def _decomposed(self, func: Any, steps: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in self._within:  # it has come back to itself
            raise self._refuse(func)
        name = func.overloadpacket.__name__
        is_fused = name in COMPOSED or not _is_composite(func)
        self._within.append(func)
        self._fused += is_fused
        try:
            with self, _without_mkldnn() if name == "lstm" else contextlib.nullcontext():
                return steps(*args, **kwargs)
        except CannotBound as error:
            if len(self._within) > 1 or f".{name}" in str(error):
                raise
            raise self._refuse(func) from None  # the user wrote this call, and not the one inside it
        finally:
            self._within.pop()
            self._fused -= is_fused

    def _by_rule(self, name: str, args: Any, kwargs: dict[str, Any], tensors: list[Tracked], dtype: Any) -> Any:
        asked = next((arg for arg in (*args, kwargs.pop("dtype", None)) if isinstance(arg, torch.dtype)), None)
        operands, options = _mapped(lambda tensor: tensor.traced, Tracked, (args, kwargs))
        if not isinstance(operands[0], Traced):
            operands[0] = Traced(self._graph, self._graph.constant(operands[0]))
        result = RULES[name](*operands, **options)
        dtype = torch.bool if _GIVE_TRUTH_VALUES.fullmatch(name) else asked or dtype or _promoted_dtype(tensors)

        def tracked(part: Traced | Indices) -> Tracked:
            return Tracked.of(part.traced, torch.int64) if isinstance(part, Indices) else Tracked.of(part, dtype)

        return tuple(map(tracked, result)) if isinstance(result, tuple) else tracked(result)

    def _cast(self, args: Any, kwargs: dict[str, Any]) -> Tracked:
        tensor, given = args[0], [*args[1:], kwargs.get("dtype")]
        named = (arg.dtype if isinstance(arg, Tracked) else arg for arg in given)
        dtype: torch.dtype = next((arg for arg in named if isinstance(arg, torch.dtype)), tensor.dtype)
        if dtype.is_complex:
            raise CannotBound("complex numbers")
        result = traced = tensor.traced
        # The casts to 16 bits inside torch's decompositions are not the reference's own.
        if not (self._within and dtype.is_floating_point and dtype.itemsize > 1):
            result = traced.cast(dtype_name(tensor.dtype), dtype_name(dtype))
        is_copy = kwargs.get("copy") or any(arg is True for arg in given[2:-1])
        if dtype == tensor.dtype and not is_copy and result is traced:
            return tensor  # type: ignore[no-any-return]
        return Tracked.of(result, dtype)

    def _move(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tracked:
        named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        if named.get("reduce"):
            raise self._refuse(func)
        moved = _tensors_in([value for key, value in named.items() if key in _MOVED])
        floats = [tensor.dtype for tensor in moved if tensor.is_floating_point()]
        dtype = reduce(torch.promote_types, floats or [tensor.dtype for tensor in moved])
        given = {key: _mapped(_ids if key in _MOVED else _plain, Tracked, value) for key, value in named.items()}
        if named.get("value"):
            given["value"] = int(self._graph.constant(named["value"]))
        if named.get("accumulate"):
            places = aten.index(torch.arange(args[0].numel()).view(args[0].shape), given["indices"]).numpy()
            return Tracked.of(args[0].traced + named["values"].traced.summed_into(places, args[0].shape), dtype)
        ids = func(*list(given.values())[: len(args)], **{key: given[key] for key in kwargs})
        return Tracked(self._graph, ids, dtype)

    def _in_place(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        has_out = "out" in kwargs
        into = kwargs.pop("out") if has_out else args[0]
        functional_name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
        functional = getattr(aten, functional_name, None)
        if functional is None or not isinstance(into, Tracked) or (functional_name == name and not has_out):
            raise self._refuse(func)
        if name == "index_put_" and not any([*args[3:], kwargs.get("accumulate")]):  # without a copy of all of `into`
            aten.index_put_(into.ids, _mapped(_plain, Tracked, args[1]), self._cast([args[2], into], {}).ids)
            return into
        with self:
            result = (COMPOSED[functional_name] if functional_name in ("copy", "fill") else functional)(*args, **kwargs)
            if functional_name == "copy" or not into.is_floating_point():
                result = result.to(into.dtype)
        into.ids.copy_(self.tracked(result).ids.clone())
        return into

    def _factory(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Tracked:
        like = args[0].dtype if isinstance(args[0], Tracked) and re.search("like|new", name) else None
        args = [args[0].ids, *_mapped(_plain, Tracked, args[1:])] if like else _mapped(_plain, Tracked, args)
        kwargs = {key: option for key, option in kwargs.items() if key != "device"}
        dtype = kwargs.get("dtype") or like or func(*args, **kwargs).dtype
        kwargs["dtype"] = torch.float64 if dtype.is_floating_point else dtype
        value: Array = func(*args, **kwargs).numpy()
        if "empty" in name:
            ids = self._graph.constant(0.0, np.inf)
        elif name in ("arange", "linspace") and (value.astype(np.float32) != value).any():  # start + i·step
            ids = self._graph.constant(value, 4 * EPSILON * np.abs(value).max())
        else:
            ids = self._graph.constant(
                value if name in ("arange", "linspace", "eye") or not value.size else value.flat[0]
            )
        result = Traced(self._graph, ids)
        if dtype.is_floating_point and not (self._within or like):
            result = result.kept_in(format_for(dtype_name(dtype)))
        return Tracked.of(result.broadcast_to(value.shape), dtype)

    def _item(self, tensor: Tracked) -> Any:
        if not tensor.is_floating_point():
            return tensor.plain().item()
        error = CannotBound("Tensor.item", "a computed float loses its error on the way into Python", current_place())
        return self._graph.plain(tensor.traced.ids, error).item()


def _ids(tensor: Tracked) -> torch.Tensor:
    return tensor.ids


def _is_composite(func: Any) -> bool:
    return bool(func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


def _is_other_overload(func: Any, name: str, tensors: list[Tracked]) -> bool:
    """Whether this is an overload that the rule of its name was not written for."""
    on_bits = name.startswith("bitwise") and any(tensor.dtype != torch.bool for tensor in tensors)
    return on_bits or func in (aten.round.decimals, aten.where.default, aten.max.other, aten.min.other)


def _promoted_dtype(tensors: list[Tracked]) -> torch.dtype:
    """Returns the float dtype of a result. Tensors without axes count only if no float has any."""
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    with_axes = [tensor for tensor in floats if tensor.ndim]
    dtypes = {tensor.dtype for tensor in with_axes or floats}
    if len(dtypes) == 1:
        return dtypes.pop()
    return torch.float64 if torch.float64 in dtypes else torch.float32
