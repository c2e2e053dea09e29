"""The items of one smoke test, and their verdicts."""

import json
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import pytest

from tilefuzz.core.errors import UsageError
from tilefuzz.corpus.store import SHIPPED, Entry
from tilefuzz.fuzz.campaign.coordinator import Coordinator
from tilefuzz.fuzz.campaign.local import run_here
from tilefuzz.fuzz.campaign.plan import Plan, check_on_some_space, every_space, task_for
from tilefuzz.fuzz.execute.executor import Executor
from tilefuzz.fuzz.execute.hosts import Selected, distinct
from tilefuzz.fuzz.reporting import text
from tilefuzz.fuzz.reporting.events import FindingStats, TargetRun
from tilefuzz.fuzz.reporting.terminal import lines, printable
from tilefuzz.fuzz.settings import Settings, settings_from
from tilefuzz.fuzz.settings.parsing import parse_where
from tilefuzz.fuzz.smoke.session import Session, current_session
from tilefuzz.fuzz.triage.replay import Status, replay, space_for
from tilefuzz.targets.declare import DECLARED
from tilefuzz.targets.devices import Unavailable
from tilefuzz.targets.runner import Runner
from tilefuzz.targets.worker.loader import is_file

# Each item has a stream of its own, so how a budget is cut up must not depend on the number of workers.
_FEWEST_PARTS, _MOST_PARTS, _CASES_IN_A_PART = 4, 16, 100


@dataclass(frozen=True)
class Saved:
    selected: Selected
    folder: Path


@dataclass(frozen=True)
class Part:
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
        check_on_some_space([each.spec.space for each in targets] + every_space(), parse_where(settings.where, "where"))
    except UsageError as error:
        return _failing(str(error))
    parts = _MOST_PARTS if settings.cases is None else settings.cases // _CASES_IN_A_PART
    parts = min(max(_FEWEST_PARTS, parts), _MOST_PARTS, settings.cases or _FEWEST_PARTS)
    items: dict[str, Saved | Part] = {}
    prefixes = [f"{each.spec.name}-" * (len(targets) > 1) for each in targets]
    for prefix, each in zip(prefixes, targets, strict=True):
        items |= {f"{prefix}saved-{folder.name}": Saved(each, folder) for folder in _saved(session, each)}
    for prefix, each in zip(prefixes, targets, strict=True):
        items |= {f"{prefix}fuzz-{number}": Part(each, number, parts) for number in range(parts)}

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
    """An error while collecting would stop the project's other tests too."""
    return lambda *_: _fail(f"error: {problem}")


def _fail(text: str) -> NoReturn:
    pytest.fail(printable(text), pytrace=False)


def _targets(session: Session, kernel: Callable[..., Any] | str) -> list[Selected]:
    def shown(path: str) -> str:
        """As the replay command should name it."""
        source = os.path.relpath(path, session.start)
        session.selection.copies[source] = path
        return source

    if isinstance(kernel, str):
        source, separator, name = kernel.partition("::")
        argument = shown(str(session.root / source)) + separator + name if is_file(source) else kernel
        with session.selection_for_imports() as selection:
            return selection.resolve(argument)
    declared = {each.spec.name: each for each in DECLARED if each.function is kernel}
    if not declared:
        raise UsageError(f'smoke takes a function under @tilefuzz.target("OP"), or a TARGET in quotes, not {kernel!r}.')
    if not all(each.home for each in declared.values()):
        raise UsageError("a worker has to import the kernel, so declare it as its file is imported.")
    return distinct([Selected(shown(each.home), each.spec, session.selection.device) for each in declared.values()])


def _saved(session: Session, selected: Selected) -> list[Path]:
    """xdist needs the same items on every worker, even if another run is changing the corpus."""
    name, sources = selected.spec.name, [SHIPPED] * selected.builtin + [session.corpus]
    folders = {each.name: str(each) for source in sources for each in source.folders(name)}
    agreed = session.first_said(f"saved {selected.address}", json.dumps(sorted(folders.items())))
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
    runner = Runner(session.selection.supervisor(selected), selected.spec, settings.limits)
    result = replay(Executor(runner, space_for(selected.spec, finding)), entry)
    command = text.command_text("replay", finding, selected.address, session.corpus_option)
    report = lines(text.replayed_text(result), [("replay", command)])
    if result.status is Status.COULD_NOT_RUN:
        pytest.skip(f"{finding.id} could not run: {result.note}")
    if result.known:
        pytest.xfail(printable(f"known: {finding.known}"))
    if result.failure:
        _fail(report)
    if result.has_stale_mark:
        warnings.warn(printable(f"{finding.id} of {finding.target}: {text.stale_text(finding)}"), stacklevel=1)


def _fuzz(session: Session, settings: Settings, part: Part, request: pytest.FixtureRequest) -> None:
    if part.selected.unavailable:
        raise Unavailable(part.selected.unavailable)
    task = task_for([part.selected], parse_where(settings.where, "where"), {})
    if task.skipped:
        pytest.skip(
            f"[tool.tilefuzz] where leaves {part.selected.spec.name} nothing: {task.skipped.partition(' Use')[0]}"
        )
    cases = settings.cases and len(range(part.number, settings.cases, part.of))
    seconds = settings.seconds and settings.seconds / part.of
    # The first part has the cases that `tilefuzz run` starts with.
    seed = f"{settings.seed or 0}" + f"/{part.number}" * bool(part.number)
    coordinator = Coordinator(Plan([task], seed, seconds, cases, settings.limits), session.corpus)
    try:
        run_here(coordinator, [session.selection])
    finally:
        coordinator.finish()
    (run,) = coordinator.runs
    summary = text.summary_text(run)
    request.node.add_report_section("call", "tilefuzz", printable(summary))
    request.node.user_properties += [("cases", run.cases), ("ran_on", run.ran_on)]
    if run.skipped:
        raise Unavailable(run.skipped)
    found = [each for each in run.findings.values() if not each.entry.finding.known]
    if own := [each for each in found if _is_mine(session, run, each, request)]:
        _fail("\n\n".join(text.sighting_text(run, each, session.corpus_option) for each in own))
    if run.problems:
        raise UsageError("\n".join(run.problems))
    if repeats := [each.entry.finding.id for each in found if each.seen]:
        pytest.xfail(f"repeats the finding {', '.join(repeats)}, which another item reports")
    if not run.cases:
        _fail(f"error: no case ran on {run.spec.name}, so nothing was tested.\n{summary}")


def _is_mine(session: Session, run: TargetRun, sighting: FindingStats, request: pytest.FixtureRequest) -> bool:
    """One fault fails one item: that of its saved case, or else the first to meet it."""
    finding = sighting.entry.finding
    others = (getattr(each, "callspec", None) for each in request.session.items)
    saved = (each.params.get("tilefuzz_item") for each in others if each)
    has_an_item = any(isinstance(each, Saved) and each.folder == sighting.entry.folder for each in saved)
    # A flaky finding may pass as its own item, and a case that the target no longer takes is skipped there.
    is_sure = not finding.flaky and run.spec.space.nearest_valid(finding.case) == finding.case
    if has_an_item and (is_sure or not sighting.seen):
        return False
    item: str = request.node.nodeid
    return session.first_said(f"reports {run.source} {finding.id}", item) == item
