"""Draws cases from Hypothesis outside any test. This is the only module that uses its private API."""

import contextlib
from collections.abc import Iterator
from typing import Any

from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers

from tilefuzz.core.case import Case
from tilefuzz.core.space import Space
from tilefuzz.strategies.sampling.cases import pick_case
from tilefuzz.strategies.sampling.sizes import picks_from

# How many fields Hypothesis draws in one go, which takes about as long as a call of a kernel.
_FIELDS_IN_A_DRAW = 192


class _Enough(BaseException):
    """Ends the drawing. It is not an Exception, which Hypothesis would take for a failure to shrink."""


@contextlib.contextmanager
def _without_literals() -> Iterator[None]:
    """Stops Hypothesis from mixing in literals from whichever modules are imported. It has no setting for that.

    The same seed would otherwise give other cases in another process.
    """
    provider: Any = providers.HypothesisProvider
    usual = getattr(provider, "_maybe_draw_constant", None)
    provider._maybe_draw_constant = lambda *_, **__: None
    try:
        yield
    finally:
        provider._maybe_draw_constant = usual


def draw_cases(space: Space, draw_seed: int) -> list[Case]:
    """Returns a few dozen cases, which follow from the seed alone."""
    # They are all drawn inside one Hypothesis example. Separate examples would be
    # mutations of each other, and the first tenth of them minimal, which wastes a campaign's time.
    drawn: list[Case] = []

    @seed(draw_seed)
    @settings(
        max_examples=9, database=None, deadline=None, phases=[Phase.generate], verbosity=Verbosity.quiet,
        suppress_health_check=list(HealthCheck),
    )  # fmt: skip
    @given(st.integers(0, 63), st.data())
    def collect(nonzero: int, data: st.DataObject) -> None:
        # `data.draw` would also check and print each value, which takes longer than drawing it.
        pick = picks_from(data.conjecture_data.draw)
        if nonzero:  # the first example is always all zeros
            while len(drawn) * len(space.fields) < _FIELDS_IN_A_DRAW:
                drawn.append(pick_case(pick, space))
            raise _Enough

    with contextlib.suppress(_Enough), _without_literals():
        collect()
    return drawn
