"""`tilefuzz merge` and `tilefuzz prune`."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

from tilefuzz.core.errors import Unsupported, UsageError
from tilefuzz.core.ops import find_op
from tilefuzz.corpus import merge
from tilefuzz.corpus.files import CannotWrite
from tilefuzz.corpus.store import Corpus, Entry
from tilefuzz.fuzz.cli.commands import CLEAN, PROBLEM
from tilefuzz.fuzz.cli.commands.kernels import Kernels
from tilefuzz.fuzz.cli.commands.saved import locate
from tilefuzz.fuzz.execute.cache import PLAIN, CachedExecutor
from tilefuzz.fuzz.execute.executor import RECIPES
from tilefuzz.fuzz.reporting.terminal import complain, count, say
from tilefuzz.fuzz.triage import minimise
from tilefuzz.fuzz.triage.dedup import FailingCase, explains
from tilefuzz.fuzz.triage.replay import Status, failures_now, is_saved_failure, method_for, replay


def _whole(folders: Iterable[Path], problems: list[str]) -> Iterator[Entry]:
    for folder in folders:
        try:
            entry = Entry.read(folder)
            entry.inputs(RECIPES)
            yield entry
        except UsageError as problem:
            problems.append(str(problem))


def _finish(summary: str, problems: list[str]) -> int:
    say(summary)
    for problem in dict.fromkeys(problems):
        complain(problem)
    return PROBLEM if problems else CLEAN


def _take_mark(kept: Entry, twin: Entry) -> None:
    reason = twin.finding.known
    if reason and reason not in (kept.finding.known or ""):
        kept.finding.known = "; ".join(filter(None, [kept.finding.known, reason]))
        kept.update()


def merge_corpora(corpus: Corpus, sources: list[Path]) -> int:
    folders = []
    for source in sources:
        if not source.is_dir():
            raise UsageError(f"there is no corpus at {source}. Name the folders to merge from.")
        folders += Corpus(source).folders() or (locate(corpus, str(source)) if any(source.glob("[!.]*")) else [])
    corpus.check_writable()
    problems: list[str] = []
    there = {merge.identity(each): each for each in _whole(corpus.folders(), problems)}
    counts = Counter[str]()
    for entry in _whole(dict.fromkeys(folders), problems):
        if twin := there.get(key := merge.identity(entry)):
            _take_mark(twin, entry)
            counts["twins"] += 1
            continue
        there[key] = copy = merge.copy_into(corpus, entry)
        counts["added"] += 1
        if copy.finding.id != entry.finding.id:
            say(f"{entry.folder} is now {copy.finding.id}, since another finding has its id.")
    added = count(counts["added"], "finding")
    return _finish(f"Added {added} to {corpus.root}; {counts['twins']:,} it had already.", problems)


def prune(corpus: Corpus, kernels: Kernels, *, fixed: bool, dry_run: bool) -> int:
    if not corpus.root.is_dir():
        raise UsageError(f"there is no corpus at {corpus.root}. Name one with --corpus.")
    problems: list[str] = []
    # Of two that show one fault, the first stays.
    entries = sorted(_whole(corpus.folders(), problems), key=_preference)
    removed, untested = 0, []

    def drop(entry: Entry, reason: str) -> None:
        nonlocal removed
        removed += 1
        say(f"{entry.finding.id} of {entry.finding.target} {reason}")
        if not dry_run:
            entry.remove()

    distinct: dict[str, Entry] = {}
    for entry in entries:
        if (twin := distinct.setdefault(merge.identity(entry), entry)) is not entry:
            if not dry_run:
                _take_mark(twin, entry)
            drop(entry, f"is identical to {twin.finding.id}")
    with kernels:
        for target, group in groupby(distinct.values(), lambda each: each.finding.target):
            try:
                for entry, reason in _superfluous(kernels, list(group), fixed=fixed):
                    drop(entry, reason)
            except Unsupported:
                untested.append(target)
            except CannotWrite:
                raise
            except UsageError as problem:
                problems.append(str(problem))
    for path in () if dry_run else list(merge.leftovers(corpus)):
        merge.remove_leftover(path)
    if untested:
        say(f"SKIPPED rerunning the findings of {', '.join(untested)} · name their kernels with --target")
    verb = "Would remove" if dry_run else "Removed"
    return _finish(f"{verb} {removed:,} of {count(len(entries), 'finding')}.", problems)


def _preference(entry: Entry) -> tuple[object, ...]:
    finding = entry.finding
    work = find_op(finding.case.op).cost(finding.case)
    return finding.target, not finding.known, not finding.shrunk, work, finding.id


def _superfluous(kernels: Kernels, entries: list[Entry], *, fixed: bool) -> Iterator[tuple[Entry, str]]:
    """One target's findings that can go. Raises Unsupported if its kernel is not at hand."""
    kept: list[tuple[Entry, FailingCase]] = []
    for entry in entries if fixed or len(entries) > 1 else ():
        finding = entry.finding
        selected = next((each for each in kernels.for_finding(finding) if each.spec.name == finding.target), None)
        if selected is None:
            raise Unsupported
        executor = kernels.executor(selected, finding)
        # Only where it failed does passing mean anything, and a flaky one may pass by luck.
        same_place = finding.report.ran_on.startswith(f"{executor.ran_on},")
        if fixed and same_place and not finding.flaky and replay(executor, entry).status is Status.FIXED:
            yield entry, "is fixed"
            continue
        if (
            method_for(finding) != PLAIN
            or executor.space.nearest_valid(finding.case) != finding.case
            or finding.against
        ):
            continue
        prober = CachedExecutor(executor)
        with contextlib.suppress(Unsupported), prober.budget(minimise.SHRINK_SECONDS):
            found = failures_now(executor, executor.subject(finding.case, entry.inputs(RECIPES)), finding, PLAIN)
            if len(found) != 1 or not is_saved_failure(found[0], finding) or found[0].slow_to_repeat:
                continue
            witness = minimise.witness_for(prober, finding.case, found[0], PLAIN, study_it=finding.shrunk)
            other = next((other for other, known in kept if _is_one_fault(prober, known, witness)), None)
            if other and finding.known in (None, other.finding.known):
                yield entry, f"shows the same fault as {other.finding.id}"
            elif witness.trigger.complete and not finding.forced:
                kept.append((entry, witness))


def _is_one_fault(prober: CachedExecutor, kept: FailingCase, other: FailingCase) -> bool:
    """Two smallest cases must each explain the other, which is more than a run asks of a repeat."""
    if prober.space.nearest_valid(kept.case) != kept.case or not explains(prober, kept, other.case, other.failure):
        return False
    is_mutual = not other.trigger.complete or explains(prober, other, kept.case, kept.failure)
    return is_mutual and not prober.is_out_of_budget
