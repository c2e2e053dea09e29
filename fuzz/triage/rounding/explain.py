"""Decides whether a kernel's small errors come from rounding, and finds the least change that covers them."""

import time
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, product

import numpy as np

from tilefuzz.core.case import Case
from tilefuzz.core.precision import Precision
from tilefuzz.core.recipes import Trait
from tilefuzz.fuzz.triage.experiments import Experiments
from tilefuzz.fuzz.triage.failing_case import FailingCase
from tilefuzz.fuzz.triage.rounding.changes import SUMS, Change, all_changes, slack_used, ulps_changes
from tilefuzz.fuzz.triage.rounding.evidence import (
    Group,
    drawn_cases,
    reference_fails_too,
    small_cases,
    with_long_sums,
    with_other_values,
)
from tilefuzz.fuzz.triage.rounding.logic_bugs import beyond_rounding, steady_error, with_short_sums
from tilefuzz.fuzz.triage.rounding.pattern import Pattern, Sample

# A change is tested in this many rounds, each on this many of the cases closest to refuting it, with this many seeds.
_ROUNDS, _CLOSEST, _SEEDS = 3, 4, 10
# After this long, a change is tested on no further cases.
_SECONDS = 3.0
_ENOUGH = 3
_MOST_KEPT = 64
_NARROW_SUMS = [{"accumulator": "float16"}, {"accumulator": "bfloat16"}]
# Errors that use less of the slack than this are far smaller than that rounding would make them.
_LEAST_SLACK_USED = 1 / 256
_PLAINER = {"scores": "operands", "partials": "accumulator"}  # where an op has no scores, or no splits


@dataclass(frozen=True)
class Explanation:
    """Weak arithmetic that explains a kernel's errors.

    Attributes:
        change: to the arithmetic that they were judged by, which gives `precision`.
        samples: the errors that show it.
        hidden: a steady error that the change would cover too, though a logic bug causes it.
    """

    change: Change
    precision: Precision
    samples: list[Sample]
    hidden: Sample | None


class Explainer:
    """Explains the errors of one target. Cases that it has run serve each later question too.

    Call it only while the experiments judge by the declared arithmetic.
    """

    def __init__(self, experiments: Experiments) -> None:
        self._experiments, self._space = experiments, experiments.space
        self.precision = experiments.executor.runner.precision
        self._shown: list[Sample] = []  # errors that are put down to rounding
        self._seeds = count(1000)
        self._is_rounding: dict[Sample, bool] = {}

    @cached_property
    def _small(self) -> Group:
        return Group.of(self._experiments, small_cases(self._space)).with_patterns()

    @cached_property
    def _drawn(self) -> Group:
        return Group.of(self._experiments, drawn_cases(self._experiments.executor)).with_patterns()

    def explain(self, case: Case) -> Explanation | None:
        """Returns the weak arithmetic that the kernel shows, on this case or on others, if there is evidence of any."""
        if self._experiments.is_out_of_time:
            return None
        own = Group.of(self._experiments, [case]).samples
        if own and all(sample.pattern is Pattern.STEADY and self._has_gross_errors(sample) for sample in own):
            return None
        near = Group.of(self._experiments, with_other_values(self._space, case)).with_patterns()
        groups = [near, self._small, self._drawn]
        samples = [sample for group in groups for sample in group.samples]
        shown = [sample for group in self._showing_rounding(groups) for sample in group.examined]
        shown = self._shown + [sample for sample in shown if sample.pattern in (Pattern.ERRATIC, Pattern.MARGINAL)]
        if shown:
            if not self._shown:
                cheapest = min((sample.case for sample in shown), key=self._space.op.cost)
                samples += Group.of(self._experiments, with_long_sums(self._space, cheapest)).samples
            self._shown = list(dict.fromkeys(shown))[:_MOST_KEPT]
            return self._least_change(self._shown, near.samples[:1] + samples)
        return self._crude_function(samples)

    def _showing_rounding(self, groups: list[Group]) -> list[Group]:
        overall = sum((group.patterns for group in groups), Counter[Pattern]())
        is_only_slight = not any(group.beyond for group in groups) and 4 * overall[Pattern.STEADY] < overall.total()
        if is_only_slight and (overall[Pattern.ERRATIC] or overall[Pattern.MARGINAL] > overall[Pattern.ISOLATED]):
            return groups
        # With a logic bug besides, rounding has to stand out in one group.
        return [group for group in groups if self._is_erratic(group) or self._is_marginal(group)]

    def _is_erratic(self, group: Group) -> bool:
        """Whether most errors jump about, and not only on values near those that ruin the result.

        An unstable formula gives such errors too, but no format would cover it.
        """
        space = self._space
        by_recipe = {
            sample.case[space.recipe_field]: sample for sample in group.examined if sample.pattern is Pattern.ERRATIC
        }
        if group.patterns[Pattern.ERRATIC] < max(_ENOUGH, group.patterns.total() / 2):
            return False
        if by_recipe.keys() & set(space.recipes(Trait.TYPICAL)):
            return True
        return sum(not self._is_ever_ruined(sample.case) for sample in by_recipe.values()) > 1

    def _is_ever_ruined(self, case: Case) -> bool:
        """Whether a case's shapes and recipe, with any dtype or seed, give an error that no rounding could."""
        space = self._space
        contents = product(space.seeds[: 2 * _ENOUGH], space.domains[space.dtype_field])
        cases = (space.with_values({**case, space.dtype_field: dtype}, seed=seed) for seed, dtype in contents)
        return Group.of(self._experiments, cases).beyond > 0

    def _is_marginal(self, group: Group) -> bool:
        """Whether errors stop near their bounds on all values, as those of a logic bug would not."""
        slight = group.patterns[Pattern.MARGINAL] + group.patterns[Pattern.ERRATIC]
        if group.finite_beyond or 4 * slight < 3 * group.patterns.total() or slight < _ENOUGH:
            return False
        return (group is self._small and slight >= 2 * _ENOUGH) or reference_fails_too(group.examined)

    def _has_gross_errors(self, sample: Sample) -> bool:
        return beyond_rounding(self._experiments, FailingCase(sample.case, sample.failure)) is not None

    def _must_be_covered(self, sample: Sample) -> bool:
        """Whether an error is to be put down to rounding, so that a change which does not cover it is too small."""
        if sample not in self._is_rounding and self._experiments.is_out_of_time:
            return sample in self._shown
        if sample not in self._is_rounding:
            short = with_short_sums(self._space, sample.case)
            is_steady = sample.pattern is Pattern.STEADY and not sample.has_coarse_inputs
            self._is_rounding[sample] = (
                (not is_steady or self._is_stalled_sum(sample, short))
                and not steady_error(self._experiments, short)
                and not self._has_gross_errors(sample)
            )
        return self._is_rounding[sample]

    def _is_stalled_sum(self, sample: Sample, short: Case) -> bool:
        """Whether a steady error could be that of a narrow sum, and goes away once the sums are short."""
        logic_errors = sum(not is_rounding for is_rounding in self._is_rounding.values())
        if logic_errors >= _ENOUGH:  # then this is more likely to be one more of those
            return False
        if short == sample.case or all(slack_used(sample, change) > 1 for change in _NARROW_SUMS):
            return False
        errors = (other.relative_error for other in Group.of(self._experiments, [short]).samples)
        return not any(error / sample.relative_error > 1 / 2 for error in errors if sample.relative_error)

    def _hidden(self, change: Change, suspects: list[Sample]) -> Sample | None:
        """Returns the error of a logic bug that would pass under a change, in the shapes of one of these samples."""
        space = self._space
        in_time = (sample for sample in dict.fromkeys(suspects) if not self._experiments.is_out_of_time)
        steady = [sample for sample in in_time if sample.pattern is Pattern.STEADY]
        for sample in sorted(steady, key=lambda sample: space.op.cost(sample.case))[: 2 * _ENOUGH]:
            case = with_short_sums(space, sample.case) if change.keys() & set(SUMS) else sample.case
            error = steady_error(self._experiments, case)
            if error and slack_used(error, change) <= 1 and not self._has_gross_errors(error):
                return error
        return None

    def _least_change(self, shown: list[Sample], samples: list[Sample]) -> Explanation | None:
        """Tries changes from the least. One that covers the errors so far is tested on more cases like the closest."""
        deadline = min(time.monotonic() + _SECONDS, self._experiments.deadline)
        examined = [sample for sample in samples if sample.is_examined]
        samples = list(dict.fromkeys([*filter(self._is_rounding.get, self._is_rounding), *shown, *samples]))
        for change in all_changes(self._space, self.precision, shown):
            used: dict[Sample, float] = {}
            for round in range(_ROUNDS + 1):
                if not self._covers(change, samples, used, shown, deadline):
                    break
                if round == _ROUNDS or time.monotonic() > deadline:
                    if explanation := self._explanation(change, shown, used, examined):
                        return explanation
                    break
                reseeded = (
                    self._space.with_values(case, seed=next(self._seeds)) for case in self._closest(used) * _SEEDS
                )
                samples += Group.of(self._experiments, reseeded, _SECONDS / _ROUNDS).samples
        return None

    def _covers(
        self, change: Change, samples: list[Sample], used: dict[Sample, float], shown: list[Sample], deadline: float
    ) -> bool:
        """Whether a change covers the samples. It notes the slack that each uses, and drops those of logic bugs."""
        for sample in [sample for sample in samples if sample not in used]:
            if sample not in (*shown, *self._is_rounding) and time.monotonic() > deadline + _SECONDS:
                continue  # the run will meet such an error again
            if (slack := slack_used(sample, change)) <= 1:
                used[sample] = slack
                continue
            samples.remove(sample)
            if self._must_be_covered(sample):
                samples.insert(0, sample)  # it is likely to refute the next change too
                return False
        return True

    def _closest(self, used: dict[Sample, float]) -> list[Case]:
        """Returns the cases that come closest to refuting a change. One for each dtype comes first."""
        ranked = [sample.case for sample in sorted(used, key=used.__getitem__, reverse=True)]
        by_dtype = {case[self._space.dtype_field]: case for case in reversed(ranked)}
        return list(dict.fromkeys([*by_dtype.values(), *ranked]))[:_CLOSEST]

    def _explanation(
        self, change: Change, shown: list[Sample], used: dict[Sample, float], examined: list[Sample]
    ) -> Explanation | None:
        shown = [sample for sample in shown if sample in used]
        if not shown or max(map(used.__getitem__, shown)) < _LEAST_SLACK_USED:
            return None
        plainer = {_PLAINER.get(part, part): value for part, value in change.items()}
        if plainer != change and all(slack_used(sample, plainer) == used[sample] for sample in list(used)[:8]):
            change = plainer
        # A logic bug's error comes on top of the rounding, so it is likeliest where the most slack is used.
        hidden = self._hidden(change, examined + sorted(used, key=used.__getitem__, reverse=True)[: 2 * _CLOSEST])
        return Explanation(change, replace(self.precision, **change), shown, hidden)

    def _crude_function(self, samples: list[Sample]) -> Explanation | None:
        """Explains steady errors by an approximation, such as a polynomial for exp.

        Its error is there at the smallest sizes, stays slight on all values, and unlike that of a wrong constant, it
        changes sign from one value to another.
        """
        small = self._small
        errors = np.array([sample.relative_error for sample in small.samples])
        if small.finite_beyond or len(errors) < _ENOUGH or not errors.min() < 0 < errors.max():
            return None
        own = [sample for sample in samples if sample in small.samples or not self._drawn.finite_beyond]
        for change in ulps_changes(self.precision):
            if all(slack_used(sample, change) <= 1 / 2 for sample in own):
                return Explanation(change, replace(self.precision, **change), small.samples, None)
        return None
