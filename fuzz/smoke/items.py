"""The items of one smoke test, and their verdicts."""

import json
import math
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import pytest

from tilefuzz.core.errors import UsageError
from tilefuzz.core.space import NoValueLeft
from tilefuzz.corpus.store import SHIPPED, Entry
from tilefuzz.fuzz.campaign.coordinator import Coordinator
from tilefuzz.fuzz.campaign.local import run_in_this_process
from tilefuzz.fuzz.campaign.plan import Plan, builtin_spaces, check_on_some_space, narrowed_space, task_for
from tilefuzz.fuzz.campaign.run import run_to_end
from tilefuzz.fuzz.execute.executor import open_executors
from tilefuzz.fuzz.execute.hosts import Selected, declared_targets, distinct
from tilefuzz.fuzz.execute.prepared import RECIPES
from tilefuzz.fuzz.reporting import text
from tilefuzz.fuzz.reporting.results import FEWEST_CASES, FindingStats, ReplayStatus, Status, TargetRun
from tilefuzz.fuzz.reporting.summary import summary_text
from tilefuzz.fuzz.reporting.terminal import lines, printable
from tilefuzz.fuzz.settings import Settings, settings_from
from tilefuzz.fuzz.settings.parsing import parse_where
from tilefuzz.fuzz.smoke.session import Session, current_session
from tilefuzz.fuzz.triage.recheck import replay, space_for
from tilefuzz.targets.devices import Unavailable
from tilefuzz.targets.worker.sources import is_file

# Each item has a stream of its own, so how a budget is cut up must not depend on the number of workers.
_FEWEST_PARTS, _MOST_PARTS, _CASES_IN_A_PART = 4, 16, 100


@dataclass(frozen=True)
class Saved:
    """The item that replays one finding."""

    selected: Selected
    folder: Path


@dataclass(frozen=True)
class Part:
    """The item that fuzzes one part of a target's budget."""

    selected: Selected
    number: int
    of: int


def test_of(kernel: Callable[..., Any] | str, arguments: dict[str, Any]) -> Callable[..., None]:
    try:
        session = current_session()
        if session is None:
            return _failing("tilefuzz.smoke needs its pytest plugin. Run pytest with -p tilefuzz.")
        settings = session.settings(settings_from(arguments, ""))
        targets = _targets(session, kernel)
        spaces = [selected.spec.space for selected in targets] + builtin_spaces()
        check_on_some_space(spaces, parse_where(settings.where, "where"))
    except UsageError as error:
        return _failing(str(error))
    parts = _MOST_PARTS if settings.cases is None else settings.cases // _CASES_IN_A_PART
    parts = min(max(_FEWEST_PARTS, parts), _MOST_PARTS, settings.cases or _FEWEST_PARTS)
    items: dict[str, Saved | Part] = {}
    prefixes = [f"{selected.spec.name}-" if len(targets) > 1 else "" for selected in targets]
    for prefix, selected in zip(prefixes, targets, strict=True):
        items |= {f"{prefix}saved-{folder.name}": Saved(selected, folder) for folder in _saved(session, selected)}
    for prefix, selected in zip(prefixes, targets, strict=True):
        items |= {f"{prefix}fuzz-{number}": Part(selected, number, parts) for number in range(parts)}

    # The first parameter is for `self`, if the test is assigned in a class.
    @pytest.mark.parametrize("tilefuzz_item", items.values(), ids=list(items))
    def test(_: object = None, /, *, tilefuzz_item: Saved | Part, request: pytest.FixtureRequest) -> None:
        try:
            with session.device_for(tilefuzz_item.selected):
                if isinstance(tilefuzz_item, Saved):
                    _replay(session, settings, tilefuzz_item)
                else:
                    _fuzz(session, settings, tilefuzz_item, request)
            return
        except UsageError as error:
            problem = error
        if isinstance(problem, Unavailable) and not settings.require_device:
            pytest.skip(f"{tilefuzz_item.selected.spec.name} cannot run here: {problem}")
        _fail(f"error: {problem}")

    return test


def _failing(problem: str) -> Callable[..., None]:
    """Returns a test that fails with this problem. Raising it during collection would stop the other tests too."""
    return lambda *_: _fail(f"error: {problem}")


def _fail(message: str) -> NoReturn:
    pytest.fail(printable(message), pytrace=False)


def _targets(session: Session, kernel: Callable[..., Any] | str) -> list[Selected]:
    def as_source(path: str) -> str:
        """Returns a file as the replay command should name it."""
        source = os.path.relpath(path, session.start)
        session.hosts.copies[source] = path
        return source

    if isinstance(kernel, str):
        source, separator, name = kernel.partition("::")
        argument = as_source(str(session.root / source)) + separator + name if is_file(source) else kernel
        with session.hosts_with_search_path() as hosts:
            hosts.problems.clear()
            targets = hosts.resolve(argument)
            if hosts.problems:
                raise UsageError("\n".join(hosts.problems))
            return targets
    device = session.hosts.device
    return distinct([Selected(as_source(target.home), target.spec, device) for target in declared_targets(kernel)])


def _saved(session: Session, selected: Selected) -> list[Path]:
    """Returns a target's saved findings. Every xdist worker gets the same, even if a run is changing the corpus."""
    corpora = [SHIPPED, session.corpus] if selected.builtin else [session.corpus]
    folders = {folder.name: str(folder) for corpus in corpora for folder in corpus.folders(selected.spec.name)}
    agreed = session.agree_on(f"saved {selected.address}", json.dumps(sorted(folders.items())))
    return [Path(folder) for _, folder in json.loads(agreed)]


def _replay(session: Session, settings: Settings, item: Saved) -> None:
    selected = item.selected
    if selected.unavailable:
        raise Unavailable(selected.unavailable)
    if not item.folder.exists():
        pytest.skip(f"{item.folder} was removed after it was collected")
    entry = Entry.read(item.folder)
    finding = entry.finding
    if finding.case.op != selected.spec.op:
        pytest.skip(f"{finding.id} is a case of {finding.case.op}, and {selected.spec.name} is now {selected.spec.op}")
    (executor,) = open_executors([(selected, space_for(selected.spec, finding))], [session.hosts], settings.limits)
    result = replay(executor, finding, entry.inputs(RECIPES))
    if result.status is ReplayStatus.COULD_NOT_RUN:
        pytest.skip(f"{finding.id} could not run: {result.note}")
    if result.status is ReplayStatus.NOT_SEEN:
        pytest.skip(f"{finding.id} was {result.note}")
    if result.known:
        pytest.xfail(printable(f"known: {finding.known}"))
    if result.failure:
        command = text.finding_command("replay", finding, selected.address, session.corpus_option)
        _fail(lines(text.replayed_text(result), [("replay", command)]))
    if result.has_stale_mark:
        warnings.warn(printable(f"{finding.id} of {finding.target}: {text.stale_text(finding)}"), stacklevel=1)


def _plan(settings: Settings, part: Part) -> Plan:
    """Returns the plan for one part of a target's budget."""
    selected, where = part.selected, parse_where(settings.where, "where")
    try:
        narrowed_space(selected.spec, where, {})
    except UsageError as error:
        problem = error.problem if isinstance(error, NoValueLeft) else error
        pytest.skip(f"[tool.tilefuzz] where leaves {selected.spec.name} nothing: {problem}")
    task = task_for([selected], where, {})
    if task.skipped:
        raise UsageError(task.skipped)
    cases = settings.cases and len(range(part.number, settings.cases, part.of))
    seconds = settings.seconds and settings.seconds / part.of
    # The first part has the cases that `tilefuzz run` starts with.
    seed = f"{settings.seed or 0}/{part.number}" if part.number else f"{settings.seed or 0}"
    return Plan([task], seed, seconds, cases, settings.limits, fewest_cases=math.ceil(FEWEST_CASES / part.of))


def _fuzz(session: Session, settings: Settings, part: Part, request: pytest.FixtureRequest) -> None:
    if part.selected.unavailable:
        raise Unavailable(part.selected.unavailable)
    coordinator = Coordinator(_plan(settings, part), session.corpus)
    result = run_to_end(coordinator, partial(run_in_this_process, hosts=[session.hosts]))
    if result.is_interrupted:
        raise KeyboardInterrupt
    (run,) = result.runs
    summary = summary_text(run, verbose=True)
    request.node.add_report_section("call", "tilefuzz", printable(summary))
    request.node.user_properties += [("cases", run.cases), ("ran_on", run.ran_on), ("status", str(run.status))]
    if run.skipped:
        raise Unavailable(run.skipped)
    found = [stats for stats in run.findings.values() if not stats.entry.finding.known]
    if own := [stats for stats in found if _is_mine(session, run, stats, request)]:
        _fail("\n\n".join(text.found_text(run, stats, session.corpus_option) for stats in own))
    if result.problems:
        raise UsageError("\n".join(result.problems))
    if repeats := [stats.entry.finding.id for stats in found if stats.seen]:
        pytest.xfail(f"repeats the finding {', '.join(repeats)}, which another item reports")
    if not run.cases:
        _fail(f"error: no case ran on {run.spec.name}, so nothing was tested.\n{summary}")
    if run.status is Status.INCONCLUSIVE:
        message = f"{run.spec.name} is inconclusive: {'; '.join(run.doubts)}"
        if settings.strict:
            _fail(f"error: {message}")
        pytest.skip(printable(message))


def _is_mine(session: Session, run: TargetRun, stats: FindingStats, request: pytest.FixtureRequest) -> bool:
    """Whether this item is the one to fail for a finding: that of its saved case, or else the first to meet it."""
    finding = stats.entry.finding
    calls = (getattr(item, "callspec", None) for item in request.session.items)
    items = (call.params.get("tilefuzz_item") for call in calls if call)
    has_an_item = any(isinstance(item, Saved) and item.folder == stats.entry.folder for item in items)
    # A flaky finding may pass as its own item, and a case that the target no longer takes is skipped there.
    is_sure = not finding.flaky and run.spec.space.nearest_valid(finding.case) == finding.case
    if has_an_item and (is_sure or not stats.seen):
        return False
    node: str = request.node.nodeid
    return session.agree_on(f"reports {run.source} {finding.id}", node) == node
