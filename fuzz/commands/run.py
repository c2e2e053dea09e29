"""`tilefuzz run`."""

import os
from pathlib import Path
from typing import Any

from hypothesis.configuration import set_hypothesis_home_dir

from tilefuzz.core.errors import UsageError
from tilefuzz.core.space import Space
from tilefuzz.fuzz import records, render
from tilefuzz.fuzz.campaign import Job, Plan, run_campaign
from tilefuzz.fuzz.commands import CLEAN, FINDING, INTERRUPTED, PROBLEM
from tilefuzz.fuzz.console import Reporter, complain, say
from tilefuzz.fuzz.events import Finished, TargetRun
from tilefuzz.fuzz.selection import DEFAULT_TARGETS, Selected, Selection, distinct


def run(
    arguments: list[str], plan: Plan, where: dict[str, Any], force: dict[str, Any], json_path: Path | None,
    corpus_option: Path | None,
) -> int:  # fmt: skip
    records.check_writable(json_path)
    # Hypothesis would otherwise leave a cache in the working directory.
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    set_hypothesis_home_dir(Path(cache, "tilefuzz", "hypothesis"))
    problems: list[str] = []
    interrupted = False
    with Selection() as selection:
        groups = {argument: selection.resolve(argument) for argument in arguments}
        groups = groups or {
            "the built-in kernels": [each for glob in DEFAULT_TARGETS for each in selection.resolve(glob)]
        }
        jobs = _jobs(distinct([each for group in groups.values() for each in group]), where, force)
        runs = {job.run.spec.name: job.run for job in jobs}
        if all(job.run.skipped for job in jobs):
            raise UsageError("\n".join(dict.fromkeys(f"{name}: {each.skipped}" for name, each in runs.items())))
        plan.corpus.check_writable()
        say(f"Fuzzing {render.count(len(jobs), 'target')} with --seed {plan.seed}. Findings go to {plan.corpus.root}")
        with Reporter(corpus_option) as reporter:
            try:
                run_campaign(selection, jobs, plan, reporter)
            except KeyboardInterrupt:
                interrupted = True
                if started := [each for each in runs.values() if each.seconds]:
                    reporter(Finished(started[-1]))
    for each in runs.values():
        each.skipped = each.skipped or "the run stopped before its turn" * (not each.seconds)
        problems += each.problems
        say(render.summary_text(each))
    for argument, group in groups.items():
        if not interrupted and not any(runs[each.spec.name].cases or runs[each.spec.name].problems for each in group):
            problems.append(f"no case ran on {argument}, so nothing was tested. The summary says why.")
    records.write(json_path, {"seed": plan.seed, "targets": [records.run_record(each) for each in runs.values()]})
    for problem in dict.fromkeys(problems):
        complain(problem)
    if problems:
        return PROBLEM
    return FINDING if any(each.failed for each in runs.values()) else INTERRUPTED if interrupted else CLEAN


def _jobs(targets: list[Selected], where: dict[str, Any], force: dict[str, Any]) -> list[Job]:
    spaces = [each.spec.space for each in targets]
    for name, values in (*force.items(), *where.items()):
        _check_on_some_target(spaces, name, values)
    jobs = []
    for selected, space in zip(targets, spaces, strict=True):
        run = TargetRun(selected.spec, selected.address, skipped=selected.unavailable or "")
        forced = _own(space, force)
        try:
            space = space.where(forced).where(_own(space, where), narrow=True)
        except UsageError as error:
            run.skipped = run.skipped or str(error)
        run.not_tried = space.not_tried()
        jobs.append(Job(selected, run, space, {name: space.domains[name] for name in forced}))
    return jobs


def _own(space: Space, domains: dict[str, Any]) -> dict[str, Any]:
    """The options for the fields that this target has. A pasted list of lengths stands for its items."""
    own = {name: values for name, values in domains.items() if name in space.fields}
    for name, values in own.items():
        if name not in space.knobs and isinstance(values, list):
            own[name] = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return own


def _check_on_some_target(spaces: list[Space], name: str, values: Any) -> None:
    """A field or value that no target knows is a typo. One that only some know applies to those."""
    errors = []
    for space in sorted(spaces, key=lambda space: name not in space.fields):
        try:
            space.field(name).domain(_own(space, {name: values})[name])
            return
        except UsageError as error:
            errors.append(error)
    raise errors[0]
