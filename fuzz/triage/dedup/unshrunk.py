"""The rules for a failure as a case first showed it. They decide whether it only repeats a finding."""

from tilefuzz.core.failure import Kind
from tilefuzz.core.field import Role
from tilefuzz.fuzz.triage.dedup.comparison import Comparison, Decision, different, has_the_sizes_of, same
from tilefuzz.fuzz.triage.dedup.projection import by_projection
from tilefuzz.fuzz.triage.dedup.symptoms import same_symptom
from tilefuzz.fuzz.triage.experiments import PLAIN

# For these, the line that raised or the tensor that was written says which bug it is.
_KNOWN_BY_PLACE = {
    Kind.EXCEPTION, Kind.INPUT_MODIFIED, Kind.OUT_OF_BOUNDS, Kind.WRONG_SHAPE, Kind.RACE, Kind.COMPILE_ERROR,
    Kind.MISMATCH,
}  # fmt: skip
_RECENT_SHAPES = 8


def needs_earlier_calls(comparison: Comparison) -> Decision | None:
    known, new = comparison.known, comparison.new
    if not (known.steps.before or new.steps.before):
        return None
    if not (known.steps.before and new.steps.before):
        return different("only one of the two is known to need earlier calls")
    if known.failure.output and new.failure.output and known.failure.output != new.failure.output:
        return different(f"it is {new.failure.output} that is wrong, not {known.failure.output}")
    return same("both show only after earlier calls")


def other_symptom(comparison: Comparison) -> Decision | None:
    if same_symptom(comparison.known.failure, comparison.new.failure):
        return None
    return different("its kind, its output or its place is another")


def used_to_pass(comparison: Comparison) -> Decision | None:
    known, case = comparison.known, comparison.new.case
    for neighbour in known.newly_failing:
        if all(case[name] == neighbour[name] for name in known.neighbours.relevant):
            return different("such a case passed when the finding was saved")
    return None


def precision_finding(comparison: Comparison) -> Decision | None:
    if comparison.known.failure.kind is not Kind.PRECISION:
        return None
    if comparison.new.failure.kind is Kind.PRECISION:
        return same("weaker arithmetic would explain both")
    return different("weaker arithmetic would not explain it")


def same_place(comparison: Comparison) -> Decision | None:
    failure = comparison.known.failure
    if failure.kind not in _KNOWN_BY_PLACE:
        return None
    return same(f"both are {failure.kind} at {failure.place or failure.output or 'the same place'}")


def never_studied(comparison: Comparison) -> Decision | None:
    if comparison.known.neighbours.is_complete:
        return None
    return same("it has the same symptom, and the finding was not shrunk far enough to tell them apart")


def flaky_finding(comparison: Comparison) -> Decision | None:
    """Experiments on a flaky kernel would prove nothing, so only the sizes can speak."""
    if comparison.known.steps == PLAIN:
        return None
    if has_the_sizes_of(comparison.space, comparison.new.case, comparison.known):
        return same("the finding is flaky, and this case has the sizes that it needs")
    return different("the finding is flaky, and this case lacks the sizes that it needs")


def experiment(comparison: Comparison) -> Decision:
    """Where each new shape costs a compilation, one experiment serves a whole run of cases with the same shapes."""
    space, new, recent = comparison.space, comparison.new, comparison.known.recent_repeats
    if not (new.shapes and comparison.experiments.executor.runner.compiles):
        return by_projection(comparison)
    key = new.shapes, [new.case[name] for name in space.named(Role.SETTING)], new.failure.kind, new.failure.non_finite
    if key in recent:
        return same("a case with the same shapes and settings has just repeated it")
    decision = by_projection(comparison)
    if decision:
        recent[:] = [*recent[1 - _RECENT_SHAPES :], key]
    return decision


RULES = (
    needs_earlier_calls,
    other_symptom,
    used_to_pass,
    precision_finding,
    same_place,
    never_studied,
    flaky_finding,
    experiment,
)
