"""The commands that work on saved findings: `replay`, `show`, `shrink` and `known`."""

from pathlib import Path

from tilefuzz.core.case import Inputs
from tilefuzz.core.errors import Unsupported, UsageError, unknown
from tilefuzz.core.failure import Kind
from tilefuzz.corpus.finding import Finding
from tilefuzz.corpus.store import CASE_FILE, SHIPPED, Corpus, Entry
from tilefuzz.fuzz.campaign.findings import place_in
from tilefuzz.fuzz.cli.commands import CLEAN, FINDING, PROBLEM
from tilefuzz.fuzz.cli.commands.kernels import Kernels
from tilefuzz.fuzz.execute.prepared import RECIPES
from tilefuzz.fuzz.reporting import json_records, junit, text
from tilefuzz.fuzz.reporting.case_text import value_text
from tilefuzz.fuzz.reporting.results import Replayed, ReplayStatus
from tilefuzz.fuzz.reporting.terminal import complain, lines, say
from tilefuzz.fuzz.triage.build_finding import build_finding
from tilefuzz.fuzz.triage.experiments import Experiments
from tilefuzz.fuzz.triage.failing_case import FailingCase
from tilefuzz.fuzz.triage.minimise import OnlySlow, minimise
from tilefuzz.fuzz.triage.recheck import recheck, replay
from tilefuzz.fuzz.triage.rounding.explain import Explainer
from tilefuzz.fuzz.triage.rounding.finding import smallest_case, to_accept


def locate(corpus: Corpus, name: str) -> list[Path]:
    """Returns the findings that an id, the start of one, or a path stands for."""
    path = Path(name)
    if path.is_file():
        return [path.parent] if (path.parent / CASE_FILE).is_file() else _not_a_finding(name)
    if path.is_dir() and name:
        patterns = (CASE_FILE, f"*/{CASE_FILE}", f"*/*/{CASE_FILE}")
        if found := sorted(file.parent for pattern in patterns for file in path.glob(pattern)):
            return found
    for source in (corpus, SHIPPED):
        if found := [folder for folder in source.folders() if name and folder.name.startswith(name)]:
            if len({folder.name for folder in found}) > 1:
                raise UsageError(
                    f"{name} could be any of {', '.join(folder.name for folder in found[:8])}. Give more of the id."
                )
            return found
    if "/" in name or path.exists():
        return _not_a_finding(name)
    error = unknown("finding", name, [folder.name for folder in corpus.folders()][:20])
    raise UsageError(f"{error} The corpus is {corpus.root}; name another with --corpus.")


def _not_a_finding(name: str) -> list[Path]:
    raise UsageError(f"there is no {CASE_FILE} at {name}. Name a finding's id or folder.")


def one_entry(corpus: Corpus, name: str) -> Entry:
    folders = locate(corpus, name)
    if len(folders) > 1:
        raise UsageError(f"{name} holds {len(folders)} findings. Name one of them.")
    return Entry.read(folders[0])


def replay_all(
    corpus: Corpus, names: list[str], kernels: Kernels, json_path: Path | None, junit_path: Path | None
) -> int:
    json_records.check_writable(json_path)
    with junit.reporting_refusals(junit_path, "tilefuzz replay"):
        return _replay_all(corpus, names, kernels, json_path, junit_path)


def _replay_all(
    corpus: Corpus, names: list[str], kernels: Kernels, json_path: Path | None, junit_path: Path | None
) -> int:
    if not names and not corpus.root.is_dir():
        raise UsageError(f"there is no corpus at {corpus.root}. Name one with --corpus, or name a finding.")
    folders = [folder for name in names for folder in locate(corpus, name)] if names else corpus.folders()
    results: list[Replayed] = []
    unreadable: list[json_records.Record] = []
    with kernels:
        for folder in dict.fromkeys(folders):
            try:
                entry = Entry.read(folder)
                inputs = entry.inputs(RECIPES)
            except UsageError as problem:
                complain(str(problem))
                unreadable.append({"id": folder.name, "status": ReplayStatus.COULD_NOT_RUN, "note": str(problem)})
                continue
            for result in _replay_on_each(kernels, entry.finding, inputs):
                results.append(result)
                say(text.replayed_text(result) + "\n")
    json_records.write(json_path, {"cases": [*map(json_records.replay_record, results), *unreadable]})
    damaged = [junit.of_problem(record["id"], record["note"]) for record in unreadable]
    junit.write(junit_path, "tilefuzz replay", [*map(junit.of_replay, results), *damaged])
    statuses = [result.status for result in results] + [ReplayStatus.COULD_NOT_RUN] * len(unreadable)
    if len(statuses) != 1:
        counts = ", ".join(f"{statuses.count(status)} {status}" for status in ReplayStatus if status in statuses)
        say(counts or f"{corpus.root} holds no findings, so nothing was replayed.")
    if ReplayStatus.COULD_NOT_RUN in statuses:
        return PROBLEM
    return FINDING if any(result.failure and not result.known for result in results) else CLEAN


def _replay_on_each(kernels: Kernels, finding: Finding, inputs: Inputs) -> list[Replayed]:
    results = []
    for selected in kernels.for_finding(finding):
        try:
            results.append(replay(kernels.executor(selected, finding), finding, inputs))
        except Unsupported as reason:
            results.append(Replayed(finding, selected.spec.name, ReplayStatus.COULD_NOT_RUN, note=str(reason)))
    return results or [Replayed(finding, finding.target, ReplayStatus.COULD_NOT_RUN, note=kernels.why_none(finding))]


def _print(entry: Entry, corpus_option: Path | None) -> None:
    finding = entry.finding
    say(text.finding_text(finding, finding.seen, finding.cases, finding.source, corpus_option))


def _corpus_option(entry: Entry, default: Corpus) -> Path | None:
    """Returns the --corpus that finds this entry again, if one is needed."""
    root = entry.folder.parent.parent
    return None if root.resolve() in (default.root.resolve(), SHIPPED.root) else root


def show(corpus: Corpus, default: Corpus, name: str) -> int:
    entry = one_entry(corpus, name)
    inputs = entry.inputs(RECIPES)
    _print(entry, _corpus_option(entry, default))
    fields = " ".join(f"{key}={value_text(value)}" for key, value in entry.finding.case.items())
    say(lines("", [("all fields", fields), ("inputs", text.inputs_text(inputs)), ("files", str(entry.folder))]))
    return CLEAN


def shrink(corpus: Corpus, default: Corpus, name: str, kernels: Kernels, seconds: float) -> int:
    entry = one_entry(corpus, name)
    finding, inputs = entry.finding, entry.inputs(RECIPES)
    with kernels:
        candidates = kernels.for_finding(finding)
        if len(candidates) != 1:
            raise UsageError("name one kernel with --target FILE::NAME." if candidates else kernels.why_none(finding))
        (selected,) = candidates
        try:
            executor = kernels.executor(selected, finding)
            rechecked = recheck(executor, finding, inputs)
        except Unsupported as reason:
            raise UsageError(f"cannot run {finding.id} on {selected.spec.name}: {reason}") from None
        if not rechecked.failures:
            word = "NOT SEEN" if rechecked.too_few_calls else "FIXED"
            say(f"{word} {finding.id} passes on {selected.spec.name}, so it was left as it is.")
            return CLEAN
        start = FailingCase(rechecked.prepared.case, rechecked.failures[0], rechecked.steps)
        experiments = Experiments(executor)
        experiments.judge_under(rechecked.prepared.judge.precision)
        explanation = Explainer(experiments).explain(start.case) if finding.kind is Kind.PRECISION else None
        try:
            smallest = (
                smallest_case(experiments, explanation)
                if explanation
                else minimise(experiments, start, seconds=seconds)
            )
        except OnlySlow:
            raise UsageError(f"{finding.id} is slow, not stuck. Raise --timeout.") from None
        result = build_finding(executor, smallest, selected.address, finding.forced)
        if explanation:
            others = [FailingCase.of(Entry.read(folder).finding) for folder in corpus.folders(finding.target)]
            logic_bugs = [other for other in others if other.failure.kind is Kind.WRONG_VALUE]
            result.explained_by = explanation.precision
            result.report.to_accept = to_accept(executor, explanation.precision, logic_bugs)
    is_same_place = result.target == finding.target and finding.output in (None, result.output)
    # Shrinking may show that what looked like rounding is a logic bug.
    is_same_kind = result.kind is finding.kind or {result.kind, finding.kind} == {Kind.PRECISION, Kind.WRONG_VALUE}
    if is_same_place and is_same_kind and entry.folder.parent.parent != SHIPPED.root:
        if result.shrunk or result.case != finding.case:
            result.shrunk |= finding.shrunk
            entry = entry.rewritten(result, RECIPES)
    else:
        # Another kernel's failure, or another failure, is another finding. The original stays.
        result.known = finding.known if is_same_place and result.kind is finding.kind else None
        folder = place_in(corpus, result)
        entry = Entry.read(folder) if (folder / CASE_FILE).exists() else Entry.write(folder, result, RECIPES)
    _print(entry, _corpus_option(entry, default))
    return CLEAN if entry.finding.known else FINDING


def mark_known(corpus: Corpus, name: str, reason: str | None) -> int:
    entry = one_entry(corpus, name)
    entry.finding.known = reason
    entry.update()
    say(f"{entry.finding.id} {'is known, and no longer fails a run' if reason else 'is no longer marked known'}.")
    return CLEAN
