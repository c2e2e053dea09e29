"""PRIVATE API: the patches to Triton's interpreter, apart from those in `addresses`.

The interpreter holds bfloat16 and float8 as integers, computes on those integers, and rounds conversions wrongly.
The repair widens to float32, computes, and rounds once. It also checks no address, so checks are added.
On a version that is not listed nothing is patched, and the self-test then declines the dtypes that are wrong.
"""

import ast
import importlib
import inspect
import math
import types
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.runtime import autotuner, interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tilefuzz.core.errors import UsageError
from tilefuzz.core.formats import FORMATS, Array, numpy_dtype
from tilefuzz.targets.frameworks.triton import addresses, pacing
from tilefuzz.targets.frameworks.triton.patching import wrap

KNOWN_VERSIONS, KNOWN_RANGE = ("3.6.", "3.7.", "3.8.", "3.9."), "3.6 to 3.9"
_HELD_AS_INTEGERS = {
    "bf16": "bfloat16", "fp8e4nv": "float8_e4m3fn", "fp8e5": "float8_e5m2", "fp8e4b8": "float8_e4m3fnuz",
    "fp8e5b16": "float8_e5m2fnuz",
}  # fmt: skip


def install() -> bool:
    """Patches the interpreter if this version of Triton is known, and returns whether it did."""
    if not triton.__version__.startswith(KNOWN_VERSIONS):
        return False
    _repair_arithmetic()
    _fill_gaps()
    addresses.check_accesses()
    pacing.install()
    return True


def refuse_launches() -> None:
    """Makes every launch in the interpreter raise UsageError.

    It is for a target of another framework, which would meet the unrepaired interpreter and be blamed for it.
    """

    def refuse(*_: Any, **__: Any) -> None:
        raise UsageError('it launches a Triton kernel in the interpreter. Declare it with framework="triton".')

    if hasattr(interpreter, "GridExecutor"):
        setattr(interpreter.GridExecutor, "__call__", refuse)  # noqa: B010


def on_launch(callback: Callable[[], None]) -> None:
    """Calls a function before each launch of a kernel, compiled or interpreted."""

    def launch(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        callback()
        return original(*arguments, **named)

    wrap(getattr(interpreter, "GridExecutor", None), "__call__", launch)
    wrap(triton.runtime.jit.JITFunction, "run", launch)


# Arithmetic


def _is_narrow(value: Any) -> bool:
    return isinstance(value, TensorHandle) and value.dtype.scalar.name in _HELD_AS_INTEGERS


def _widened(value: Any) -> Any:
    if not _is_narrow(value):
        return value
    stored = numpy_dtype(_HELD_AS_INTEGERS[value.dtype.scalar.name])
    return TensorHandle(value.data.view(stored).astype(np.float32), tl.float32)


def _converted(data: Array, to: Any, toward_zero: bool = False) -> Any:
    name = _HELD_AS_INTEGERS.get(to.name)
    if name is None and not toward_zero:
        return TensorHandle(data.astype(interpreter._get_np_dtype(to)), to)
    format, values = FORMATS[name or f"float{to.primitive_bitwidth}"], data.astype(np.float64)
    rounded = np.trunc(values / format.step(values)) * format.step(values) if toward_zero else format.round(values)
    if format.dtype.itemsize == 1:  # GPUs saturate to float8
        rounded = np.clip(rounded, -format.largest, format.largest)
    stored = format.encode(rounded) if toward_zero else rounded.astype(np.float32).astype(format.dtype)
    return TensorHandle(stored.view(interpreter._get_np_dtype(to)), to)


def _convert(builder: Any, source: Any, to: Any, rounding: Any = None) -> Any:
    return _converted(_widened(source).data, to.scalar, getattr(rounding, "name", "") == "RTZ")


def _in_float32(original: Callable[..., Any], builder: Any, *arguments: Any) -> Any:
    narrow = next(filter(_is_narrow, arguments), None)
    result = original(builder, *map(_widened, arguments))
    # The stock interpreter gives a comparison its operands' dtype, so a scalar one turns into floats when broadcast.
    if result.data.dtype == bool:
        return TensorHandle(result.data, tl.int1)
    return result if narrow is None else _converted(result.data, narrow.dtype)


def _dot(original: Callable[..., Any], builder: Any, a: Any, b: Any, start: Any, *options: Any) -> Any:
    return _converted(original(builder, *map(_widened, (a, b, start)), *options).data, start.dtype.scalar)


def _reduce(original: Callable[..., Any], operation: Any, tensors: tuple[Any, ...]) -> Any:
    """Runs a reduction or scan in float32. One with a user's own function goes through the repaired builder anyway."""
    first = tensors[0]
    if operation.combine_fn.fn.__module__ != tl.standard.__name__ or not _is_narrow(first.handle):
        return original(operation, tensors)
    wide = tl.tensor(_widened(first.handle), tl.block_type(tl.float32, list(first.handle.data.shape)))
    results = original(operation, (wide, *tensors[1:]))
    value, *rest = results if isinstance(results, list | tuple) else [results]
    narrow_type = tl.block_type(first.dtype, value.shape) if value.shape else first.dtype
    return [tl.tensor(_converted(value.handle.data, first.dtype), narrow_type), *rest]


def _atomic(original: Callable[..., Any], builder: Any, operation: Any, pointers: Any, value: Any, *rest: Any) -> Any:
    addresses.check("updates", pointers, rest[0])
    if operation.name == "FADD" and value.data.itemsize == 2:  # its own raises where float16 overflows
        return _atomic_add(pointers.data, value, rest[0].data)
    if _is_narrow(value):
        raise NotImplementedError(f"atomic {operation.name} in {value.dtype}")
    return original(builder, operation, pointers, value, *rest)


def _atomic_add(pointers: Array, value: Any, mask: Array) -> Any:
    """Adds values to memory, and returns the old ones. Lanes that share an address take turns."""
    dtype, memory = value.dtype.scalar, interpreter._interpreter
    waiting, old = np.broadcast_to(mask, pointers.shape).astype(bool), np.zeros_like(value.data)
    while (lanes := np.flatnonzero(waiting)).size:
        turn = np.zeros(waiting.shape, bool)
        turn.flat[lanes[np.unique(pointers.flat[lanes], return_index=True)[1]]] = True
        old = memory.load(pointers, turn, old, old.dtype)
        total = _widened(TensorHandle(old, dtype)).data + _widened(value).data
        memory.store(pointers, _converted(total, dtype).data, turn)
        waiting &= ~turn
    return TensorHandle(old, dtype)


def _repair_arithmetic() -> None:
    for name in ("binary_op", "unary_op", "create_fma", "create_clampf"):
        wrap(InterpreterBuilder, name, _in_float32)
    wrap(InterpreterBuilder, "create_dot", _dot)
    wrap(InterpreterBuilder, "create_atomic_rmw", _atomic)
    for operations in (interpreter.ReduceOps, interpreter.ScanOps):
        wrap(operations, "apply_impl", _reduce)
    for name, method in {
        "cast_impl": _convert,
        "create_fp_to_fp": _convert,
        "get_bf16": lambda builder, value: _converted(np.array([value]), tl.bfloat16),
    }.items():
        setattr(InterpreterBuilder, name, method)


# What a GPU can do and the interpreter cannot

_LIBDEVICE_MODULES = [f"triton.language.extra.{backend}libdevice" for backend in ("", "cuda.", "hip.")]
_AS_IN_NUMPY = (
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "cbrt", "sin", "cos", "tan", "asin", "acos",
    "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "floor", "ceil", "trunc", "rint", "pow", "abs",
    "fmod", "copysign", "hypot",
)  # fmt: skip
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY},
    **{f"fast_{name}f": getattr(np, name) for name in ("exp", "log", "log2", "sin", "cos", "pow")},
    **{name: np.vectorize(getattr(math, name), otypes=[float]) for name in ("erf", "erfc")},
    "rsqrt": lambda x: 1 / np.sqrt(x), "fast_dividef": np.divide, "div_rn": np.divide, "sqrt_rn": np.sqrt,
    "nearbyint": np.rint, "round": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
}  # fmt: skip


@dataclass(frozen=True)
class LibdeviceStandIn:
    original: Any

    def __call__(self, *arguments: Any) -> Any:
        return _libdevice(self.original.__name__, *arguments)


def _libdevice(name: str, *arguments: Any) -> Any:
    if name not in _LIBDEVICE:
        raise NotImplementedError(f"libdevice.{name}")
    tensors = [interpreter.interpreter_semantic.to_tensor(argument) for argument in arguments]
    result = _LIBDEVICE[name](*(_widened(tensor.handle).data.astype(np.float64) for tensor in tensors))
    widest = max(tensors, key=lambda tensor: len(tensor.shape))
    dtype = tl.float64 if widest.dtype == tl.float64 else tl.float32
    return tl.tensor(_converted(result, dtype), tl.block_type(dtype, widest.shape) if widest.shape else dtype)


def _replace_libdevice(names: dict[str, Any]) -> None:
    """Replaces the libdevice functions in a namespace, since they do nothing without a compiler.

    Each back end has a copy of them, and kernels import from those by name.
    """
    for name, value in list(names.items()):
        if inspect.isfunction(value) and value.__module__ in _LIBDEVICE_MODULES:
            names[name] = LibdeviceStandIn(value)


def _argument(original: Callable[..., Any], value: Any) -> Any:
    if isinstance(value, float):
        return tl.tensor(TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
    return original(value)


_prepared: set[str] = set()  # the modules whose functions the current launch has called


def _prepare_once(original: Callable[..., Any], function: Any) -> Any:
    """Prepares each module once in a launch.

    The original walks all of triton.language at each call of a helper, which can take half of the time.
    """
    if function.__module__ in _prepared:
        return None
    _prepared.add(function.__module__)
    _replace_libdevice(function.__globals__)
    function.__globals__["_tilefuzz_language"] = tl  # it insists on finding the language there, used or not
    return original(function)


def _as_tensor(value: Any) -> Any:
    return interpreter.interpreter_semantic.to_tensor(value) if type(value) in (int, float, bool) else value


def _visit_attribute(transformer: ast.NodeTransformer, node: ast.Attribute) -> ast.AST:
    """Rewrites `i.to` as `_as_tensor(i).to`. The compiler makes a loop's variable a tensor, but here it is an int."""
    transformer.generic_visit(node)
    if node.attr in ("to", "cast", "dtype") and isinstance(node.ctx, ast.Load):
        node.value = ast.Call(ast.Name("_tilefuzz_as_tensor", ast.Load()), [node.value], [])
    return node


def _visit_assign(original: Callable[..., Any], transformer: ast.NodeTransformer, node: ast.Assign) -> Any:
    """Rewrites the right side of an assignment too, which Triton 3.6 leaves alone."""
    node.value = transformer.visit(node.value)
    return original(transformer, node)


def _bool_op(is_and: bool, *operands: Callable[[], Any]) -> Any:
    """Works out `and` or `or` as the compiler does: lane by lane for tensors, and with a short cut for constants."""
    combined = value = None
    for operand in operands:
        if isinstance(value := operand(), tl.tensor):
            lanes = value if value.dtype == tl.int1 else value != 0
            combined = lanes if combined is None else combined & lanes if is_and else combined | lanes
        elif bool(value) != is_and:
            return value
    return value if combined is None else combined


def _visit_bool_op(transformer: ast.NodeTransformer, node: ast.BoolOp) -> ast.AST:
    """Rewrites `a and b` as a call. Python would take a whole tensor for true, and so drop half of a mask."""
    transformer.generic_visit(node)
    operands = [ast.Lambda(ast.arguments([], [], None, [], [], None, []), value) for value in node.values]
    arguments = [ast.Constant(isinstance(node.op, ast.And)), *operands]
    return ast.Call(ast.Name("_tilefuzz_bool_op", ast.Load()), arguments, [])


def _with_closure(original: Callable[..., Any], rewriter: Any, tree: ast.AST) -> Any:
    """Lets a kernel see the variables of the function that defined it, as it does when compiled."""
    function = rewriter.fn
    if not function.__closure__:
        return original(rewriter, tree)
    _replace_libdevice(function.__globals__)
    names = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    _replace_libdevice(names)
    rewriter.fn = types.SimpleNamespace(__globals__=names, __name__=function.__name__)
    try:
        return original(rewriter, tree)
    finally:
        rewriter.fn = function


def _with_index(original: Callable[..., Any], tensor: Any, scope: Any) -> None:
    """Lets a scalar bound a loop. Triton 3.6 calls `int` on an array of one element, which numpy 2.4 refuses."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _with_fnuz_types(original: Callable[..., Any], language: Any, scope: Any) -> None:
    """Adds AMD's float8 types, which Triton 3.6 leaves out. In the interpreter a type stands for itself."""
    original(language, scope)
    to_ir = language.dtype.to_ir
    fnuz = ("fp8e4b8", "fp8e5b16")
    scope.set_attr(language.dtype, "to_ir", lambda self, builder: self if self.name in fnuz else to_ir(self, builder))


def _fill_gaps() -> None:
    vars(interpreter)["_tilefuzz_bool_op"] = _bool_op
    setattr(interpreter.ASTTransformer, "visit_BoolOp", _visit_bool_op)  # noqa: B010
    vars(interpreter)["_tilefuzz_as_tensor"] = _as_tensor  # it copies its globals into each kernel's
    setattr(interpreter.ASTTransformer, "visit_Attribute", _visit_attribute)  # noqa: B010
    if triton.__version__.startswith("3.6."):
        wrap(interpreter.ASTTransformer, "visit_Assign", _visit_assign)
        wrap(interpreter, "_patch_lang_tensor", _with_index)
        wrap(interpreter, "_patch_lang_core", _with_fnuz_types)
    wrap(interpreter.FunctionRewriter, "_compile_and_exec", _with_closure)
    on_launch(_prepared.clear)
    wrap(interpreter, "_patch_lang", _prepare_once)
    wrap(interpreter, "_implicit_cvt", _argument)
    # For a subclass that runs its own search. There is nothing to time, so the first configuration wins.
    setattr(autotuner.Autotuner, "_bench", lambda *_, **__: [1.0, 1.0, 1.0])  # noqa: B010
    for module in _LIBDEVICE_MODULES:
        with suppress(ImportError):
            _replace_libdevice(vars(importlib.import_module(module)))
