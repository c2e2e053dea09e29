"""The rules for a failure as a case first showed it. They decide whether it only repeats a finding."""

from tilefuzz.core.failure import Kind
from tilefuzz.core.field import Role
from tilefuzz.fuzz.triage.dedup.comparison import Comparison, Decision, different, has_the_sizes_of, same
from tilefuzz.fuzz.triage.dedup.projection import by_projection
from tilefuzz.fuzz.triage.dedup.symptoms import difference, same_symptom, symptom_text
from tilefuzz.fuzz.triage.experiments import PLAIN

# For these, the line that raised or the tensor that was written says which bug it is.
_KNOWN_BY_PLACE = {
    Kind.EXCEPTION, Kind.INPUT_MODIFIED, Kind.OUT_OF_BOUNDS, Kind.WRONG_SHAPE, Kind.RACE, Kind.COMPILE_ERROR,
    Kind.MISMATCH,
}  # fmt: skip
_RECENT_SHAPES = 8


def unrelated_outputs(comparison: Comparison) -> Decision | None:
    known, new = comparison.known.failure, comparison.new.failure
    return None if comparison.space.op.are_related(known.output, new.output) else different(difference(known, new))


def needs_earlier_calls(comparison: Comparison) -> Decision | None:
    known, new = comparison.known, comparison.new
    if not (known.steps.before or new.steps.before):
        return None
    if not (known.steps.before and new.steps.before):
        return different("only one of the two is known to need earlier calls")
    return same("both show only after earlier calls")


def other_symptom(comparison: Comparison) -> Decision | None:
    known, new = comparison.known.failure, comparison.new.failure
    return None if same_symptom(known, new) else different(difference(known, new))


def used_to_pass(comparison: Comparison) -> Decision | None:
    """Keeps a mark from covering the neighbours and the outputs that were right when its finding was saved."""
    known, case, output = comparison.known, comparison.new.case, comparison.new.failure.output
    if output in known.newly_wrong_outputs:
        return different(f"{output} was right on the finding's case when that was saved")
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
    return same(f"both have the symptom {symptom_text(failure)}")


def never_shrunk(comparison: Comparison) -> Decision | None:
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
    unrelated_outputs,
    needs_earlier_calls,
    other_symptom,
    used_to_pass,
    precision_finding,
    same_place,
    never_shrunk,
    flaky_finding,
    experiment,
)
