"""`tilefuzz run`."""

import contextlib
import os
import secrets
import signal
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from hypothesis.configuration import set_hypothesis_home_dir

from tilefuzz.core.errors import UsageError
from tilefuzz.corpus.state import Campaign, State
from tilefuzz.corpus.store import Corpus
from tilefuzz.fuzz.campaign import cluster, local, resume
from tilefuzz.fuzz.campaign.checkpoint import Checkpointer
from tilefuzz.fuzz.campaign.coordinator import Coordinator
from tilefuzz.fuzz.campaign.plan import Plan, Task, check_on_some_space, every_space, task_for
from tilefuzz.fuzz.cli.commands import CLEAN, FINDING, INTERRUPTED, PROBLEM
from tilefuzz.fuzz.execute import pair
from tilefuzz.fuzz.execute.hosts import DEFAULT_TARGETS, Hosts, Selected, Setup, distinct
from tilefuzz.fuzz.reporting import json_records, junit, text
from tilefuzz.fuzz.reporting.console import Reporter
from tilefuzz.fuzz.reporting.terminal import complain, count, duration, say
from tilefuzz.fuzz.settings import DEFAULT_CORPUS, Settings, read_settings
from tilefuzz.fuzz.settings.parsing import parse_where

Groups = dict[str, list[Selected]]  # the targets that each TARGET argument stands for


def run(typed: Settings, *, resuming: bool, json_path: Path | None, junit_path: Path | None) -> int:
    json_records.check_writable(json_path)
    with junit.reporting_refusals(junit_path, "tilefuzz run"):
        return _run(typed, resuming, json_path, junit_path)


def _run(typed: Settings, resuming: bool, json_path: Path | None, junit_path: Path | None) -> int:
    # Hypothesis would otherwise leave a cache in the working directory.
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    set_hypothesis_home_dir(Path(cache, "tilefuzz", "hypothesis"))
    settings = typed.over(read_settings())
    corpus = Corpus(Path(settings.corpus or DEFAULT_CORPUS))
    with contextlib.ExitStack() as stack:
        state = stack.enter_context(State(corpus))
        old = resume.find(state, typed, settings) if resuming else None
        settings = resume.continued(old, typed) if old else _with_defaults(settings)
        setup, address = Setup.of(settings), None if settings.cluster == "none" else settings.cluster
        selections = _selections(stack, setup, address)
        groups = _groups(selections[0], settings.targets)
        tasks = _tasks(groups, selections, setup, settings, typed)
        plan = Plan(tasks, settings.seed or 0, settings.seconds, settings.cases, settings.limits, bool(settings.exact))
        pins = [] if address else local.pins_for(plan, setup.device, settings.jobs or 1)
        corpus.check_writable()
        request = resume.request_of(settings)
        coordinator = Coordinator(plan, corpus)
        journal = Checkpointer(state, old.id if old else state.begin(request), request, coordinator)
        if old:
            journal.restore(corpus)
            coordinator.spent = old.elapsed
        journal.save()
        say(_opening(coordinator, settings, corpus, old))
        corpus_option = Path(typed.corpus) if typed.corpus else None
        problems, interrupted = [], False
        with Reporter(corpus_option) as reporter, _deferring_interrupts(coordinator):
            coordinator.listeners = [reporter, journal]
            try:
                if address:
                    cluster.run_on_cluster(coordinator, setup.device, settings.jobs)
                elif len(pins) == 1:
                    local.run_here(coordinator, selections)
                else:
                    for selection in selections:
                        selection.close()  # a host may hold a device
                    local.run_forked(coordinator, pins)
            except KeyboardInterrupt:
                interrupted = True
            except UsageError as problem:
                problems.append(str(problem))
            coordinator.listeners = [reporter]
            # A target whose set-up broke on the way still has the rest of its budget to come.
            is_cut_short = any(each.given_up and each.cases for each in coordinator.accounts)
            is_complete = not (interrupted or problems or is_cut_short)
            try:
                coordinator.finish()
                journal.save(finished=is_complete)
            except UsageError as problem:
                problems = problems or [str(problem)]
    for each in coordinator.runs:
        each.skipped = each.skipped or "the run stopped before its turn" * (not each.seconds)
        say(text.summary_text(each, coordinator.lanes))
    if not is_complete:
        say(f"Stopped. To go on: {text.resume_text(corpus_option)}")
    problems += [problem for each in coordinator.runs for problem in each.problems]
    problems += _untested(coordinator, groups) if is_complete else []
    try:
        json_records.write(
            json_path, {"seed": plan.seed, "targets": [json_records.run_record(each) for each in coordinator.runs]}
        )
        junit.write(junit_path, "tilefuzz run", junit.of_runs(coordinator.runs, problems, corpus_option))
    finally:
        for message in dict.fromkeys(problems):
            complain(message)
    if problems:
        return PROBLEM
    return FINDING if any(each.failed for each in coordinator.runs) else INTERRUPTED if interrupted else CLEAN


def _with_defaults(settings: Settings) -> Settings:
    if (settings.exact or settings.against_device) and not settings.against:
        option = "--exact" if settings.exact else "--against-device"
        raise UsageError(f"{option} needs a second kernel. Name it with --against.")
    seed = secrets.randbelow(10**6) if settings.seed is None else settings.seed
    return replace(settings, seed=seed, time="60" if settings.time is None and not settings.cases else settings.time)


def _selections(stack: contextlib.ExitStack, setup: Setup, address: str | None) -> list[Hosts]:
    if not address:
        return [stack.enter_context(each) for each in setup.selections()]
    if setup.device.index:
        raise UsageError(f"on a cluster Ray assigns the devices, so leave the number out of --device {setup.device}.")
    stack.enter_context(cluster.connected(address))
    return [cluster.ClusterHosts(each.device) for each in setup.selections()]


def _groups(selection: Hosts, arguments: list[str]) -> Groups:
    named = {argument: selection.resolve(argument) for argument in arguments}
    return named or {"the built-in kernels": [each for glob in DEFAULT_TARGETS for each in selection.resolve(glob)]}


def _tasks(groups: Groups, selections: list[Hosts], setup: Setup, settings: Settings, typed: Settings) -> list[Task]:
    own, others = selections
    chosen = [[each] for each in distinct([each for group in groups.values() for each in group])]
    rivals = others.resolve(setup.against) if setup.against else []
    for each in chosen if rivals else ():
        each.append(pair.match(each[0], rivals, device_named=bool(setup.against_device)))
    where, force = parse_where(settings.where, "--where"), parse_where(settings.force_where, "--force-where")
    spaces = [selected.spec.space for each in chosen for selected in each]
    check_on_some_space(spaces, force)
    check_on_some_space(spaces, parse_where(typed.where, "--where"))
    check_on_some_space(spaces + every_space(), where)  # the project's settings also serve its other kernels
    tasks = [task_for(each, where, force, next(filter(None, map(own.why_unavailable, each)), None)) for each in chosen]
    if all(task.skipped for task in tasks):
        reasons = (f"{task.sides[0].selected.spec.name}: {task.skipped}" for task in tasks)
        raise UsageError("\n".join(dict.fromkeys(reasons)))
    return tasks


def _opening(coordinator: Coordinator, settings: Settings, corpus: Corpus, old: Campaign | None) -> str:
    what = f"Fuzzing {count(len(coordinator.accounts), 'pair' if settings.against else 'target')}"
    if old:
        campaign = f"campaign {old.id} ({' '.join(settings.targets) or 'the built-in kernels'})"
        if coordinator.is_done:
            return (
                f"No kernel runs now, since {campaign} has used its budget. These are its old results. "
                "For new ones, give --time or more --cases, or leave out --resume."
            )
        cases = count(sum(each.cases for each in coordinator.accounts), "case")
        what = f"Resuming {campaign} after {cases} and {duration(coordinator.spent)},"
    return f"{what} with --seed {settings.seed}. Findings go to {corpus.root}"


@contextlib.contextmanager
def _deferring_interrupts(coordinator: Coordinator) -> Iterator[None]:
    """The first signal stops the run at its next report. A second does not wait."""

    def interrupt(*_: object) -> None:
        if coordinator.interrupted:
            raise KeyboardInterrupt
        coordinator.interrupted = True

    # What nohup or a shell ignores stays ignored.
    heeded = [each for each in local.STOPPING if signal.getsignal(each) != signal.SIG_IGN]
    before = {each: signal.signal(each, interrupt) for each in heeded}
    try:
        yield
    finally:
        for each, handler in before.items():
            signal.signal(each, handler or signal.SIG_DFL)


def _untested(coordinator: Coordinator, groups: Groups) -> list[str]:
    tested = {
        each.runs[0].spec.name
        for each in coordinator.accounts
        if each.runs[0].problems or all(run.cases for run in each.runs)
    }
    return [
        f"no case ran on {argument}, so nothing was tested. The summary says why."
        for argument, group in groups.items()
        if not any(each.spec.name in tested for each in group)
    ]
