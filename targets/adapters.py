"""Calls a user's own kernel with a case's arguments: as its example was called, and through its backward pass.

Reproducers hold a copy of this file, so it imports nothing from tilefuzz.
"""

import inspect
import itertools
import numbers
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

Kernel = Callable[..., Any]
_FIELDS = ("dtype", "values", "seed", "strides", "poison", "cotangent", "cotangent_strides")


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, numbers.Number | type)


def is_module(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def name_of(function: Any, taken: Collection[str], otherwise: str = "kernel") -> str:
    """Returns a name for any callable, with a number if that name is taken."""
    while hasattr(function, "func"):  # a partial
        function = function.func
    if getattr(function, "__name__", "") in ("apply", "forward"):
        function = getattr(function, "__self__", function)
    name = re.sub(r"[^\w.]", "", getattr(function, "__name__", type(function).__name__).replace("<lambda>", otherwise))
    return next(
        candidate for number in itertools.count(1) if (candidate := name + f"_{number}" * (number > 1)) not in taken
    )


def flattened(returned: Any) -> list[Any]:
    """Returns the values in nested tuples, lists and dicts, without None."""
    if isinstance(returned, Mapping | tuple | list):
        items = returned.values() if isinstance(returned, Mapping) else returned
        return [value for item in items for value in flattened(item)]
    return [] if returned is None else [returned]


def module_tensors(module: Any) -> dict[str, Any]:
    """Returns a module's parameters, its buffers and the other tensors that it holds, by name."""
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    for prefix, part in module.named_modules():
        for name, value in vars(part).items():
            if is_array(value) and hasattr(value, "device"):
                tensors.setdefault(f"{prefix}.{name}".lstrip("."), value)
    return tensors


def share_weights(reference: Any, kernel: Any) -> dict[str, str]:
    """Copies a module's tensors into another's. Returns the kernel's name for each weight that may be replaced.

    Tensors are paired by value if all can be, else by name, else by shape in their order. One that the kernel holds in
    another arrangement is left as it is. No weight may be replaced if a tensor has no partner, since the kernel may
    have worked its own out from the weights.
    """
    own, theirs = module_tensors(reference), module_tensors(kernel)
    parameters = dict(reference.named_parameters())
    weights = [name for name in own if name in parameters or ".running_" in f".{name}"]
    pairs: dict[str, str] = {}
    rearranged: dict[str, str] = {}

    def pair(found: dict[str, str], names: Collection[str], fits: Callable[[str, str], bool]) -> None:
        for name in names:
            free = [other for other in theirs if other not in (*pairs.values(), *rearranged.values())]
            # Of a weight and a bias of one shape, each takes its own kind first.
            free.sort(key=lambda other: (other != name, ("bias" in other or "beta" in other) != ("bias" in name)))
            if name not in pairs | rearranged and (other := next((each for each in free if fits(name, each)), None)):
                found[name] = other

    def has_shape(name: str, other: str) -> bool:
        return bool(own[name].shape == theirs[other].shape)

    def has_values(name: str, other: str) -> bool:
        return has_shape(name, other) and bool(own[name].equal(theirs[other].to(own[name])))

    def has_values_in_any_order(name: str, other: str) -> bool:
        both = own[name], theirs[other]
        return both[0].numel() == both[1].numel() and bool(
            both[0].flatten().sort().values.equal(both[1].to(both[0]).flatten().sort().values)
        )

    pair(pairs, own, lambda name, other: name == other and has_values(name, other))
    pair(pairs, weights, has_values)
    pair(rearranged, weights, has_values_in_any_order)
    if not (pairs | rearranged).keys() >= set(weights):  # so equal values are chance, as from one seed in another order
        pairs.clear()
        rearranged.clear()
    pair(pairs, own, lambda name, other: name == other and has_shape(name, other))
    pair(pairs, weights, has_shape)
    copy_weights(reference, kernel, pairs)
    is_whole = pairs.keys() >= set(weights) and all(
        name in pairs.values() or not theirs[name].is_floating_point() for name in theirs
    )
    return {name: pairs[name] for name in weights} if is_whole else {}


def copy_weights(reference: Any, kernel: Any, pairs: Mapping[str, str]) -> None:
    own, theirs = module_tensors(reference), module_tensors(kernel)
    for name, other in pairs.items():
        theirs[other].data.copy_(own[name].data)


def _longest(name: str, lengths: Any) -> int:
    """Returns the longest sequence in a tensor of lengths, or of cumulative ones."""
    numbers = lengths.tolist()
    is_cumulative = re.search(r"(^|_)cu_|indptr|offset|start_loc", name)
    return int(max([end - start for start, end in itertools.pairwise(numbers)] if is_cumulative else numbers))


def _axes_by_stride(array: Any) -> list[int]:
    """Returns the axes of an array from the outermost in memory. Those that have no say keep their places."""
    strides = array.stride() if hasattr(array, "stride") else getattr(array, "strides", None) or [0] * array.ndim
    movable = [axis for axis in range(array.ndim) if array.shape[axis] > 1 and strides[axis]]
    places = dict(zip(movable, sorted(movable, key=lambda axis: -abs(strides[axis])), strict=True))
    return [places.get(axis, axis) for axis in range(array.ndim)]


def _laid_out(array: Any, order: list[int]) -> Any:
    """Returns the array with its axes in memory in this order, from the outermost."""
    back = sorted(range(len(order)), key=order.__getitem__)
    if hasattr(array, "permute"):
        return array.permute(order).contiguous().permute(back)
    return array.transpose(order).copy().transpose(back)


class Example:
    """One call of a kernel and of its reference, whose arrays and numbers have names and can be replaced.

    Attributes:
        leaves: those arrays and numbers, and then the weights of modules. A number such as `max_seqlen` is none, since
            it follows from the lengths.
        weights: for each weight among them, its name in the reference and in the kernel.
    """

    def __init__(self, kernel: Kernel, reference: Kernel, args: Any, kwargs: Mapping[str, Any] | None) -> None:
        if isinstance(args, Mapping):
            args, kwargs = (), {**args, **(kwargs or {})}
        args = args if isinstance(args, tuple | list) else [args]
        self.kernel: Any = kernel
        self.reference: Any = reference
        self._arguments = dict(zip(_parameter_names([reference, kernel], len(args), kwargs or {}), args, strict=True))
        self._keywords = dict(kwargs or {})
        self.leaves: dict[str, Any] = {}
        self._filled(self.leaves.setdefault)
        self._lengths_behind = {name: found for name in list(self.leaves) if (found := self._find_lengths(name))}
        for name in self._lengths_behind:
            del self.leaves[name]
        orders = {name: _axes_by_stride(leaf) for name, leaf in self.leaves.items() if is_array(leaf)}
        self._orders = {name: order for name, order in orders.items() if order != sorted(order)}
        self.weights: dict[str, tuple[str, str]] = {}
        if is_module(kernel) and is_module(reference):
            for name, kernels_name in share_weights(reference, kernel).items():
                label = re.sub(r"^(?=\d)", "layer_", name.replace(".", "_"))
                label += "_" * (label in self.leaves)
                self.weights[label], self.leaves[label] = (name, kernels_name), module_tensors(reference)[name]

    def _find_lengths(self, name: str) -> str | None:
        """Returns the tensor of lengths of which a number is the longest, if it is that."""
        if type(self.leaves[name]) is not int or not re.search(r"max.*(len|seq)", name):
            return None
        fitting = [
            other
            for other, leaf in self.leaves.items()
            if is_array(leaf) and leaf.ndim == 1 and len(leaf) > 1 and "int" in str(leaf.dtype)
            and not type(leaf).__module__.startswith("jax")  # whose reference sees no values
            and _longest(other, leaf) == self.leaves[name]
        ]  # fmt: skip
        return max(fitting, key=lambda other: len(set(other.split("_")) & set(name.split("_"))), default=None)

    def _filled(self, leaf: Callable[[str, Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        def fill(name: str, value: Any) -> Any:
            if isinstance(value, Mapping):
                return {key: fill(re.sub(r"\W", "_", f"{name}_{key}"), item) for key, item in value.items()}
            if isinstance(value, tuple | list):
                items = [fill(f"{name}_{at}", item) for at, item in enumerate(value)]
                return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
            if is_array(value):
                return leaf(name, value)
            return leaf(name + "_" * (name in _FIELDS), value) if isinstance(value, numbers.Real) else value

        args = [fill(name, value) for name, value in self._arguments.items()]
        return args, {name: fill(name, value) for name, value in self._keywords.items()}

    def _call(self, side: int, values: Mapping[str, Any]) -> Any:
        copies = {name: _laid_out(values[name], order) for name, order in self._orders.items() if side}

        def leaf(name: str, original: Any) -> Any:
            if lengths := self._lengths_behind.get(name):
                return _longest(lengths, values[lengths])
            value = copies.get(name, values.get(name, original))
            return value.view(original.dtype) if side and "float4" in str(getattr(original, "dtype", "")) else value

        function, (args, kwargs) = (self.reference, self.kernel)[side], self._filled(leaf)
        # Running statistics are no result, so a module updates copies of them.
        weights = {
            names[side]: values[label].clone() if "running_" in names[0] else values[label]
            for label, names in self.weights.items()
        }
        if weights:
            returned = sys.modules["torch"].func.functional_call(function, weights, tuple(args), kwargs)
        else:
            returned = function(*args, **kwargs)
        for name, copy in copies.items():  # which the kernel may have updated
            (values[name].data if hasattr(copy, "permute") else values[name])[...] = copy
        return returned

    def call_reference(self, /, **values: Any) -> Any:
        returned = self._call(0, values)
        is_flat = isinstance(returned, Mapping) and all(
            is_array(item) and str(key).isidentifier() for key, item in returned.items()
        )
        return returned if is_flat else tuple(flattened(returned))

    def kernel_for(self, results: Sequence[str], in_place: Collection[str]) -> Kernel:
        """Returns the kernel as a function of the leaves, which returns these results."""

        def kernel(**values: Any) -> Any:
            if is_module(self.kernel):
                self.kernel.to(next(value.device for value in values.values() if is_array(value)))
            returned = self._call(1, values)
            if isinstance(returned, Mapping) and returned.keys() >= set(results):
                returned = [returned[name] for name in results]
            arrays = flattened(returned) if results else []
            if len(arrays) > len(results):
                arrays = [array for array in arrays if all(array is not values[name] for name in in_place)]
            # No case is in float64, so such a result comes from numpy's promotion.
            arrays = [
                array.astype("float32") if str(getattr(array, "dtype", "")) == "float64" else array for array in arrays
            ]
            return arrays[0] if len(arrays) == 1 else tuple(arrays) or None

        return kernel


def _parameter_names(functions: Sequence[Kernel], count: int, taken: Collection[str]) -> list[str]:
    """Returns a name for each positional argument, from the first function whose signature has one."""
    names: dict[int, str] = {}
    for function in functions:
        owner = getattr(function, "__self__", None)
        is_apply = getattr(function, "__name__", "") == "apply" and hasattr(owner, "forward")
        try:
            parameters = inspect.signature(getattr(owner if is_apply else function, "forward", function)).parameters
        except (TypeError, ValueError):  # a function written in C
            continue
        positional = [
            name for name, parameter in parameters.items() if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        ]
        for at, name in enumerate(positional[is_apply and positional[:1] in (["ctx"], ["_"]) :]):
            if name not in (*names.values(), *taken):
                names.setdefault(at, name)
    return [names.get(at, f"arg{at}") for at in range(count)]


def differentiated(
    function: Kernel, framework: str, results: Sequence[str], cotangents: Mapping[str, str], inputs: Sequence[str]
) -> Kernel:
    """Returns a kernel that also takes cotangents, and returns the gradient of each input after its own results."""

    def forward(values: Mapping[str, Any]) -> list[Any]:
        returned = function(**values)
        if isinstance(returned, Mapping) and returned.keys() == set(results):
            return [returned[name] for name in results]
        return list(returned) if isinstance(returned, tuple | list) else [returned]

    def kernel(**values: Any) -> tuple[Any, ...]:
        given = {results.index(result): values.pop(name) for result, name in cotangents.items()}
        return tuple((_jax_gradients if framework == "jax" else _torch_gradients)(forward, values, given, inputs))

    return kernel


def _have_shapes(outputs: list[Any], cotangents: Mapping[int, Any]) -> bool:
    return all(
        at < len(outputs) and getattr(outputs[at], "shape", None) in (g.shape, g.shape or (1,))
        for at, g in cotangents.items()
    )


def _jax_gradients(
    forward: Kernel, values: dict[str, Any], cotangents: Mapping[int, Any], inputs: Sequence[str]
) -> list[Any]:
    import jax

    def differentiable(*leaves: Any) -> tuple[Any, Any]:
        outputs = forward(values | dict(zip(inputs, leaves, strict=True)))
        return [outputs[at] for at in cotangents if _have_shapes(outputs, cotangents)], outputs

    chosen, pull_back, outputs = jax.vjp(differentiable, *(values[name] for name in inputs), has_aux=True)
    pairs = zip(cotangents.values(), chosen, strict=False)
    return [*outputs, *pull_back([g.astype(output.dtype).reshape(output.shape) for g, output in pairs])]


def _torch_gradients(
    forward: Kernel, values: dict[str, Any], cotangents: Mapping[int, Any], inputs: Sequence[str]
) -> list[Any]:
    import torch

    leaves = {name: values[name].detach().requires_grad_() for name in inputs}
    with torch.enable_grad():
        outputs = forward(values | leaves)
        at_results = [at for at in cotangents if _have_shapes(outputs, cotangents) and outputs[at].requires_grad]
        chosen = [outputs[at] for at in at_results]
    results = [output.detach().clone() if is_array(output) else output for output in outputs]
    # Backward kernels reuse their saved inputs and the cotangent as buffers, so those are put back afterwards.
    reused = [tensor.data for tensor in (*leaves.values(), *cotangents.values()) if tensor.numel()]
    spans = [
        x.as_strided([1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))], [1])
        for x in reused
    ]
    copies = [span.clone() for span in spans]
    given = [cotangents[at].to(outputs[at].dtype).reshape(outputs[at].shape) for at in at_results]
    found = (
        torch.autograd.grad(chosen, list(leaves.values()), given, allow_unused=True) if chosen else [None] * len(leaves)
    )
    results += [
        torch.zeros_like(leaf) if g is None else g.to_dense().clone()
        for g, leaf in zip(found, leaves.values(), strict=True)
    ]
    for span, copy in zip(spans, copies, strict=True):
        span.copy_(copy)
    return results
