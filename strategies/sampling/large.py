"""Cases far past the budget's ceiling: production sizes, and tensors past 2³¹ elements."""

import math
import random
from collections.abc import Iterator
from itertools import cycle, islice, product
from typing import Any

from tilefuzz.core.case import Case, OptionalCase
from tilefuzz.core.field import Role
from tilefuzz.core.op import EXAMPLE
from tilefuzz.core.recipes import Trait
from tilefuzz.core.space import Space
from tilefuzz.strategies.sampling.cases import with_sizes
from tilefuzz.strategies.sampling.mutate import small_case

_PRODUCTION_LENGTH = 8192
# Each production case costs this many times the last, which has shown how long it will take.
_GROWTH = 4
# With entries this large, fewer than 65,536 hold 2³¹ elements, so the launch's grid is not what gives out.
_ENTRY = 2**15 + 2**10
# Positions in `LargeIndex.strides`: twice past int32, and then past uint32.
_MARKS_TRIED = (0, 0, 1)


def _start(space: Space, rng: random.Random) -> Case:
    """Returns a small case in which reading any wrong element shows."""
    case = small_case(space, rng)
    recipes = space.recipes(Trait.TYPICAL) or space.recipes(Trait.DISTINCT) or space.recipes()
    return space.with_values(case, rng.choice(recipes)) or case


def _optional(case: Case) -> OptionalCase:
    return OptionalCase(case.op, case, case.optional)


def huge_cases(space: Space, rng: random.Random) -> Iterator[Case]:
    """Yields cases for each large index that the space has unlisted."""
    unlisted = space.domains[space.strides_field].unlisted
    for mark, growth in product(_MARKS_TRIED, space.op.large_indices):
        if growth.strides[mark] not in unlisted:
            continue
        narrowest = {space.dtype_field: space.domains[space.dtype_field][0]}
        case = space.nearest_valid({**_start(space, rng), **narrowest, space.strides_field: growth.strides[mark]})
        for name in growth.sizes if case else ():
            assert case is not None
            others = math.prod(case[other] for other in growth.sizes if other != name)
            size = space.domains[name].ceil(_ENTRY // max(others, 1)) or space.domains[name].numbers[-1]
            while size > case[name]:
                sizes = {other: case[other] for other in growth.sizes} | {name: size}
                larger = with_sizes(space, case, sizes, space.budget.large)
                case = larger if larger and space.op.cost(larger) <= space.budget.ceiling / 4 else case
                size = space.domains[name].clamp(size // 2)
        if case:
            yield _optional(case)


def production_cases(space: Space, rng: random.Random) -> Iterator[Case]:
    """Yields ever larger cases, with a model's sizes and several long axes at once. Then comes the user's example."""
    op, small = space.op, _start(space, rng)
    axes = [name for name, field in space.fields.items() if field.is_long and field.role is Role.SHAPE]
    values: dict[str, Any] = {
        **small,
        **({space.batch_field: min(small[space.batch_field], 2)} if space.batch_field else {}),
    }
    for name, field in space.fields.items():
        if field.popular and field.role is Role.SHAPE and name not in (*axes, space.batch_field):
            values[name] = rng.choice(field.popular)
    if len(axes) > 2 and rng.random() < 0.5:  # the others get much further while one stays short
        axes.remove(rng.choice(axes))
    lengths = {name: 1 << space.fields[name].usual.bit_length() for name in axes}
    weights = {name: space.fields[name].usual * rng.uniform(1, 4) for name in axes}
    cases: list[Case] = []
    while axes := [name for name in axes if lengths[name] < min(_PRODUCTION_LENGTH, space.domains[name].numbers[-1])]:
        name = min(axes, key=lambda name: lengths[name] / weights[name])
        # Half of the cases have powers of two, since kernels have fast paths for those.
        tail = rng.choice((0, 0, 1, rng.randrange(-64, 64)))
        sizes = {name: size + tail * (size > 128) for name, size in (lengths | {name: 2 * lengths[name]}).items()}
        larger = space.nearest_valid(_resized(space, values, sizes))
        if larger is None or space.budget.problem(op, larger):
            axes.remove(name)
            continue
        lengths[name] *= 2
        cases.append(larger)
    last_cost = space.budget.ceiling / 2
    for case in cases:
        if op.cost(case) >= _GROWTH * last_cost or (case is cases[-1] and op.cost(case) > 1.5 * last_cost):
            last_cost = op.cost(case)
            yield _optional(space.with_values(case, seed=rng.choice(space.seeds)) or case)
    example = space.changed(small, op.presets[EXAMPLE]) if EXAMPLE in op.presets else None
    if example and op.cost(example) > space.budget.ceiling and not space.budget.problem(op, example):
        yield _optional(example)


def _resized(space: Space, values: dict[str, Any], sizes: dict[str, int]) -> dict[str, Any]:
    """Returns the values with these sizes, for every sequence, and with each list of parts scaled to its new total."""
    resized = values | {
        name: [size] * len(values[name]) if space.fields[name].per else size for name, size in sizes.items()
    }
    for name, field in space.fields.items():
        if field.per and field.within:
            shares = list(islice(cycle(values[name]), values[str(field.per)]))
            resized[name] = [share * resized[field.within] // max(sum(shares), 1) for share in shares]
    return resized
