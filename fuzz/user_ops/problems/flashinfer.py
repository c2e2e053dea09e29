"""A flashinfer-bench definition and its solution."""

import inspect
import json
import math
import os
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tilefuzz.core.arrays import to_numpy
from tilefuzz.core.axes import axis_names, is_axis, split_axes
from tilefuzz.core.case import Inputs
from tilefuzz.core.declaration import Described
from tilefuzz.core.domain import Domain
from tilefuzz.core.errors import UsageError
from tilefuzz.core.formats import WIDE_FLOATS, numpy_dtype
from tilefuzz.core.op import Op
from tilefuzz.core.tensor import Offsets, Tensor
from tilefuzz.fuzz.user_ops.definitions import TracedReference
from tilefuzz.fuzz.user_ops.examples.axes import Axes
from tilefuzz.fuzz.user_ops.examples.declaration import draft_of, with_values
from tilefuzz.fuzz.user_ops.examples.values import even_lengths
from tilefuzz.fuzz.user_ops.problems.targets import declare_solution
from tilefuzz.fuzz.user_ops.shape_inference import resolved_op
from tilefuzz.oracles.tracing.frontends import front_end
from tilefuzz.oracles.tracing.reference import Reference
from tilefuzz.targets.adapters import flattened
from tilefuzz.targets.devices import SCRATCH
from tilefuzz.targets.worker.loader import import_file

Record = dict[str, Any]
_DTYPES = {"float4_e2m1": "float4_e2m1fn_x2"}
# A definition gives no values for its scalars.
_SCALARS = {"bool": (False, True), "eps": (1e-6, 1e-5), "float": (0.125, 1.0), "int": (1,)}
_INDEX_NAMES = re.compile(r"indptr|indices|idx|ids|lens?$|table|offsets|positions")
_PROBE_SIZES = (5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43)


def declare(solution_path: Path, definition_path: Path) -> None:
    try:
        definition = _read(definition_path, "definition", ("name", "axes", "inputs", "outputs", "reference"))
        op = _op(definition, definition_path)
        function, fills_outputs, source = _solution(solution_path, len(definition["inputs"]))
    except (KeyError, TypeError, AttributeError) as error:
        if not _is_raised_here(error):
            raise
        raise UsageError(
            f"{definition_path} or {solution_path} is not in flashinfer-bench's format: {error!r}."
        ) from None
    assert op.declaration is not None
    inputs, outputs = list(definition["inputs"]), op.declaration.results
    shapes = {name: " ".join(definition["outputs"][name]["shape"] or ()) for name in definition["outputs"]}

    def kernel(**values: Any) -> Any:
        # An updated argument that the reference gives no value for cannot be judged.
        values |= {name: values[name].clone() for name in shapes.keys() - outputs.keys()}
        arguments = [values[name] for name in inputs]
        if fills_outputs:
            function(*arguments, *(values[name] if shapes[name] else values[name].view(()) for name in shapes))
            return None
        results = flattened(function(*arguments))
        if len(results) == len(shapes):
            for name, result in zip(shapes, results, strict=True):
                if name in inputs:
                    values[name].copy_(result)
            results = [result for name, result in zip(shapes, results, strict=True) if name not in inputs]
        return results[0] if len(results) == 1 else tuple(results) or None

    names = [*inputs, *(name for name in outputs if fills_outputs and name not in inputs)]
    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    kernel.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    declare_solution(solution_path, op, kernel, source)


def _is_raised_here(error: BaseException) -> bool:
    return traceback.extract_tb(error.__traceback__)[-1].filename == __file__


def _read(path: Path, kind: str, keys: tuple[str, ...]) -> Record:
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}.") from None
    if missing := [key for key in keys if not isinstance(record, dict) or not record.get(key)]:
        raise UsageError(f"{path} is no flashinfer-bench {kind}, since it lacks {', '.join(missing)}.")
    return dict(record)


def _solution(path: Path, inputs: int) -> tuple[Callable[..., Any], bool, str]:
    """Returns a solution's entry point, whether it fills outputs that follow its inputs, and its source."""
    if path.suffix != ".json":
        if not callable(function := getattr(import_file(path.resolve()), "run", None)):
            raise UsageError(f"{path} has no function `run`.")
        return function, len(inspect.signature(function).parameters) > inputs, path.read_text(errors="replace")
    record = _read(path, "solution", ("spec", "sources"))
    if (language := record["spec"]["language"]) not in ("python", "triton"):
        raise UsageError(
            f"{path} is in {language}, which tilefuzz does not build. "
            "Build it, and name a Python file whose `run` calls it."
        )
    folder = Path(tempfile.mkdtemp(dir=os.environ.get(SCRATCH))).resolve()
    file, _, name = record["spec"]["entry_point"].partition("::")
    for own in (*(source["path"] for source in record["sources"]), file):
        if not (folder / own).resolve().is_relative_to(folder):
            raise UsageError(f"{path} names the file {own!r}, which lies outside the solution.")
    for source in record["sources"]:
        (folder / source["path"]).parent.mkdir(parents=True, exist_ok=True)
        (folder / source["path"]).write_text(source["content"], encoding="utf-8")
    sys.path.insert(0, str(folder))
    if not (folder / file).is_file() or not callable(function := getattr(import_file(folder / file), name, None)):
        raise UsageError(f"the entry point of {path}, {file}::{name}, is not among its sources.")
    text = "\n".join(source["content"] for source in record["sources"])
    return function, record["spec"].get("destination_passing_style", True), text


def _reference(definition: Record, path: Path) -> Callable[..., Any]:
    # The definitions that FlashInfer writes leave their imports out.
    names: dict[str, Any] = {"__name__": "reference", "math": math, "torch": torch, "F": torch.nn.functional}
    exec(compile(definition["reference"], f"the reference in {path.name}", "exec"), names)
    functions = filter(inspect.isfunction, names.values())
    own = [function for function in functions if inspect.unwrap(function).__globals__ is names]
    if not (function := names.get("run") or (own[-1] if own else None)):
        raise UsageError(f"the reference in {path} has no function `run`.")
    outputs = list(definition["outputs"])
    fresh = [name for name in outputs if name not in definition["inputs"]]

    def reference(**values: Any) -> dict[str, Any]:
        returned = flattened(function(*(values[name] for name in definition["inputs"])))
        if len(returned) not in (len(outputs), len(fresh)):
            raise UsageError(f"the reference in {path} returns {len(returned)} results for {', '.join(outputs)}.")
        return dict(zip(outputs if len(returned) == len(outputs) else fresh, returned, strict=True))

    return reference


def _axes(definition: Record) -> tuple[Axes, dict[str, str]]:
    """Returns the axes, with a formula for each in the order of the definition, and the total of each `indptr`."""
    given = definition["axes"]
    sizes = {name: axis.get("value", size) for (name, axis), size in zip(given.items(), cycle(_PROBE_SIZES))}
    axes, totals = Axes(list(given), sizes, {}), {}
    equations = [f"{name} == {axis['expression']}" for name, axis in given.items() if axis["type"] == "expr"]
    for constraint in (*equations, *(definition.get("constraints") or ())):
        left, _, right = (side.strip() for side in constraint.partition("=="))
        formula = " ".join(split_axes(right))
        if match := re.fullmatch(r"(\w+)\[-1\](\.item\(\))?", right):
            totals[match[1]] = left
        elif (
            left in axes.sizes
            and given[left]["type"] != "const"
            and is_axis(formula)
            and set(axis_names(formula)) <= axes.sizes.keys() - {left}
        ):
            axes.substitute(left, formula)
    return axes, totals


def _op(definition: Record, path: Path) -> Op:
    axes, totals = _axes(definition)
    formulas = dict(zip(definition["axes"], axes.formulas, strict=True))
    dtypes = [
        spec["dtype"]
        for spec in definition["inputs"].values()
        if spec["shape"] is not None and spec["dtype"] in WIDE_FLOATS
    ]
    dtype = min(dtypes, key=lambda name: name == "float32", default=None)

    def tensor(name: str, spec: Record) -> Tensor:
        own, shape = _DTYPES.get(spec["dtype"], spec["dtype"]), [formulas[axis] for axis in spec["shape"] or ()]
        if own == "unknown":  # which FlashInfer writes for what the traced call was not given
            own = "int32" if _INDEX_NAMES.search(name) else dtype
        if name in totals:
            if not shape[0].endswith("+1"):  # its length is an axis of its own
                raise UsageError(
                    f"{path} does not say how many sequences {name} has. "
                    f"Add a constraint such as `{shape[0]} == batch_size + 1`."
                )
            return Offsets(shape[0], total=formulas[totals[name]], dtype=own)
        return Tensor(" ".join(shape), dtype=None if own == dtype else own)

    tensors = {name: tensor(name, spec) for name, spec in definition["inputs"].items() if spec["shape"] is not None}
    scalars = {
        name: Domain.of(
            next((values for kind, values in _SCALARS.items() if kind in f"{name} {spec['dtype']}"), (1.0,))
        )
        for name, spec in definition["inputs"].items()
        if name not in tensors
    }
    function = _reference(definition, path)

    def run(inputs: Inputs) -> tuple[Any, Inputs]:
        return front_end("torch").run(function, inputs)

    examples = {name: _ordinary_values(own, axes.sizes, dtype) for name, own in tensors.items()}
    probes = examples | {name: domain[0] for name, domain in scalars.items()}
    tensors = with_values(tensors, examples, probes, axes.sizes, axes.sizes, Reference(function, "torch"), run)
    for name, own in tensors.items():
        if own.is_whole and not isinstance(
            own.high, str | None
        ):  # which only repeats the values that it was probed with
            tensors[name] = replace(own, low=None, high=None)
    arguments: dict[str, Described] = {name: (tensors | scalars)[name] for name in definition["inputs"]}
    draft = draft_of(
        re.sub(r"\W", "_", definition["name"]), definition.get("description") or "", arguments, axes, dtype
    )
    fixed = {name: Domain.of([axes.sizes[name]]) for name in draft.sizes if definition["axes"][name]["type"] == "const"}
    results = {name: tensor(name, spec) for name, spec in definition["outputs"].items()}
    returned, after = run(probes)
    for name in results.keys() & tensors.keys() - returned.keys():
        if to_numpy(after[name]).tobytes() == probes[name].tobytes():  # so the reference gives no value for it
            del results[name]
    draft = replace(
        draft,
        where={**draft.where, **fixed},
        results={
            name: replace(
                own,
                axes=" ".join(
                    axis if set(axis_names(axis)) <= set(draft.sizes) else f"axis{at}"
                    for at, axis in enumerate(own.axes.split())
                ),
            )
            for name, own in results.items()
        },
    )
    return resolved_op(draft, TracedReference(function, draft, is_example=True), start=axes.sizes)


def _ordinary_values(tensor: Tensor, sizes: Mapping[str, int], dtype: str | None) -> Any:
    """Returns values that a reference is likely to take: floats between 0 and 1, and small integers."""
    shape, held = tensor.shape(sizes), numpy_dtype(tensor.held_as or str(dtype))
    if isinstance(tensor, Offsets):
        return even_lengths(shape[0], sizes[tensor.total], cumulative=True).astype(held)
    return (
        np.ones(shape, held)
        if tensor.is_whole
        else np.resize(np.random.default_rng(0).uniform(0.1, 0.9, 997), shape).astype(held)
    )
