"""The checks that need no tolerance: rerun a case with other surroundings, and see what the result follows."""

from dataclasses import replace

import numpy as np

from tilefuzz.core.failure import Failure, Kind
from tilefuzz.core.formats import decoded
from tilefuzz.fuzz.execute import pair
from tilefuzz.fuzz.execute.executor import CALM, CallResult, Executor, Level, PreparedCase, differences
from tilefuzz.oracles.compare import describe_elements

_DEPENDENCE = {
    "dead": (Kind.READS_DEAD_MEMORY, "what dead memory holds"),
    "guard": (Kind.OUT_OF_BOUNDS, "the guards around the tensors, so the kernel reads outside them"),
    "fresh": (Kind.UNWRITTEN_OUTPUT, "what an output or scratch buffer held before the call"),
}
# No change of surroundings could explain these better.
_PLAIN_ENOUGH = (Kind.WRONG_SHAPE, Kind.OUT_OF_BOUNDS, Kind.RACE, Kind.COMPILE_ERROR)


def examine(executor: Executor, subject: PreparedCase, *, repeats: int = 1, thorough: bool = True) -> list[Failure]:
    """Every failure that a case shows. Unless `thorough`, one that passes its first call gets no other.

    Raises Unsupported if the target declines the case.
    """
    loud = executor.observe(subject)
    damage = loud.outcome.damage
    if executor.rival and executor.rival.exact and (differing := pair.mismatch(executor, loud)):
        damage = [*damage, differing]
    for _ in range(repeats - 1):
        if loud.outcome.stop:
            break
        again = executor.observe(subject)
        damage = damage or again.outcome.damage
        if again.outcome.stop:
            loud = again
        elif not executor.agree(loud, again):
            return [*damage, _unstable(loud, again)]
    if loud.failure and (loud.failure.slow_to_repeat or loud.failure.kind in _PLAIN_ENOUGH):
        return [*damage, loud.failure]
    if not (loud.failure or thorough):
        return damage
    return damage + _diagnose(executor, loud, repeats)


def glance(executor: Executor, subject: PreparedCase, sought: Failure) -> list[Failure]:
    """Looks for one failure with as few calls as can show it, which is mostly one. It may miss or misname others.

    Raises Unsupported if the target declines the case.
    """
    # Damage names the tensor that it hit, and a wrong result is wrong among zeros too.
    follows_memory = not (sought.place or sought.wrong_result)
    sort = next((sort for sort, (kind, _) in _DEPENDENCE.items() if kind is sought.kind and follows_memory), None)
    if sort is None:
        seen = executor.observe(subject, CALM)
        return [*seen.outcome.damage, *filter(None, [seen.failure])]
    alone = executor.observe(subject, replace(CALM, **{sort: Level.LOUD}))
    if alone.failure and not executor.agree(alone, calm := executor.observe(subject, CALM)):
        return [_dependence(sort, alone, calm)]
    return []


def _diagnose(executor: Executor, loud: CallResult, repeats: int) -> list[Failure]:
    subject = loud.subject
    calm = executor.observe(subject, CALM)
    causes: dict[str, CallResult] = {}
    if not executor.agree(loud, calm):
        causes = _causes(executor, loud, calm, repeats)
        if not causes:
            return [loud.outcome.stop or calm.outcome.stop or _unstable(loud, calm)]
    found = {sort: _dependence(sort, alone, calm) for sort, alone in causes.items()}
    own = calm.failure
    if own is None or "guard" in causes:
        return list(found.values())
    # Wrong even among zeros. That is a fault of its own, unless the zeros themselves went into the result.
    unpoisoned = subject.dead and subject.case["poison"] == "zeros"
    for sort in dict.fromkeys([*causes, *["dead"] * bool(unpoisoned)]) if own.wrong_result else ():
        mild = executor.observe(subject, replace(CALM, **{sort: Level.MILD}))
        if not executor.agree(mild, calm):
            found[sort] = found.get(sort) or _dependence(sort, calm, mild)
            if sort == "dead":
                found[sort] = replace(found[sort], wrong_result=True, place=own.place)
            return list(found.values())
    return [*found.values(), own]


def _causes(executor: Executor, loud: CallResult, calm: CallResult, repeats: int) -> dict[str, CallResult]:
    """The sorts of memory that change the result on their own; none if the kernel is just erratic."""
    subject = loud.subject
    sorts = ["dead"] * bool(subject.dead) + ["fresh"] + ["guard"] * executor.framework.guarded
    causes: dict[str, CallResult] = {}
    for sort in sorts:
        surroundings = replace(CALM, **{sort: Level.LOUD})
        alone = executor.observe(subject, surroundings)
        if executor.agree(alone, calm):
            continue
        for _ in range(min(repeats - 1, 4)):
            if not executor.agree(executor.observe(subject, CALM), calm):
                return {}
            if not executor.agree(executor.observe(subject, surroundings), alone):
                return {}
        causes[sort] = alone
        if executor.agree(alone, loud):
            return causes
    return causes if causes and executor.agree(executor.observe(subject), loud) else {}


def _dependence(sort: str, alone: CallResult, calm: CallResult) -> Failure:
    kind, what = _DEPENDENCE[sort]
    shown = alone.failure or _change(alone, calm, "with zeros there")
    cause = f"the result depends on {what}" + (f"; {shown.cause}" if shown.cause else "")
    return replace(shown, kind=kind, place="", cause=cause, wrong_result=False)


def _unstable(a: CallResult, b: CallResult) -> Failure:
    cause = "the same inputs gave different results. If that is by design, declare atomics=True"
    if a.failure or b.failure:
        cause = "the same inputs gave different results, at least one of them wrong"
    return replace(_change(a, b, "on another call"), kind=Kind.NONDETERMINISTIC, place="", cause=cause)


def _change(a: CallResult, b: CallResult, when: str) -> Failure:
    """Where two observations differ."""
    subject = a.subject
    for name, first in a.outcome.outputs.items():
        second = b.outcome.outputs.get(name)
        if second is None or first.shape != second.shape or subject.judge.misshapen(name, first):
            continue
        if (differ := differences(first, second)).any():
            index = np.unravel_index(differ.argmax(), differ.shape)
            where = describe_elements(name, subject.judge.op.axes(name, subject.case.optional), differ)
            worst = f"got {decoded(first)[index]:.9g}, but {decoded(second)[index]:.9g} {when}"
            return Failure(Kind.NONDETERMINISTIC, where=where, worst=worst, index=tuple(map(int, index)))
    other = a.failure or b.failure
    return Failure(Kind.NONDETERMINISTIC, worst=other.cause if other else "the results differ in dtype")
