"""Builds a finding from a failing case. For a shrunk one, that takes a few more calls and experiments."""

import contextlib
import math
from dataclasses import asdict

from tilefuzz.core.domain import Domain
from tilefuzz.core.errors import Unsupported
from tilefuzz.core.failure import Kind
from tilefuzz.core.field import TRITON_CONFIG
from tilefuzz.core.formats import decoded
from tilefuzz.core.op import EXAMPLE
from tilefuzz.corpus.finding import Against, Calling, Finding, Report
from tilefuzz.fuzz.execute import pair
from tilefuzz.fuzz.execute.executor import Executor
from tilefuzz.fuzz.execute.prepared import CallResult, PreparedCase
from tilefuzz.fuzz.reporting.case_text import case_text, value_text
from tilefuzz.fuzz.triage.diagnose.check_rule import RuleChecker
from tilefuzz.fuzz.triage.diagnose.example import at_example
from tilefuzz.fuzz.triage.diagnose.heat import heat_of
from tilefuzz.fuzz.triage.diagnose.leak import find_leaks, leak_text
from tilefuzz.fuzz.triage.diagnose.threshold import Threshold, find_threshold, is_past
from tilefuzz.fuzz.triage.experiments import PLAIN, Experiments, follow_steps
from tilefuzz.fuzz.triage.failing_case import FailingCase, Stage
from tilefuzz.fuzz.triage.reproduce import as_wrong_value
from tilefuzz.targets.frameworks.pallas.tpu_compiler import Listing
from tilefuzz.targets.spec import Spec

_RERUNS, _FLAKY_RERUNS = 3, 20


def calling_of(spec: Spec) -> Calling:
    return Calling(
        spec.declared_as,
        spec.framework,
        spec.parameters,
        spec.layout,
        spec.inplace,
        spec.atomics,
        spec.result_dtype,
        spec.readable_padding,
    )


def build_finding(
    executor: Executor, failing: FailingCase, source: str, forced: dict[str, Domain], deadline: float = math.inf
) -> Finding:
    """Returns the finding without an id, which the corpus gives it. Past the deadline it gets no rule."""
    runner, space, other = executor.runner, executor.space, executor.other
    case, failure, neighbours = failing.case, failing.failure, failing.neighbours
    report = Report(
        smallest=case_text(space, case, neighbours.relevant),
        cause=failure.cause,
        where=failure.where,
        worst=failure.worst,
        passes_if=_passing_text(failing),
        no_effect=", ".join(name for name in neighbours.no_effect if name != TRITON_CONFIG),
        ran_on=str(runner.ran_on),
        log=failure.log,
    )
    finding = Finding(
        id="",
        target=executor.spec.name,
        kind=failure.kind,
        output=failure.output,
        exception=failure.exception,
        non_finite=failure.non_finite,
        timeout=failure.timeout,
        flush=failure.flush,
        is_sampled=bool(space.op.separable) and space.op.cost(case) > space.budget.production,
        is_first_call=failing.steps.is_first_call,
        case=case,
        knobs=space.knobs,
        before=list(failing.steps.before),
        source=source,
        forced=forced,
        shrunk=failing.stage is Stage.SHRUNK,
        flaky=failing.steps.repeats > 1,
        rate=failing.rate,
        cases=1,
        shrink_calls=failing.shrink_calls,
        neighbours=neighbours.to_json(case),
        precision=runner.precision,
        weaker=None if executor.precision == runner.precision else executor.precision,
        conventions=executor.spec.conventions,
        metrics=failure.metrics,
        device=str(runner.device),
        compile_for=runner.device.compile_for,
        ran_on=runner.ran_on,
        against=Against(other.executor.spec.name, other.source, str(other.executor.runner.device)) if other else None,
        calling=calling_of(executor.spec),
        report=report,
        inputs=None if space.op.rebuilds_inputs else executor.build_inputs(case),
    )
    if finding.shrunk:
        with contextlib.suppress(Unsupported):
            _add_experiments(executor, failing, finding, deadline)
    return finding


def _add_experiments(executor: Executor, failing: FailingCase, finding: Finding, deadline: float) -> None:
    """Adds to a finding what more calls on its smallest case show."""
    failure, report, prepared = failing.failure, finding.report, executor.prepare(failing.case)
    if executor.other:
        report.results = pair.side_by_side(executor, prepared, failure)
    if failure.slow_to_repeat or failing.steps.before or failing.steps.is_first_call:
        return
    calls = [executor.call(prepared) for _ in range(_FLAKY_RERUNS if finding.flaky else _RERUNS)]
    report.config = "\n".join(f"{kernel}: {config}" for kernel, config, _ in calls[0].outcome.configs)
    agreeing = max(sum(executor.agree(call, other, failure.output) for other in calls) for call in calls)
    notes = _memory_notes(executor, prepared, calls)
    report.memory = ", ".join([*notes, *([] if finding.rate else [f"same result {agreeing} of {len(calls)} times"])])
    finding.flaky |= agreeing < len(calls)
    if finding.compile_for:
        finding.listing = executor.collect(executor.submit(prepared, wants_listing=True)).outcome.listing
        finding.instructions = Listing(finding.listing).counts
    if EXAMPLE in executor.space.op.presets and not finding.flaky:
        finding.needs_other_shape, report.example = at_example(executor, failing.case, failure)
    experiments = Experiments(executor)
    experiments.deadline = deadline
    threshold = None if experiments.is_out_of_time else _shrink_value(executor, prepared, failing, finding)
    _add_rule(experiments, failing, finding, threshold)
    if threshold:
        prepared = executor.prepare(failing.case, threshold.inputs)
        calls = [executor.call(prepared)]
    if failure.output is None or failing.steps != PLAIN:
        return
    if finding.has_several_outputs:
        failures = follow_steps(executor, prepared, PLAIN)
        others = {other.output: other for other in failures if other.output and other.output != failure.output}
        finding.also_wrong = list(others)
        report.also_wrong = "\n".join(other.where or other.cause for other in others.values())
    if failure.where:
        finding.heat = heat_of(calls[0], failure.output)
    if failure.kind is Kind.READS_DEAD_MEMORY and (leaks := find_leaks(executor, prepared, failure.output)):
        finding.leaks, report.leak = leaks.slots, leak_text(prepared, leaks)


def _memory_notes(executor: Executor, prepared: PreparedCase, calls: list[CallResult]) -> list[str]:
    if prepared.grown and (growth := prepared.op.large_index(prepared.case)):
        entries = f"{growth.axis}s" if growth.measured else f"entries along {growth.axis}"
        return [f"after {prepared.grown.skipped:,} {entries} of zeros, which indices here leave out"]
    if not executor.has_guards or any(call.outcome.stop for call in calls):
        return []
    damage = {failure.kind for call in calls for failure in call.outcome.damage}
    return [
        "guards overwritten" if Kind.OUT_OF_BOUNDS in damage else "guards intact",
        "inputs changed" if Kind.INPUT_MODIFIED in damage else "inputs unchanged",
    ]


def _passing_text(failing: FailingCase) -> str:
    neighbours, changes = failing.neighbours, []
    for name in failing.case:
        near = [cases[name] for cases in (neighbours.below, neighbours.above, neighbours.contents) if name in cases]
        if values := [case[name] for case in near if case not in neighbours.failing_otherwise]:
            changes.append(f"{name}={' or '.join(map(value_text, values))}")
    return ", or ".join(changes)


def _add_rule(experiments: Experiments, failing: FailingCase, finding: Finding, threshold: Threshold | None) -> None:
    """States the rule over the sizes, or else over the values, if it holds on new cases."""
    rule, executor = failing.neighbours.rule, experiments.executor
    if rule and (checked := RuleChecker(experiments, failing, rule.names, lambda case: bool(rule.holds(case))).check()):
        text, record = str(rule), rule.to_json()
    elif threshold:
        text, record = str(threshold), {"threshold": threshold.to_json()}
        checked = RuleChecker(
            experiments, failing, (), lambda case: is_past(record["threshold"], executor.build_inputs(case))
        ).check()
    else:
        return
    if checked:
        scope, cases = checked
        finding.report.fails_if = f"{text}  (on all {cases} cases tried{f' with {scope}' if str(scope) else ''})"
        finding.rule = record | {"cases": cases, **asdict(scope)}


def _shrink_value(
    executor: Executor, prepared: PreparedCase, failing: FailingCase, finding: Finding
) -> Threshold | None:
    """Where one value decides, makes the finding show the least that does. Returns that threshold."""
    neighbours, report = failing.neighbours, finding.report
    do_values_decide = neighbours.by_chance or executor.space.recipe_field in neighbours.contents
    if not (do_values_decide and failing.failure.kind is Kind.WRONG_VALUE and failing.failure.index) or finding.flaky:
        return None
    if threshold := find_threshold(executor, prepared, failing.failure):
        failure, value = as_wrong_value(threshold.failure), decoded(threshold.inputs[threshold.argument]).flat[0]
        finding.inputs, finding.metrics = threshold.inputs, failure.metrics
        report.where, report.worst = failure.where, failure.worst
        report.smallest += f", shrunk to {threshold.argument}={value:.6g}"
    return threshold
