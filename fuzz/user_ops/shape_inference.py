"""Learns what a declaration leaves unsaid, by running the reference on a few small cases.

The sizes change one at a time, which shows the axes of each result and how the work of each step grows.
"""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from tilefuzz.core.case import Case
from tilefuzz.core.declaration import Declaration
from tilefuzz.core.errors import Unsupported, UsageError, unknown
from tilefuzz.core.formats import FLOAT32
from tilefuzz.core.ops import find_op
from tilefuzz.core.ops.declared import declared_op
from tilefuzz.core.precision import Precision
from tilefuzz.core.space import Space
from tilefuzz.core.tensor import Tensor, axis_size
from tilefuzz.fuzz.user_ops.definitions import TracedReference, UserDefinition
from tilefuzz.strategies.inputs import build_inputs

if TYPE_CHECKING:
    from tilefuzz.oracles.tracing.reference import Derivation

T = TypeVar("T")
Runs = dict[Case, "Derivation"]
Cost = tuple[tuple[float, Mapping[str, int]], ...]

# A reference that splits an axis into pairs, heads or groups takes one of these.
_STARTS = (4, 6, 16, 32, 128, 1)
_MOST_ELEMENTS = 2**22
_COST_PER_ELEMENT = 8
_HIGHEST_POWER = 3  # beyond it, the values decided the size of a step


def with_inferred_results(draft: Declaration, definition: UserDefinition) -> Declaration:
    """Returns the declaration with the results and the cost that running its definition shows."""
    space = Space.of(declared_op(draft, definition))
    sizes = draft.sizes
    if not isinstance(definition, TracedReference):
        for name in {name for tensor in draft.results.values() for name in tensor.names} - set(sizes):
            raise unknown("axis of a result", name, sizes)
        _first_run(space, draft, lambda case: definition.bounds(build_inputs(space.op, case), Precision()))
        tensors = [*draft.tensors.values(), *draft.results.values()]
        return replace(draft, cost=tuple(_elements(tensor) for tensor in tensors))
    runs = _first_run(space, draft, partial(_run, definition))
    (base,) = runs
    resized = {}
    for name in sizes:
        for case in _resized(space, base, name):
            with contextlib.suppress(Unsupported):
                runs[case], resized[name] = _run(definition, case), case
                break
    # Every branch that a scalar opens is tried now, so that an operation without a bound is named at once.
    for name in space.structure:
        if name in sizes:
            continue
        for value in list(space.domains[name].named)[:8]:
            if (other := space.nearest_valid({**base, name: value})) and other not in runs:
                with contextlib.suppress(Unsupported):
                    runs[other] = _run(definition, other)
    return replace(draft, results=_results(draft, runs), cost=_cost(runs, base, resized, sizes))


def _elements(tensor: Tensor) -> tuple[float, dict[str, int]]:
    at_one = math.prod(tensor.shape(dict.fromkeys(tensor.names, 1)))
    return _COST_PER_ELEMENT * at_one, dict(Counter(Tensor(tensor.axes).names))


def _run(definition: TracedReference, case: Case) -> "Derivation":
    return definition.derivation(build_inputs(find_op(case.op), case), Precision())


def _first_run(space: Space, declaration: Declaration, run: Callable[[Case], T]) -> dict[Case, T]:
    domains, reasons = space.domains, list[str]()
    for start in _STARTS:
        sizes = {name: domains[name].ceil(start) or domains[name].floor(start) for name in declaration.sizes}
        case = space.nearest_valid(sizes | {"values": domains["values"].clamp("normal")})
        assert case is not None
        if reasons and max(math.prod(tensor.shape(case)) for tensor in declaration.tensors.values()) > _MOST_ELEMENTS:
            continue
        try:
            return {case: run(case)}
        except Unsupported as reason:
            reasons.append(f"with {' '.join(f'{name}={size}' for name, size in sizes.items())}, {reason}")
    raise UsageError(f"{reasons[0].rstrip('.')}. If it needs certain sizes, give them in the op's where.")


def _resized(space: Space, base: Case, name: str) -> Iterator[Case]:
    domain = space.domains[name]
    sizes = domain.ceil(2 * base[name]), domain.floor(base[name] // 2), domain.ceil(base[name] + 1)
    for size in dict.fromkeys(sizes):
        if size and (case := space.nearest_valid({**base, name: size})):
            yield case


def _results(draft: Declaration, runs: Runs) -> dict[str, Tensor]:
    first = next(iter(runs.values())).results
    names = [result.name or ("out" if at == 0 else f"out{at + 1}") for at, result in enumerate(first)]
    if draft.results and not any(result.name for result in first):
        names = list(draft.results)
    if (draft.results and set(names) != set(draft.results)) or len(names) != len(first):
        raise UsageError(f"results names {', '.join(draft.results)}, but the reference returns {len(first)}.")
    for name in names:
        if not (isinstance(name, str) and name.isidentifier()) or name in draft.arguments:
            raise UsageError(f"{name!r} cannot name a result, since a kernel could not take a buffer of that name.")
    if len({tuple(result.value.ndim for result in run.results) for run in runs.values()}) > 1:
        raise UsageError("the reference's results must have the same number and ranks in every case.")
    # A lone float32 result may only be where the reference stopped. Beside a narrower one it is deliberate.
    casts_its_results = any(result.dtype not in (FLOAT32.name, "float64") for result in first)
    results = {}
    for at, name in enumerate(names):
        shapes = {case: run.results[at].value.shape for case, run in runs.items()}
        dtypes = {run.results[at].dtype for case, run in runs.items()}
        follows_input = all(
            run.results[at].dtype in (case["dtype"], FLOAT32.name, "float64") for case, run in runs.items()
        )
        dtype = (
            None if follows_input and first[at].dtype != "int8" and "float8" not in first[at].dtype else first[at].dtype
        )
        if casts_its_results and dtypes == {FLOAT32.name}:
            dtype = FLOAT32.name
        if dtype and len(dtypes) > 1:
            raise UsageError(f"the dtype of {name} must be the inputs', or the same in every case.")
        given = draft.results.get(name) or Tensor(_axes(draft, shapes))
        is_known = set(given.names) <= set(draft.sizes)  # or else its names are only labels
        if len(given.axes.split()) != first[at].value.ndim or (
            is_known and any(given.shape(case) != shape for case, shape in shapes.items())
        ):
            raise UsageError(f"results gives {name} the axes [{given.axes}], but it has [{_axes(draft, shapes)}].")
        results[name] = Tensor(given.axes, dtype=given.dtype or dtype)
    return {name: results[name] for name in draft.results or results}


def _axes(draft: Declaration, shapes: Mapping[Case, tuple[int, ...]]) -> str:
    """Returns the axes of a result, each named after an argument's axis that has its size in every case."""
    known = [*(axis for tensor in draft.tensors.values() for axis in tensor.axes.split()), *draft.sizes]
    known += [f"{a}*{b}" for at, a in enumerate(draft.sizes) for b in draft.sizes[at + 1 :]]
    axes: list[str] = []
    for at in range(len(next(iter(shapes.values())))):
        fitting = [axis for axis in known if all(axis_size(axis, case) == shape[at] for case, shape in shapes.items())]
        axes.append(min(fitting, key=axes.count, default=f"axis{at}"))
    return " ".join(axes)


def _cost(runs: Runs, base: Case, resized: Mapping[str, Case], sizes: list[str]) -> Cost:
    steps, terms = runs[base].work, defaultdict[tuple[int, ...], float](float)
    for at, work in enumerate(steps):
        powers = []
        for name in sizes:
            if name not in resized:
                powers.append(1)
                continue
            changed = runs[resized[name]].work
            # Where a loop runs over the axis, the steps no longer line up.
            ratio = changed[at] / work if len(changed) == len(steps) else sum(changed) / sum(steps)
            power = math.ceil(math.log(ratio, resized[name][name] / base[name]) - 0.25)
            powers.append(min(max(power, 0), _HIGHEST_POWER))
        terms[tuple(powers)] += work / math.prod(base[name] ** power for name, power in zip(sizes, powers, strict=True))
    return tuple(
        (factor, {name: power for name, power in zip(sizes, powers, strict=True) if power})
        for powers, factor in terms.items()
    )
