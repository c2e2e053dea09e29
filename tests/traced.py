"""Small inputs for a user's op."""

import itertools

from tilefuzz import strategies
from tilefuzz.core.ops import find_op
from tilefuzz.core.space import Space
from tilefuzz.strategies.sampling.stream import stream


def some_inputs(op, count, most_cost=100_000):
    space = Space.of(find_op(op))
    small = (case for case in stream(space, "tests", compiles=False) if space.op.cost(case) < most_cost)
    return map(strategies.materialise, itertools.islice(small, count))
