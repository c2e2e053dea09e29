"""A KernelBench problem (`Model`) and its solution (`ModelNew`).

The problem's constants become the axes. Its shipped sizes run only on torch's meta device, which holds no data.
"""

import contextlib
import copy
import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from itertools import combinations_with_replacement
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from tilefuzz.core.arrays import to_numpy
from tilefuzz.core.axes import Sizes, axis_size
from tilefuzz.core.case import Inputs
from tilefuzz.core.declaration import Described
from tilefuzz.core.domain import Domain
from tilefuzz.core.errors import UsageError
from tilefuzz.core.op import Op
from tilefuzz.core.tensor import Size, Tensor
from tilefuzz.fuzz.user_ops.definitions import TracedReference
from tilefuzz.fuzz.user_ops.examples.axes import Axes, Slot, Values
from tilefuzz.fuzz.user_ops.examples.declaration import case_dtype, draft_of, with_values
from tilefuzz.fuzz.user_ops.examples.probing import infer_axes
from tilefuzz.fuzz.user_ops.problems.constants import ProblemFile
from tilefuzz.fuzz.user_ops.problems.targets import declare_solution
from tilefuzz.fuzz.user_ops.shape_inference import resolved_op
from tilefuzz.oracles.tracing.frontends import front_end
from tilefuzz.oracles.tracing.places import error_text
from tilefuzz.oracles.tracing.reference import Reference
from tilefuzz.targets.adapters import copy_weights, flattened, module_tensors, share_weights
from tilefuzz.targets.worker.loader import import_file

MOST_WEIGHTS = 30_000_000
_SEED = 42  # KernelBench's own
# The field that says whether the weights are as built, with ones and zeros in every norm, or random.
_WEIGHTS = "weights"
# Constants that choose the operation, although the weights' shapes depend on them.
_SETTINGS = re.compile(r"kernel|groups|patch|window|ratio|expan|factor", re.IGNORECASE)


class _Shapes(NamedTuple):
    inputs: list[tuple[int, ...]]
    weights: list[tuple[int, ...]]


def declare(solution: Path, problem_path: Path) -> None:
    problem = Problem(problem_path)
    # KernelBench runs a solution among the problem's own names.
    shipped = {name: value for name, value in problem.file.namespace({}).items() if not name.startswith("__")}
    if not (model := getattr(import_file(solution.resolve(), shipped), "ModelNew", None)):
        raise UsageError(f"{solution} is no KernelBench solution, since it lacks ModelNew.")
    problem.solution = model
    declare_solution(solution, problem.op(), problem.call_solution, solution.read_text(errors="replace"))


class Problem:
    """The op of a problem, and the calls of its two models.

    Attributes:
        solution: the class ModelNew.
    """

    def __init__(self, path: Path) -> None:
        self.file, self._name = ProblemFile(path), re.sub(r"\W+", "_", path.stem).strip("_")
        self.solution: Any = None
        self._error: Exception | None = None
        self._models = lru_cache(maxsize=1)(self._build)
        if (shipped := self._shapes({})) is None:
            raise self._refusal()
        self._sizes = [name for name in self.file.constants if self._is_size(name, shipped)]
        slots = [Slot(name, self.file.constants[name], name) for name in self._sizes]
        if (axes := infer_axes(slots, self._runs)) is None:
            raise self._refusal()
        self._axes: Axes = axes
        parameters = list(inspect.signature(self.file.namespace({})["Model"].forward).parameters)[1:]
        names = (name + "_" * (name in (*self.file.constants, _WEIGHTS)) for name in parameters)
        with _outside_the_trace():
            torch.manual_seed(_SEED)
            given = self.file.namespace(self._constants(axes.sizes))["get_inputs"]()
        self._given = dict(
            zip([*names, *(f"arg{at}" for at in range(len(parameters), len(given)))], given, strict=False)
        )

    def _refusal(self) -> UsageError:
        assert self._error is not None
        return UsageError(f"the problem's Model does not run: {error_text(self._error)}")

    def _constants(self, sizes: Sizes) -> dict[str, int]:
        return dict(zip(self._sizes, self._axes.values(**sizes), strict=True))

    def _shapes(self, constants: Mapping[str, int]) -> _Shapes | None:
        """Returns the shapes of the inputs and the weights, or None if the problem raises with these constants."""
        try:
            with torch.device("meta"), torch.no_grad(), warnings.catch_warnings(action="ignore"):
                names = self.file.namespace(constants)
                model, inputs = names["Model"](*names["get_init_inputs"]()), names["get_inputs"]()
        except Exception as error:
            self._error = error
            return None
        tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
        return _Shapes([tuple(x.shape) for x in tensors], [tuple(x.shape) for x in module_tensors(model).values()])

    def _is_size(self, name: str, shipped: _Shapes) -> bool:
        """Whether a constant sets the shape of an input or a weight, and not the operation or the number of layers."""
        value = self.file.constants[name]
        changed = self._shapes({name: 2 * value}) or self._shapes({name: value // 2})
        if changed is None or len(changed.weights) != len(shipped.weights) or value < 1:
            return False
        return changed.inputs != shipped.inputs or (changed.weights != shipped.weights and not _SETTINGS.search(name))

    def _runs(self, values: Values) -> bool:
        constants = dict(zip(self._sizes, values, strict=True))
        if (shapes := self._shapes(constants)) is None:
            return False
        # The meta device is slow for each call, and lets some wrong shapes through, so small sizes really run.
        is_small = (
            sum(np.prod(shape) for shape in shapes.inputs) < 2**18
            and sum(np.prod(shape) for shape in shapes.weights) < 2**21
        )
        try:
            with torch.device("cpu" if is_small else "meta"), torch.no_grad(), warnings.catch_warnings(action="ignore"):
                names = self.file.namespace(constants)
                results = names["Model"](*names["get_init_inputs"]())(*names["get_inputs"]())
        except Exception as error:
            self._error = error
            return False
        return all(result.numel() for result in flattened(results))

    def op(self) -> Op:
        axes, shapes = self._axes, self._shapes(self._constants({}))
        assert shapes is not None
        if (count := sum(int(np.prod(shape)) for shape in shapes.weights)) > MOST_WEIGHTS:
            raise UsageError(
                f"its Model has {count:,} weights even at small sizes, past the limit of {MOST_WEIGHTS:,}."
            )
        examples = {name: to_numpy(value) for name, value in self._given.items() if isinstance(value, torch.Tensor)}
        dtype = case_dtype(examples)
        tensors = {
            name: Tensor(" ".join(formulas), dtype=None if array.dtype.name == dtype else array.dtype.name)
            for (name, array), formulas in zip(examples.items(), self._input_axes(), strict=True)
        }
        scalars = {**axes.sizes, _WEIGHTS: "as_built"}
        reference = Reference(self.call_reference, "torch")
        arguments: dict[str, Described] = {
            **with_values(tensors, examples, examples | scalars, axes.sizes, axes.sizes, reference, self._run_untraced),
            **{name: Size(name) for name in axes.sizes},
            _WEIGHTS: Domain(("as_built", "random") if shapes.weights else ("as_built",)),
        }
        draft = draft_of(self._name, "a KernelBench problem", arguments, axes, dtype)
        definition = TracedReference(self.call_reference, draft, is_example=True, check=self._run_untraced)
        return resolved_op(draft, definition, start=axes.sizes | axes.start)

    def _input_axes(self) -> list[list[str]]:
        """Returns the axes of each input, as the formulas that fit its shapes when each size is changed."""
        sizes = self._axes.sizes
        samples = [sizes, *({**sizes, name: factor * size} for name, size in sizes.items() for factor in (2, 3))]
        found = [(sample, shapes.inputs) for sample in samples if (shapes := self._shapes(self._constants(sample)))]
        terms = [*sizes, *map("*".join, combinations_with_replacement(sizes, 2))]
        axes: list[list[str]] = []
        for number, shape in enumerate(found[0][1]):
            axes.append([])
            for position, size in enumerate(shape):
                multiples = [
                    f"{size // value}*{term}" if size > value else f"{term}//{value // size}"
                    for term in terms
                    if (value := axis_size(term, sizes)) != size
                ]
                sums = [
                    f"{term}+{size - value}" if size > value else f"{term}-{value - size}"
                    for term in terms
                    if (value := axis_size(term, sizes)) != size
                ]
                fitting = (
                    axis
                    for axis in (str(size), *terms, *multiples, *sums)
                    if all(axis_size(axis, sample) == own[number][position] for sample, own in found)
                )
                if (axis := next(fitting, None)) is None:
                    raise UsageError(
                        f"axis {position} of its input {number} is no plain formula of the problem's constants."
                    )
                axes[-1].append(axis)
        return axes

    def _build(self, sizes: tuple[tuple[str, int], ...], weights: str) -> tuple[Any, Any]:
        """Returns both models with the same weights. The solution is None if its constructor raises."""
        names = self.file.namespace(self._constants(dict(sizes)))

        def built(model: Any) -> Any:
            torch.manual_seed(_SEED)
            instance = model(*names["get_init_inputs"]())
            # Dropout is random, so it is switched off. Without it a model stays in training mode, as in KernelBench.
            return instance.eval() if any(_drops(part) for part in instance.modules()) else instance

        reference = built(names["Model"])
        try:
            solution = self.solution and built(self.solution).train(reference.training)
        except Exception as error:  # which is the solution's to report
            return reference, error
        pairs = share_weights(reference, solution) if solution is not None else None
        if weights == "random" and pairs != {}:
            _randomise(reference)
            if pairs:
                copy_weights(reference, solution, pairs)
        return reference, solution

    def _call(self, side: int, values: Mapping[str, Any]) -> Any:
        arguments = [values.get(name, given) for name, given in self._given.items()]
        floats = [value for value in arguments if isinstance(value, torch.Tensor) and value.is_floating_point()]
        with _outside_the_trace():
            model = self._models(tuple((name, values[name]) for name in self._axes.sizes), values[_WEIGHTS])[side]
            if isinstance(model, Exception):
                raise model
            # A model may keep state, and a cache of its own weights.
            model = copy.deepcopy(model)
            if floats:
                model = model.to(floats[0].device if side else "cpu", floats[0].dtype)
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            results = flattened(model(*arguments))
        return results[0] if len(results) == 1 else tuple(results)

    def call_reference(self, **values: Any) -> Any:
        return self._call(0, values)

    @property
    def call_solution(self) -> Callable[..., Any]:
        return lambda **values: self._call(1, values)

    def _run_untraced(self, inputs: Inputs) -> tuple[Any, Inputs]:
        return front_end("torch").run(self.call_reference, inputs)


@contextlib.contextmanager
def _outside_the_trace() -> Iterator[None]:
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def _drops(module: Any) -> bool:
    rate = module.p if isinstance(module, torch.nn.modules.dropout._DropoutNd) else getattr(module, "dropout", 0)
    return isinstance(rate, float) and rate > 0


def _randomise(model: Any) -> None:
    """Adds noise to the weights that a constructor leaves all equal, which would hide a kernel that ignores them."""
    generator = torch.Generator().manual_seed(_SEED)
    statistics = [buffer for name, buffer in model.named_buffers() if "running_" in name]
    for weight in (*model.parameters(), *statistics):
        if weight.is_floating_point() and weight.numel() and weight.min() == weight.max():
            weight.add_(torch.rand(weight.shape, generator=generator) - 0.5)
