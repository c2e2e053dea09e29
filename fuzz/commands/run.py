"""`tilefuzz run`."""

import os
from pathlib import Path
from typing import Any

from hypothesis.configuration import set_hypothesis_home_dir

from tilefuzz.core.errors import UsageError
from tilefuzz.core.space import Space
from tilefuzz.fuzz import pair, records, render
from tilefuzz.fuzz.campaign import Job, Plan, Side, run_campaign
from tilefuzz.fuzz.commands import CLEAN, FINDING, INTERRUPTED, PROBLEM
from tilefuzz.fuzz.console import Reporter, complain, say
from tilefuzz.fuzz.events import Finished, TargetRun
from tilefuzz.fuzz.selection import DEFAULT_TARGETS, Selected, Selection, Setup, distinct


def run(
    arguments: list[str], plan: Plan, setup: Setup, where: dict[str, Any], force: dict[str, Any],
    json_path: Path | None, corpus_option: Path | None,
) -> int:  # fmt: skip
    records.check_writable(json_path)
    # Hypothesis would otherwise leave a cache in the working directory.
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    set_hypothesis_home_dir(Path(cache, "tilefuzz", "hypothesis"))
    problems: list[str] = []
    interrupted = False
    selection, others = setup.selections()
    with selection, others:
        groups = {argument: selection.resolve(argument) for argument in arguments}
        groups = groups or {
            "the built-in kernels": [each for glob in DEFAULT_TARGETS for each in selection.resolve(glob)]
        }
        targets = distinct([each for group in groups.values() for each in group])
        rivals = others.resolve(setup.against) if setup.against else []
        sides = [[(selection, each)] for each in targets]
        for job in sides if rivals else ():
            job.append((others, pair.match(job[0][1], rivals, device_named=bool(setup.against_device))))
        jobs = _jobs(sides, where, force)
        runs = [side.run for job in jobs for side in job]
        if all(each.skipped for each in runs):
            raise UsageError("\n".join(dict.fromkeys(f"{job[0].run.spec.name}: {job[0].run.skipped}" for job in jobs)))
        plan.corpus.check_writable()
        what = render.count(len(jobs), "pair" if rivals else "target")
        say(f"Fuzzing {what} with --seed {plan.seed}. Findings go to {plan.corpus.root}")
        with Reporter(corpus_option) as reporter:
            try:
                run_campaign(jobs, plan, reporter)
            except KeyboardInterrupt:
                interrupted = True
                for side in next((job for job in reversed(jobs) if job[0].run.seconds), []):
                    reporter(Finished(side.run))
    for each in runs:
        each.skipped = each.skipped or "the run stopped before its turn" * (not each.seconds)
        problems += each.problems
        say(render.summary_text(each))
    tested = {job[0].run.spec.name for job in jobs if job[0].run.problems or all(side.run.cases for side in job)}
    for argument, group in groups.items():
        if not interrupted and not any(each.spec.name in tested for each in group):
            problems.append(f"no case ran on {argument}, so nothing was tested. The summary says why.")
    records.write(json_path, {"seed": plan.seed, "targets": [records.run_record(each) for each in runs]})
    for problem in dict.fromkeys(problems):
        complain(problem)
    if problems:
        return PROBLEM
    return FINDING if any(each.failed for each in runs) else INTERRUPTED if interrupted else CLEAN


def _jobs(chosen: list[list[tuple[Selection, Selected]]], where: dict[str, Any], force: dict[str, Any]) -> list[Job]:
    for name, values in (*force.items(), *where.items()):
        _check_on_some_target([each.spec.space for job in chosen for _, each in job], name, values)
    return [_job(each, where, force) for each in chosen]


def _job(chosen: list[tuple[Selection, Selected]], where: dict[str, Any], force: dict[str, Any]) -> Job:
    spaces = [each.spec.space for _, each in chosen]
    skipped = next(filter(None, (each.unavailable for _, each in chosen)), "")
    try:
        spaces = [each.where(_own(each, force)).where(_own(each, where), narrow=True) for each in spaces]
        if len(spaces) == 2:
            spaces = [pair.common_space(*spaces), pair.common_space(*reversed(spaces))]
    except UsageError as error:
        skipped = skipped or str(error)
    job = []
    for (selection, selected), space in zip(chosen, spaces, strict=True):
        against = "".join(each.spec.name for _, each in chosen if each is not selected)
        run = TargetRun(selected.spec, selected.address, skipped, against, not_tried=space.not_tried())
        job.append(Side(selection, selected, run, space, {name: space.domains[name] for name in _own(space, force)}))
    return job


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
