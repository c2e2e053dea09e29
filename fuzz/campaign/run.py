"""Runs a campaign. The command line and `tilefuzz.run` call `run_campaign`, and pytest `run_to_end`."""

import contextlib
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tilefuzz.core.errors import UsageError
from tilefuzz.corpus.state import Campaign, State
from tilefuzz.corpus.store import Corpus
from tilefuzz.fuzz.campaign import cluster, local, resume
from tilefuzz.fuzz.campaign.checkpoint import Checkpointer
from tilefuzz.fuzz.campaign.coordinator import Coordinator
from tilefuzz.fuzz.campaign.plan import Plan, Task, builtin_spaces, check_on_some_space, task_for
from tilefuzz.fuzz.execute import pair
from tilefuzz.fuzz.execute.hosts import DEFAULT_TARGETS, Hosts, Selected, Setup, distinct
from tilefuzz.fuzz.reporting.events import Listener, Resumed, Started
from tilefuzz.fuzz.reporting.results import CampaignResult
from tilefuzz.fuzz.settings import DEFAULT_CORPUS, Settings, read_settings
from tilefuzz.fuzz.settings.parsing import parse_where

_DEFAULT_TIME = "60"
# The targets that each TARGET argument stands for.
Groups = dict[str, list[Selected]]


def run_campaign(
    given: Settings,
    listeners: Sequence[Listener] = (),
    *,
    resuming: bool = False,
    environment: Mapping[str, str] | None = None,
) -> CampaignResult:
    """Fuzzes the targets that the settings name, and saves findings and counts in their corpus. It prints nothing.

    `given` outranks the project's settings, and `environment` is added to that of the hosts.
    Raises UsageError if nothing can start.
    """
    settings = given.over(read_settings())
    corpus = Corpus(Path(settings.corpus or DEFAULT_CORPUS))
    with contextlib.ExitStack() as stack:
        state = stack.enter_context(State(corpus))
        old = resume.find(state, given, settings) if resuming else None
        settings = resume.continued(state, old, given, settings) if old else _with_defaults(settings)
        setup, address = Setup.of(settings), None if settings.cluster == "none" else settings.cluster
        hosts = _open_hosts(stack, setup, address, environment or {})
        groups = _groups(hosts[0], settings.targets)
        tasks = _tasks(groups, hosts, setup, settings, given)
        seed, exact = settings.seed or 0, bool(settings.exact)
        plan = Plan(tasks, seed, settings.seconds, settings.cases, settings.limits, exact, environment or {})
        run_jobs = _job_runner(plan, setup, settings.jobs, address, hosts)
        corpus.check_writable()
        request, coordinator = resume.request_of(settings), Coordinator(plan, corpus)
        checkpointer = Checkpointer(state, old.id if old else state.begin(request), request, coordinator)
        if old:
            checkpointer.restore(corpus)
            coordinator.earlier_seconds = old.elapsed
        checkpointer.save()
        coordinator.listeners = list(listeners)
        resumed = _resumed(old, settings, coordinator) if old else None
        coordinator.emit(Started(len(tasks), bool(settings.against), seed, corpus.root, resumed))
        result = run_to_end(coordinator, run_jobs, checkpointer)
    untested = _untested(coordinator, groups) if result.is_complete else []
    return replace(
        result,
        problems=[*dict.fromkeys(hosts[0].problems), *result.problems, *untested],
        is_strict=bool(settings.strict),
    )


def run_to_end(
    coordinator: Coordinator, run_jobs: Callable[[Coordinator], None], checkpointer: Checkpointer | None = None
) -> CampaignResult:
    """Runs jobs until the plan is done, an interrupt comes or the corpus cannot be written, and returns the result."""
    listeners, problems, is_interrupted = coordinator.listeners, [], False
    coordinator.listeners = [*listeners, checkpointer] if checkpointer else listeners
    try:
        run_jobs(coordinator)
    except KeyboardInterrupt:
        is_interrupted = True
    except UsageError as problem:
        problems.append(str(problem))
    except OSError as error:
        problems.append(f"the system refused an operation: {error}.")
    problems += filter(None, [coordinator.stopped_by])
    coordinator.listeners = listeners
    # A target whose set-up broke on the way still has the rest of its budget to come.
    is_cut_short = any(task.is_given_up and task.cases for task in coordinator.tasks)
    is_complete = not (is_interrupted or problems or is_cut_short)
    try:
        coordinator.finish()
        if checkpointer:
            checkpointer.save(finished=is_complete)
    except UsageError as problem:
        problems = problems or [str(problem)]
    for run in coordinator.runs:
        if not (run.skipped or run.seconds):
            run.skipped = "the run stopped before its turn"
        problems += run.problems
    problems = list(dict.fromkeys(problems))
    return CampaignResult(
        coordinator.plan.seed, coordinator.runs, coordinator.jobs, problems, is_complete, is_interrupted
    )


def _with_defaults(settings: Settings) -> Settings:
    if (settings.exact or settings.against_device) and not settings.against:
        option = "--exact" if settings.exact else "--against-device"
        raise UsageError(f"{option} needs a second kernel. Name it with --against.")
    if settings.time is None and not settings.cases:
        settings = replace(settings, time=_DEFAULT_TIME)
    return replace(settings, seed=secrets.randbelow(10**6)) if settings.seed is None else settings


def _open_hosts(
    stack: contextlib.ExitStack, setup: Setup, cluster_address: str | None, environment: Mapping[str, str]
) -> list[Hosts]:
    """Returns the hosts that find the targets, and those that find the kernels to run them against."""
    if cluster_address:
        if setup.device.index:
            raise UsageError(
                f"on a cluster Ray assigns the devices, so leave the number out of --device {setup.device}."
            )
        stack.enter_context(cluster.connected(cluster_address))
        return [cluster.ClusterHosts(hosts.device) for hosts in setup.hosts()]
    both = [stack.enter_context(hosts) for hosts in setup.hosts()]
    for hosts in both:
        hosts.environment = dict(environment)
    return both


def _groups(hosts: Hosts, arguments: list[str]) -> Groups:
    if arguments:
        return {argument: hosts.resolve(argument) for argument in arguments}
    return {"the built-in kernels": [selected for pattern in DEFAULT_TARGETS for selected in hosts.resolve(pattern)]}


def _tasks(groups: Groups, hosts: list[Hosts], setup: Setup, settings: Settings, given: Settings) -> list[Task]:
    own_hosts, other_hosts = hosts
    chosen = [[selected] for selected in distinct([selected for group in groups.values() for selected in group])]
    if setup.against:
        others = other_hosts.resolve(setup.against)
        for sides in chosen:
            sides.append(pair.match(sides[0], others, device_named=bool(setup.against_device)))
    where, force = parse_where(settings.where, "--where"), parse_where(settings.force_where, "--force-where")
    spaces = [selected.spec.space for sides in chosen for selected in sides]
    check_on_some_space(spaces, force)
    check_on_some_space(spaces, parse_where(given.where, "--where"))
    check_on_some_space(spaces + builtin_spaces(), where)  # the project's settings also serve its other kernels
    tasks = []
    for sides in chosen:
        task = task_for(sides, where, force)
        unavailable = next(filter(None, map(own_hosts.why_unavailable, sides)), None)
        tasks.append(replace(task, skipped=unavailable) if unavailable else task)
    if all(task.skipped for task in tasks):
        reasons = (f"{task.sides[0].selected.spec.name}: {task.skipped}" for task in tasks)
        raise UsageError("\n".join(dict.fromkeys(reasons)))
    return tasks


def _job_runner(
    plan: Plan, setup: Setup, jobs: int | None, cluster_address: str | None, hosts: list[Hosts]
) -> Callable[[Coordinator], None]:
    """Returns the function that runs the jobs: on a cluster, in this process or in forked ones."""
    if cluster_address:
        return partial(cluster.run_on_cluster, device=setup.device, jobs=jobs)
    pins = local.pins_for(plan, setup.device, jobs or 1)
    if len(pins) == 1:
        return partial(local.run_in_this_process, hosts=hosts)
    for own in hosts:
        own.close()  # each job starts hosts for its own device, and these may hold one
    return partial(local.run_forked, pins=pins)


def _resumed(old: Campaign, settings: Settings, coordinator: Coordinator) -> Resumed:
    cases = sum(task.cases for task in coordinator.tasks)
    return Resumed(old.id, settings.targets, cases, old.elapsed, has_budget_left=not coordinator.is_done)


def _untested(coordinator: Coordinator, groups: Groups) -> list[str]:
    """Returns a problem for each target on which no case ran, unless another problem says why.

    A target that was skipped is none, unless all that its TARGET argument stands for were.
    """
    untested = {
        task.runs[0].spec.name: task.runs[0]
        for task in coordinator.tasks
        if not (task.runs[0].problems or all(run.cases for run in task.runs))
    }
    names = []
    for argument, group in groups.items():
        own = [selected.spec.name for selected in group if selected.spec.name in untested]
        names += [argument] if len(own) == len(group) else [name for name in own if not untested[name].skipped]
    return [f"no case ran on {name}, so nothing was tested. The summary says why." for name in dict.fromkeys(names)]
