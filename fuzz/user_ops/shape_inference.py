"""Learns what a declaration leaves unsaid, by running the reference on a few small cases.

The sizes change one at a time, which shows the axes of each result and how the work of each step grows.
"""

import contextlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar

from tilefuzz.core.axes import Sizes, axis_size
from tilefuzz.core.case import Case
from tilefuzz.core.declaration import Declaration
from tilefuzz.core.domain import Domain
from tilefuzz.core.errors import Unsupported, UsageError, unknown
from tilefuzz.core.formats import FLOAT32, WIDE_FLOATS
from tilefuzz.core.op import Op
from tilefuzz.core.ops import find_op
from tilefuzz.core.ops.declared import declared_op
from tilefuzz.core.precision import Precision
from tilefuzz.core.space import Space
from tilefuzz.core.tensor import Tensor
from tilefuzz.fuzz.user_ops.definitions import TracedReference, UserDefinition, named_results, returned_besides
from tilefuzz.fuzz.user_ops.frameworks import likely_frameworks
from tilefuzz.oracles.tracing.reference import Trace
from tilefuzz.strategies.inputs import build_inputs

T = TypeVar("T")
Runs = dict[Case, Trace]
Cost = tuple[tuple[float, Mapping[str, int]], ...]

# A reference that splits an axis into pairs, heads or groups takes one of these.
_STARTS = (4, 6, 16, 32, 128, 1)
_MOST_ELEMENTS = 2**22
_COST_PER_ELEMENT = 8
_HIGHEST_POWER = 3  # beyond it, the values decided the size of a step


def resolved_op(
    draft: Declaration, definition: UserDefinition, updated: Collection[str] = (), start: Sizes | None = None
) -> Op:
    """Returns the op, with the results, the cost and the dead memory that running its definition shows.

    Args:
        updated: the arguments that are results if the reference changes them, besides those that are anyway.
        start: sizes that the reference is known to take.
    """
    space = Space.of(declared_op(draft, definition))
    if not isinstance(definition, TracedReference):
        for name in {name for tensor in draft.results.values() for name in tensor.names} - set(draft.sizes):
            raise unknown("axis of a result", name, draft.sizes)
        _first_run(
            space, draft, lambda case: definition.answers(build_inputs(space.op, case), Precision(), None), start
        )
        tensors = [*draft.tensors.values(), *draft.results.values()]
        declaration = replace(draft, cost=tuple(_elements(tensor) for tensor in tensors))
        return declared_op(declaration, replace(definition, declaration=declaration))
    definition, runs = _in_its_framework(space, definition, start)
    (base,) = runs
    resized = {}
    for name in draft.sizes:
        for case in _resized(space, base, name):
            with contextlib.suppress(Unsupported):
                runs[case], resized[name] = _run(definition, case), case
                break
    # Every branch that a scalar opens is tried now, so that an operation without a bound is named at once.
    for name in space.structure:
        if name in draft.sizes:
            continue
        for value in list(space.domains[name].named)[:8]:
            if (other := space.nearest_valid({**base, name: value})) and other not in runs:
                with contextlib.suppress(Unsupported):
                    runs[other] = _run(definition, other)
    indexes = any(tensor.below or isinstance(tensor.high, str) for tensor in draft.tensors.values())
    declaration = replace(
        draft,
        where={**_whole_multiples(space, definition, base), **draft.where},
        results=_results(draft, runs, draft.arguments if definition.is_example else updated),
        cost=_cost(runs, base, resized, draft.sizes),
        has_dead_memory=indexes
        or any(
            run.dead_memory([*run.updated.values(), *(result for _, result in run.returned)]) for run in runs.values()
        ),
    )
    definition = replace(definition, declaration=declaration)
    if any(isinstance(assumption.error, UsageError) for assumption in runs[base].graph.assumptions):
        with contextlib.suppress(Unsupported):
            definition.answers(build_inputs(space.op, base), Precision(), None)
    return declared_op(declaration, definition)


def _in_its_framework(space: Space, definition: TracedReference, start: Sizes | None) -> tuple[TracedReference, Runs]:
    """Returns the definition in the first framework in which it runs, and that run."""
    errors = []
    for framework in [definition.framework] if definition.is_example else likely_frameworks(definition.function):
        candidate = replace(definition, framework=framework)
        try:
            return candidate, _first_run(space, definition.declaration, partial(_run, candidate), start)
        except _NeverRan as error:
            errors.append(error)
        except UsageError:
            if not errors:
                raise
    raise errors[0]


def _whole_multiples(space: Space, definition: TracedReference, base: Case) -> dict[str, Domain]:
    """Returns the domain of each axis that is divided, as in "k//2", if the reference takes no remainder."""
    domains: dict[str, Domain] = {}
    for name, divisor in re.findall(r"\b([A-Za-z_]\w*)//(\d+)", " ".join(definition.declaration.formulas)):
        if (uneven := space.nearest_valid({**base, name: base[name] + 1})) and uneven[name] % int(divisor):
            try:
                _run(definition, uneven)
            except Unsupported:
                step = math.lcm(int(divisor), domains.get(name, Domain((), [1])).numbers[0])
                domains[name] = Domain.of(range(step, space.domains[name].numbers[-1] + 1, step))
    return domains


def _elements(tensor: Tensor) -> tuple[float, dict[str, int]]:
    at_one = math.prod(tensor.shape(dict.fromkeys(tensor.names, 1)))
    return _COST_PER_ELEMENT * at_one, dict(Counter(Tensor(tensor.axes).names))


def _run(definition: TracedReference, case: Case) -> Trace:
    return definition.trace(build_inputs(find_op(case.op), case))


class _NeverRan(UsageError):
    """The reference raised at every size that was tried."""


def _first_run(space: Space, declaration: Declaration, run: Callable[[Case], T], start: Sizes | None) -> dict[Case, T]:
    domains, reasons = space.domains, list[str]()
    uniform = (
        {name: domains[name].ceil(size) or domains[name].floor(size) for name in declaration.sizes} for size in _STARTS
    )
    for sizes in [start, {name: domains[name][0] for name in start}] if start else uniform:
        case = space.nearest_valid({**sizes, "values": domains["values"].clamp("normal")})
        assert case is not None
        if reasons and max(math.prod(tensor.shape(case)) for tensor in declaration.tensors.values()) > _MOST_ELEMENTS:
            continue
        try:
            return {case: run(case)}
        except Unsupported as reason:
            reasons.append(f"with {' '.join(f'{name}={size}' for name, size in sizes.items())}, {reason}")
    hint = "" if start else " If it needs certain sizes, give them in the op's where."
    raise _NeverRan(f"{reasons[0].rstrip('.')}.{hint}")


def _resized(space: Space, base: Case, name: str) -> Iterator[Case]:
    domain = space.domains[name]
    sizes = domain.ceil(2 * base[name]), domain.floor(base[name] // 2), domain.ceil(base[name] + 1)
    for size in dict.fromkeys(sizes):
        if size and (case := space.nearest_valid({**base, name: size})) and case[name] != base[name]:
            yield case


def _result_names(draft: Declaration, runs: Runs, updated: Collection[str]) -> tuple[list[str], list[str]]:
    """Returns the names of all results, and of those that are arguments, updated in place."""
    first = next(iter(runs.values()))
    changed = {name for run in runs.values() for name in run.updated}
    named = {*draft.results, *(name for name, _ in first.returned)}
    # A reference that returns something may have used an argument as scratch.
    in_place = [
        name for name in draft.tensors if name in named or (name in changed and (name in updated or not first.returned))
    ]
    if not (first.returned or in_place):
        raise UsageError("the reference must return a tensor, or a tuple or dict of them, or change an argument.")
    returned = returned_besides(first, in_place)
    unused = (name for name in ("out", *(f"out{at}" for at in range(2, 1000))) if name not in draft.arguments)
    names = [name or default for (name, _), default in zip(returned, unused, strict=False)]
    declared = [name for name in draft.results if name not in in_place]
    if declared and not any(name for name, _ in returned):
        names = declared
    if (draft.results and set(names) != set(declared)) or len(names) != len(returned):
        raise UsageError(f"results names {', '.join(draft.results)}, but the reference returns {len(first.returned)}.")
    for name in names:
        if not (isinstance(name, str) and name.isidentifier()) or name in draft.arguments:
            raise UsageError(f"{name!r} cannot name a result, since a kernel could not take a buffer of that name.")
    return (declared or names) + in_place, in_place


def _results(draft: Declaration, runs: Runs, updated: Collection[str]) -> dict[str, Tensor]:
    names, in_place = _result_names(draft, runs, updated)
    found = {case: named_results(run, names, in_place) for case, run in runs.items()}
    first = next(iter(found.values()))
    # A lone float32 result may only be where the reference stopped. Beside a narrower one it is deliberate.
    casts_its_results = any(result.dtype not in (FLOAT32.name, "float64") for result in first.values())
    results = {}
    for name in names:
        shapes = {case: own[name].traced.shape for case, own in found.items()}
        dtypes = {case: own[name].dtype for case, own in found.items()}
        if name in in_place:
            results[name] = Tensor(draft.tensors[name].axes, dtype=draft.tensors[name].dtype)
            continue
        if len(set(map(len, shapes.values()))) > 1:
            raise UsageError("the reference's results must have the same number and ranks in every case.")
        follows_input = all(dtype in (case["dtype"], FLOAT32.name, "float64") for case, dtype in dtypes.items())
        dtype = None if follows_input and first[name].dtype in (*WIDE_FLOATS, "float64") else first[name].dtype
        if casts_its_results and set(dtypes.values()) == {FLOAT32.name}:
            dtype = FLOAT32.name
        if dtype and len(set(dtypes.values())) > 1:
            raise UsageError(f"the dtype of {name} must be the inputs', or the same in every case.")
        given = draft.results.get(name) or Tensor(_axes(draft, shapes))
        is_known = set(given.names) <= set(draft.sizes)  # or else its names are only labels
        if max(len(given.axes.split()), 1) != max(first[name].traced.ndim, 1) or (
            is_known and any((given.shape(case) or (1,)) != (shape or (1,)) for case, shape in shapes.items())
        ):
            raise UsageError(f"results gives {name} the axes [{given.axes}], but it has [{_axes(draft, shapes)}].")
        results[name] = Tensor(given.axes if first[name].traced.ndim else "", dtype=given.dtype or dtype)
    return results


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
    steps, terms = runs[base].graph.work, defaultdict[tuple[int, ...], float](float)
    for at, work in enumerate(steps):
        powers = []
        for name in sizes:
            if name not in resized:
                powers.append(1)
                continue
            changed = runs[resized[name]].graph.work
            # Where a loop runs over the axis, the steps no longer line up.
            lines_up = len(changed) == len(steps)
            ratio = changed[at] / work if lines_up else sum(changed) / sum(steps)
            power = math.log(ratio, resized[name][name] / base[name])
            powers.append(min(max(math.ceil(power - 0.25), int(power > 0.001)), _HIGHEST_POWER))
        terms[tuple(powers)] += work / math.prod(base[name] ** power for name, power in zip(sizes, powers, strict=True))
    return tuple(
        (factor, {name: power for name, power in zip(sizes, powers, strict=True) if power})
        for powers, factor in terms.items()
    )
