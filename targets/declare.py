"""The `@tilefuzz.target` decorator."""

import inspect
import json
import numbers
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from tilefuzz.core.case import Case
from tilefuzz.core.domain import Domain, is_integer
from tilefuzz.core.errors import UsageError, unknown
from tilefuzz.core.field import TORCH_COMPILE, TRITON_CONFIG
from tilefuzz.core.formats import WIDE_FLOATS, dtype_name
from tilefuzz.core.large_index import elements_before
from tilefuzz.core.layout import Layout
from tilefuzz.core.op import Op
from tilefuzz.core.ops import find_op
from tilefuzz.core.ops.backward import COTANGENT_STRIDES, backward_op, differentiable_inputs
from tilefuzz.core.precision import Precision
from tilefuzz.core.space import Space
from tilefuzz.targets.adapters import differentiated
from tilefuzz.targets.devices import device_kind, is_in_worker
from tilefuzz.targets.frameworks import FRAMEWORKS
from tilefuzz.targets.frameworks.autotuning import with_chosen_config
from tilefuzz.targets.frameworks.torch_compile import with_torch_compile
from tilefuzz.targets.spec import LAUNCHING, Spec

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

_MOST_CONFIGS, _MOST_PADDING = 1024, 2**20


@dataclass(frozen=True)
class Target:
    spec: Spec
    function: Callable[..., Any]
    requires: Callable[[Case], object] | None
    runs_as: Callable[[], str | None]
    # A case holds a JSON label for each knob's value. This leads from the label back to the value.
    knob_values: dict[str, dict[str, Any]]
    home: str  # the file whose import declared it, if any
    declared_on: Callable[..., Any]  # the user's function, which `function` may differentiate

    def with_knob_values(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: self.knob_values[name].get(json.dumps(value), value) if name in self.knob_values else value
            for name, value in values.items()
        }


DECLARED: list[Target] = []
# In a host, the error of each target whose op could not be built. The file's other targets still run.
BROKEN: dict[str, str] = {}


def target(
    op: str | Callable[..., Any],
    *,
    framework: str = "numpy",
    device: str | Collection[str] | None = None,
    needs: str | Collection[str] = (),
    name: str | None = None,
    where: Mapping[str, Any] | None = None,
    requires: Callable[[Case], object] | None = None,
    layout: Mapping[str, str] | None = None,
    inplace: str | Sequence[str] | None = None,
    backward: bool | Sequence[str] = False,
    result_dtype: Any = None,
    knobs: Mapping[str, Any] | None = None,
    precision: Precision | None = None,
    conventions: Mapping[str, str] | None = None,
    atomics: bool = False,
    compiles: bool | None = None,
    runs_as: str | Callable[[], str | None] | None = None,
    readable_padding: int = 0,
    torch_compile: bool = False,
) -> Callable[[Kernel], Kernel]:
    """Declares a function as a kernel to fuzz, and returns it unchanged.

    Arguments are passed by name, and an optional one is generated only if the function names it.
    A function that names `out`, or another of its op's results, fills that buffer instead of returning it.

    Args:
        op: the operation that the kernel implements: a function under `@tilefuzz.op`, or the name of a built-in,
            whose arguments and fields `tilefuzz list OP` shows.
        framework: the kind of array that the function takes: "numpy", "torch" or "jax", or "triton" or "pypto" for
            torch tensors that go to such kernels.
        device: the kinds of device that the kernel can run on, if not all: "cpu", "cuda", "npu" or "tpu".
        needs: the modules that the function imports. Without them the target is skipped, with the reason.
        name: replaces the function's name.
        where: replaces the domains of fields, each with one value, a list or a range.
        requires: a rule across fields. Cases for which it is false are not run.
        layout: a new order for the named axes of an argument, or of "out". Ending it with "nz", or
            giving only that, tiles the last two axes as Ascend's FRACTAL_NZ, and "swizzled" as NVIDIA's block scales.
        inplace: the argument that the function overwrites with the result, or a list of them for several results.
        backward: whether to differentiate the function too, and judge d_NAME for each floating input, or for those in
            a list.
        result_dtype: the dtype that the result must have, or "input". Otherwise it may be the input dtype or float32.
        knobs: the kernel's own settings, each with its values. They must not change the right answer.
        precision: the kernel's arithmetic, if weaker than the default.
        conventions: pins points on which correct kernels differ.
        atomics: whether reruns may differ within the error bound.
        compiles: whether a new shape costs a compilation, so that shapes should recur. By default it does with jax,
            and with Triton on a GPU.
        runs_as: what really runs if it is not the kernel on its hardware, such as "interpreter".
            A function is called in the worker, and may return None.
        readable_padding: the bytes before and after each tensor that the kernel may read, if it ignores what they hold.
        torch_compile: whether to run cases under `torch.compile` too. That adds the knob "torch.compile".
    """
    updated = inplace if inplace is None or isinstance(inplace, str) else _names("inplace", inplace)
    try:
        signature = find_op(op)
        if isinstance(updated, list) and hasattr(op, "tilefuzz_op"):
            signature = op.tilefuzz_op(tuple(updated))
    except UsageError as error:
        if not (is_in_worker() and hasattr(op, "tilefuzz_op")):
            raise
        return partial(_declare_broken, name, str(error))
    if not isinstance(framework, str) or framework not in FRAMEWORKS:
        raise unknown("framework", framework, FRAMEWORKS)
    for label, value, wanted in (
        ("name", name, str), ("compiles", compiles, bool), ("torch_compile", torch_compile, bool),
        ("where", where, Mapping), ("layout", layout, Mapping), ("knobs", knobs, Mapping),
        ("conventions", conventions, Mapping), ("precision", precision, Precision),
    ):  # fmt: skip
        if value is not None and not isinstance(value, wanted):
            kind = "dict" if wanted is Mapping else wanted.__name__
            raise UsageError(f"{label} must be a {kind}, not {value!r}.")
    if not is_integer(readable_padding) or not 0 <= readable_padding <= _MOST_PADDING:
        raise UsageError(
            f"readable_padding must be a number of bytes up to {_MOST_PADDING:,}, not {readable_padding!r}."
        )
    if torch_compile and framework not in ("torch", "triton"):
        raise UsageError(f'torch_compile needs framework="torch" or "triton", not "{framework}".')
    devices = _devices(framework, device)
    drivers = ["torch_npu"] if devices == ["npu"] else []
    modules = [*FRAMEWORKS[framework].modules, *drivers, *map(str, _listed(needs))]
    if requires is not None and not callable(requires):
        raise UsageError(f"requires must be a function of the case, not {requires!r}.")

    def declare(function: Kernel) -> Kernel:
        title = name or getattr(function, "__name__", "")
        if not title:
            raise UsageError(f"{function!r} has no name. Give it one with name=.")
        try:
            domains, knob_values = _knobs(signature, knobs or {})
            parameters, left_at_default = _parameters(function, signature, list(domains))
            called = with_torch_compile(function) if torch_compile else function
            added_knobs = _added_knobs(framework, torch_compile)
            domains, parameters = domains | added_knobs, [*parameters, *added_knobs]
            space = Space.of(signature, [name for name in signature.optional if name in parameters], domains)
            _check_inplace(signature, parameters, updated, layout or {})
            narrowed = dict(where or {})
            if backward is not False:
                called, space = _with_backward(called, space, domains, parameters, framework, updated, backward)
                parameters += [argument.name for argument in space.op.arguments[len(signature.arguments) :]]
                if framework != "jax":  # autograd hands a kernel whatever the next operation made
                    narrowed.setdefault(COTANGENT_STRIDES.name, [*COTANGENT_STRIDES.default, *COTANGENT_STRIDES.opt_in])
            called = with_chosen_config(called) if framework == "triton" else called
            space = space.where(narrowed)
            _check_omissions(space, parameters, framework)
            layouts = {key: _layout(space, parameters, key, axes) for key, axes in (layout or {}).items()}
            spec = Spec(
                name=title,
                declared_as=title,
                op=space.op.name,
                framework=framework,
                devices=devices,
                needs=modules,
                about=(inspect.getdoc(function) or "").partition("\n")[0],
                parameters=parameters,
                left_at_default=left_at_default,
                where={field: space.domains[field] for field in narrowed},
                knobs=domains,
                layout=layouts if backward is False else _with_gradients_alike(space.op, layouts),
                inplace=updated,
                result_dtype=_result_dtype(result_dtype),
                expects_launch=framework in LAUNCHING,
                precision=precision or Precision(),
                conventions=signature.resolve_conventions(conventions),
                atomics=bool(atomics),
                compiles=True if torch_compile and compiles is None else compiles,
                readable_padding=readable_padding,
                filters=requires is not None,
            )
        except UsageError as error:
            raise UsageError(f"target {title}: {error}") from None
        describe = runs_as if callable(runs_as) else lambda: runs_as
        DECLARED.append(Target(spec, called, requires, describe, knob_values, importing_file(), function))
        return function

    return declare


def _names(option: str, given: object) -> list[str]:
    if not (isinstance(given, list | tuple) and all(isinstance(name, str) for name in given)):
        raise UsageError(f"{option} must be a list of the names of arguments, not {given!r}.")
    return list(given)


def _added_knobs(framework: str, torch_compile: bool) -> dict[str, Domain]:
    knobs = {TORCH_COMPILE: Domain((False, True))} if torch_compile else {}
    if framework == "triton":  # only a call shows whether it launches an autotuned kernel
        knobs[TRITON_CONFIG] = Domain((), range(_MOST_CONFIGS))
    return knobs


def _result_dtype(given: object) -> str | None:
    if given is not None and dtype_name(given) not in (valid := (*WIDE_FLOATS, "input")):
        raise unknown("result_dtype", given, valid)
    return None if given is None else dtype_name(given)


def _with_backward(
    function: Callable[..., Any], space: Space, knobs: Mapping[str, Domain], parameters: list[str], framework: str,
    inplace: str | list[str] | None, backward: object,
) -> tuple[Callable[..., Any], Space]:  # fmt: skip
    """Returns a function that also runs the backward pass, and the space of the op with its gradients."""
    forward = space.op
    if framework not in ("torch", "triton", "jax"):
        raise UsageError(
            f"{framework} cannot differentiate it. For a backward kernel, use the op tilefuzz.backward(OP)."
        )
    in_place = forward.results_in_place(inplace)
    if (
        buffers := [
            output.name for output in forward.outputs if output.name in parameters and output.name not in in_place
        ]
        or in_place.keys() - in_place.values()
    ):
        raise UsageError(f"to be differentiated it must return its results, and {', '.join(buffers)} is not returned.")
    inputs = differentiable_inputs(forward, space.optional) if backward is True else _names("backward", backward)
    op = backward_op(forward, with_forward=True, inputs=inputs)
    assert op.gradients is not None
    returned = [name for name in forward.results if name not in in_place]
    return differentiated(function, framework, returned, op.gradients.cotangents, inputs), Space.of(
        op, space.optional, knobs
    )


def _with_gradients_alike(op: Op, layouts: dict[str, Layout]) -> dict[str, Layout]:
    """Adds the layouts of gradients and cotangents, which automatic differentiation gives those of their tensors."""
    assert op.gradients is not None
    alike = {**op.gradients.cotangents, **{name: f"d_{name}" for name in op.gradients.inputs}}
    return {alike[name]: layout for name, layout in layouts.items() if name in alike} | layouts


def _declare_broken(name: str | None, problem: str, function: Kernel) -> Kernel:
    BROKEN[str(name or getattr(function, "__name__", repr(function)))] = problem
    return function


def importing_file() -> str:
    """Returns the file whose top level is declaring a target, or "" if there is none."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    path = frame.f_globals.get("__file__") if frame else None
    return os.path.abspath(path) if path else ""


def _listed(given: object) -> Collection[Any]:
    return given if isinstance(given, Collection) and not isinstance(given, str) else [given]


def _devices(framework: str, given: object) -> list[str]:
    kinds = FRAMEWORKS[framework].kinds
    wanted = kinds if given is None else [device_kind(name) for name in _listed(given)]
    if given is not None and not (wanted and set(wanted) <= set(kinds or ["cpu"])):
        raise UsageError(f"device={given!r} does not fit {framework}, which runs on {', '.join(kinds or ['cpu'])}.")
    return [kind for kind in kinds if kind in wanted]


def _label(value: object) -> Any:
    """Returns what stands for a knob's value in a case, which holds only JSON."""
    if isinstance(value, str | bool | None):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, tuple | list):
        return [_label(item) for item in value]
    return getattr(value, "__name__", None) or str(value)


def _knobs(op: Op, knobs: Mapping[str, Any]) -> tuple[dict[str, Domain], dict[str, dict[str, Any]]]:
    """Returns the domain of each knob's labels, and the value that each label stands for."""
    taken = {named.name for named in (*op.fields, *op.arguments, *op.outputs)}
    domains: dict[str, Domain] = {}
    values: dict[str, dict[str, Any]] = {}
    for name, given in knobs.items():
        if name in taken:
            raise UsageError(f"the knob {name} has the name of a field or argument. Rename it, or use where.")
        listed = _listed(given)
        if not len(listed):
            raise UsageError(f"the knob {name} has no values.")
        if isinstance(listed, range):
            domains[name], values[name] = Domain.of(listed), {}
            continue
        values[name] = {}
        for value in listed:
            label = _label(value)
            if json.dumps(label) in values[name] and isinstance(label, str) and label != value:
                label += f" #{len(values[name])}"
            values[name][json.dumps(label)] = value
        domains[name] = Domain.of(json.loads(key) for key in values[name])
    return domains, values


def _parameters(function: Callable[..., Any], op: Op, knobs: list[str]) -> tuple[list[str], list[str]]:
    """Returns the parameters to pass, and those left at their defaults."""
    required = [argument.name for argument in op.arguments if not argument.optional]
    valid = [*required, *op.optional, *op.results, *knobs]
    passed: list[str] = []
    left_at_default: list[str] = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            passed += [name for name in (*required, *knobs) if name not in passed]
        elif parameter.kind is parameter.VAR_POSITIONAL:
            continue
        elif parameter.name in valid:
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise UsageError(f"{parameter.name} is positional-only, but arguments are passed by name.")
            passed.append(parameter.name)
        elif parameter.default is parameter.empty:
            raise unknown(f"argument of {op.name}", parameter.name, valid)
        else:
            left_at_default.append(parameter.name)
    return passed, left_at_default


def _check_omissions(space: Space, parameters: list[str], framework: str) -> None:
    for name in space.knobs:
        if name not in parameters:
            raise UsageError(f"the function has no parameter for the knob {name}.")
    required = [argument.name for argument in space.op.arguments if not argument.optional]
    for name in required:
        if name in parameters or (name in space.domains and len(space.domains[name]) == 1):
            continue
        hint = f" If the kernel fixes it, pin it: where={{{name!r}: ...}}." if name in space.domains else ""
        raise UsageError(f"the function does not take {name}. {space.op.name} needs {', '.join(required)}.{hint}")
    has_strides = any(strides != "contiguous" and not elements_before(strides) for strides in space.domains["strides"])
    if has_strides and not FRAMEWORKS[framework].guarded:
        raise UsageError(f"{framework} arrays have no strides, so where cannot ask for them.")


def _check_inplace(op: Op, parameters: list[str], inplace: str | list[str] | None, layout: Mapping[str, str]) -> None:
    holders = op.results_in_place(inplace)
    for name in _listed(inplace or []):
        if name not in holders.values():
            valid = [
                argument.name
                for argument in op.arguments
                if argument.name in op.results_in_place(argument.name).values()
            ]
            raise unknown(f"argument of {op.name} for inplace", name, [other for other in valid if other != name])
    for result, name in holders.items():
        if result != name and (result in parameters or result in layout):
            raise UsageError(f"with inplace={name!r} the result is {name}, so there is no `{result}`.")


def _layout(space: Space, parameters: list[str], name: str, written: object) -> Layout:
    op = space.op
    tensors = [tensor for tensor in op.tensors if tensor in parameters or tensor in op.results]
    if name not in tensors:
        raise unknown("tensor in layout", name, tensors)
    wanted = list(written) if isinstance(written, list | tuple) else str(written).replace(",", " ").split()
    nz = bool(wanted) and str(wanted[-1]).lower() in ("nz", "fractal_nz")
    swizzled = wanted[-1:] == ["swizzled"]
    wanted = wanted[:-1] if nz or swizzled else wanted
    if (nz or swizzled) and not wanted:
        wanted = op.forms(name, space.optional)[-1]
    axes = op.axes(name, space.optional, len(wanted))
    # With q_lens the first axis counts tokens, but its usual name is as clear.
    positions = {axis: index for names in (axes, op.axes(name, (), len(wanted))) for index, axis in enumerate(names)}
    for axis in wanted:
        if axis not in positions:
            raise unknown(f"axis of {name}", axis, axes)
    order = [positions[axis] for axis in wanted]
    if sorted(order) != list(range(len(axes))):
        raise UsageError(f"the layout of {name} must name each of these once: {' '.join(axes)}.")
    if (nz or swizzled) and len(order) < 2:
        raise UsageError(f"{'nz' if nz else 'swizzled'} tiles two axes, and {name} has one.")
    return Layout(order, nz, swizzled)
