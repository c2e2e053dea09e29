"""A target from a kernel, its reference and one example."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tilefuzz.core.case import Inputs
from tilefuzz.core.errors import UsageError, unknown
from tilefuzz.core.op import Op
from tilefuzz.core.ops.backward import differentiable_inputs
from tilefuzz.core.ops.declared import declared_op
from tilefuzz.core.tensor import Tensor
from tilefuzz.fuzz.user_ops import described, where_domains
from tilefuzz.fuzz.user_ops.definitions import TracedReference
from tilefuzz.fuzz.user_ops.examples.declaration import draft_of
from tilefuzz.fuzz.user_ops.examples.inference import ExampleInference
from tilefuzz.fuzz.user_ops.frameworks import modules_used_by
from tilefuzz.fuzz.user_ops.shape_inference import resolved_op
from tilefuzz.targets.adapters import Example, name_of
from tilefuzz.targets.declare import BROKEN, DECLARED, importing_file, target
from tilefuzz.targets.devices import installed, is_in_worker
from tilefuzz.targets.spec import LAUNCHING

__all__ = ["from_example"]


def from_example(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    example: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    arguments: Mapping[str, Any] | None = None,
    **options: Any,
) -> Callable[..., Any]:
    """Declares a kernel to fuzz, given its reference and the arguments of one call. Returns the target.

    The axes, the dtypes and the values that each argument may have are inferred by running the reference on small
    versions of the example. A run prints what was inferred.

    Args:
        kernel: any callable. It is called as the example is.
        reference: a callable in PyTorch, JAX or numpy that takes the same arguments.
        example: a tuple of the positional arguments.
        kwargs: the arguments that are passed by name.
        arguments: replaces what is inferred for some of them, written as for `op`.
        options: those of `target`, such as `name`, `where` and `backward`. In `where`, an axis may be given the name
            of another, which ties the two.
    """
    valid = [name for name in inspect.signature(target).parameters if name not in ("op", "layout", "knobs")]
    for option in options.keys() - set(valid):
        raise unknown("option of from_example", option, ["kwargs", "arguments", *valid])
    for label, function in (("kernel", kernel), ("reference", reference)):
        if not callable(function) or inspect.isclass(function):
            raise UsageError(
                f"in from_example(kernel, reference, example), the {label} is {function!r:.60}. "
                "Give a function, or an instance of a module."
            )
    for label, given in (("kwargs", kwargs), ("arguments", arguments), ("where", options.get("where"))):
        if not isinstance(given, Mapping | None) or not all(isinstance(key, str) for key in given or ()):
            raise UsageError(f"{label} must be a dict whose keys are names, not {given!r:.80}.")
    if not isinstance(options.get("name"), str | None):
        raise UsageError(f"name must be a string, not {options['name']!r:.80}.")
    name = options["name"] = options.get("name") or name_of(
        kernel, [declared.spec.name for declared in DECLARED if declared.home == importing_file()]
    )
    try:
        call = Example(kernel, reference, example, kwargs)
        inference = ExampleInference(call)
        asked = str(options.get("framework", inference.framework))
        if ("torch" if asked in LAUNCHING else asked) != inference.framework:
            raise UsageError(f"its example is in {inference.framework}, so leave out framework=.")
        op = _inferred_op(call, inference, arguments or {}, options)
    except UsageError as error:
        if not is_in_worker():
            raise UsageError(f"target {name}: {error}") from None
        BROKEN[name] = f"target {name}: {error}"
        return kernel
    in_place = op.results_in_place(options.get("inplace"))
    function = call.kernel_for([result for result in op.results if result not in in_place], in_place.values())
    function.__doc__ = (inspect.getdoc(kernel) or "").partition("\n")[0] if inspect.isfunction(kernel) else ""
    if options.get("backward") is True:
        options["backward"] = _inputs_with_gradients(call, op)
    is_inferred = "framework" not in options
    options.setdefault("framework", _torch_framework(kernel) if inference.framework == "torch" else inference.framework)
    target(op.name, **options)(function)
    if is_inferred:  # its file may import Triton or PyPTO for another kernel
        expects_launch = options["framework"] in LAUNCHING and options["framework"] in modules_used_by(kernel)
        DECLARED[-1] = replace(DECLARED[-1], spec=replace(DECLARED[-1].spec, expects_launch=expects_launch))
    return function


def _torch_framework(kernel: Callable[..., Any]) -> str:
    """Returns the framework of a kernel on torch tensors: the one that it names, or else one that is imported."""
    usable = [name for name in LAUNCHING if installed(name) and not (name == "triton" and installed("torch_npu"))]
    named = [name for name in usable if name in modules_used_by(kernel)]
    return [*named, *(name for name in usable if name in sys.modules), "torch"][0]


def _inferred_op(call: Example, inference: ExampleInference, given: Mapping[str, Any], options: dict[str, Any]) -> Op:
    """Returns the op of an example. Takes the fields that it has out of the `where` in `options`."""
    where = dict(options.get("where") or {})
    for axis, other in list(where.items()):
        if axis in inference.axes.sizes and isinstance(other, str):
            if other not in inference.axes.sizes:
                raise unknown(f"axis to tie {axis} to", other, inference.axes.sizes)
            inference.rename(axis, where.pop(axis))
    descriptions = {name: described(name, description) for name, description in given.items()}
    for name, description in descriptions.items():
        if isinstance(description, Tensor):
            inference.name_axes(name, description)
    arguments = inference.arguments()
    for name, description in descriptions.items():
        if name not in arguments:
            raise unknown("name in arguments", name, arguments)
        arguments[name] = description
    about = (inspect.getdoc(call.reference) or "").partition("\n")[0] if inspect.isfunction(call.reference) else ""
    draft = draft_of(name_of(call.reference, (), options["name"]), about, arguments, inference.axes, inference.dtype)
    draft = replace(draft, where={**draft.where, **inference.with_empty_sequences(draft)})
    fields = {field.name for field in declared_op(draft).fields}
    options["where"] = {name: where.pop(name) for name in list(where) if name not in fields or name == "strides"}
    draft = replace(draft, where={**draft.where, **where_domains(replace(draft, where={}), where)})

    def check(inputs: Inputs) -> None:
        with contextlib.suppress(NotImplementedError):  # such as a kernel that the CPU lacks for 16 bits
            inference.run(inputs)

    # JAX would compile every operation anew for each shape, and its jaxpr has the same checks.
    definition = TracedReference(
        call.call_reference, draft, framework=inference.framework, is_example=True,
        check=check if inference.framework == "torch" else None,
    )  # fmt: skip
    start = inference.axes.sizes | inference.axes.start
    return resolved_op(draft, definition, start={name: start[name] for name in draft.sizes if name in start})


def _inputs_with_gradients(call: Example, op: Op) -> list[str]:
    """Returns the floating inputs, or only those that require a gradient if the example marks any so."""
    names = [name for name in differentiable_inputs(op) if name not in call.weights or call.leaves[name].requires_grad]
    marked = [name for name in names if getattr(call.leaves[name], "requires_grad", False)]
    return marked if set(marked) - set(call.weights) else names
