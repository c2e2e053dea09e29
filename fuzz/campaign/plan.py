"""What a campaign is to do."""

from dataclasses import dataclass, field
from typing import Any

from tilefuzz.core.domain import Domain
from tilefuzz.core.errors import UsageError
from tilefuzz.core.ops import OPS
from tilefuzz.core.space import Space
from tilefuzz.fuzz.execute import pair
from tilefuzz.fuzz.execute.hosts import Selected
from tilefuzz.targets.runner import Limits

Where = dict[str, Any]


@dataclass(frozen=True)
class Side:
    selected: Selected
    space: Space
    forced: dict[str, Domain]
    against: str  # the other kernel of a pair


@dataclass(frozen=True)
class Task:
    """One target, or two that get the same cases."""

    sides: list[Side]
    skipped: str = ""


@dataclass(frozen=True)
class Plan:
    tasks: list[Task]
    seed: int | str
    seconds: float | None
    cases: int | None
    limits: Limits = field(default_factory=Limits)
    exact: bool = False  # whether the two kernels of a pair must agree in every bit


def task_for(chosen: list[Selected], where: Where, force: Where, skipped: str | None = None) -> Task:
    spaces = [each.spec.space for each in chosen]
    try:
        spaces = [each.where(_own(each, force)).where(_own(each, where), narrow=True) for each in spaces]
        if len(spaces) == 2:
            spaces = [pair.common_space(*spaces), pair.common_space(*reversed(spaces))]
    except UsageError as error:
        skipped = skipped or str(error)
    sides = []
    for selected, space in zip(chosen, spaces, strict=True):
        against = "".join(each.spec.name for each in chosen if each is not selected)
        sides.append(Side(selected, space, {name: space.domains[name] for name in _own(space, force)}, against))
    return Task(sides, skipped or "")


def _own(space: Space, domains: Where) -> Where:
    """The options for the fields that this target has. A pasted list of lengths stands for its items."""
    own = {name: values for name, values in domains.items() if name in space.fields}
    for name, values in own.items():
        if name not in space.knobs and isinstance(values, list):
            own[name] = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return own


def every_space() -> list[Space]:
    return [Space.of(op, op.optional) for op in OPS.values()]


def check_on_some_space(spaces: list[Space], domains: Where) -> None:
    """A field or value that no space knows is a typo. One that only some know applies to those."""
    for name, values in domains.items():
        errors = []
        for space in sorted(spaces, key=lambda space: name not in space.fields):
            try:
                space.field(name).domain(_own(space, {name: values})[name])
                break
            except UsageError as error:
                errors.append(error)
        else:
            raise errors[0]
