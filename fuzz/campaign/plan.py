"""What a campaign is to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tilefuzz.core.budget import DEFAULT_BUDGET, Budget
from tilefuzz.core.domain import Domain
from tilefuzz.core.errors import UsageError
from tilefuzz.core.ops import OPS
from tilefuzz.core.space import Space
from tilefuzz.fuzz.execute import pair
from tilefuzz.fuzz.execute.hosts import Selected
from tilefuzz.fuzz.reporting.results import FEWEST_CASES
from tilefuzz.targets.runner import Limits
from tilefuzz.targets.spec import Spec

Where = dict[str, Any]


@dataclass(frozen=True)
class Side:
    """One target of a task."""

    selected: Selected
    space: Space
    forced: dict[str, Domain]  # the domains that --force-where replaced
    against: str  # the other kernel of a pair


@dataclass(frozen=True)
class Task:
    """One target, or two that get the same cases."""

    sides: list[Side]
    skipped: str = ""  # why it cannot run


@dataclass(frozen=True)
class Plan:
    tasks: list[Task]
    seed: int | str
    seconds: float | None
    cases: int | None
    limits: Limits = field(default_factory=Limits)
    exact: bool = False  # whether the two kernels of a pair must agree in every bit
    environment: Mapping[str, str] = field(default_factory=dict)  # added to that of the hosts of forked jobs
    fewest_cases: int = FEWEST_CASES  # for a target to be called ok, unless `cases` asks for fewer


def narrowed_space(spec: Spec, where: Where, force: Where) -> Space:
    """Returns a target's space under --force-where and --where. Raises UsageError if no case is left."""
    return spec.space.where(_for_space(spec.space, force)).where(_for_space(spec.space, where), narrow=True)


def task_for(chosen: list[Selected], where: Where, force: Where, budget: Budget = DEFAULT_BUDGET) -> Task:
    """Returns the task for one target or a pair. It is skipped if they leave no case that the budget can afford."""
    skipped = ""
    try:
        spaces = [narrowed_space(selected.spec, where, force) for selected in chosen]
        spaces = [space.within(budget) for space in (pair.common_spaces(*spaces) if len(spaces) == 2 else spaces)]
    except UsageError as error:
        spaces, skipped = [selected.spec.space for selected in chosen], str(error)
    sides = []
    for selected, space in zip(chosen, spaces, strict=True):
        against = next((other.spec.name for other in chosen if other is not selected), "")
        sides.append(Side(selected, space, {name: space.domains[name] for name in _for_space(space, force)}, against))
    return Task(sides, skipped)


def _for_space(space: Space, domains: Where) -> Where:
    """Returns the options for the fields that this space has. A pasted list of lengths stands for its items."""
    own = {name: values for name, values in domains.items() if name in space.fields}
    for name, values in own.items():
        if name not in space.knobs and isinstance(values, list):
            own[name] = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return own


def builtin_spaces() -> list[Space]:
    return [Space.of(op, op.optional) for op in OPS.values()]


def check_on_some_space(spaces: list[Space], domains: Where) -> None:
    """Raises UsageError for a field or value that no space knows, which is a typo. One that some know is for those."""
    for name, values in domains.items():
        errors = []
        for space in sorted(spaces, key=lambda space: name not in space.fields):
            try:
                space.field(name).domain(_for_space(space, {name: values})[name])
                break
            except UsageError as error:
                errors.append(error)
        else:
            raise errors[0]
