"""`tilefuzz merge` and `tilefuzz prune`."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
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
from tilefuzz.fuzz.execute.prepared import RECIPES
from tilefuzz.fuzz.reporting.terminal import complain, count, say
from tilefuzz.fuzz.triage.dedup import Answer, Decision, same_bug
from tilefuzz.fuzz.triage.experiments import PLAIN, Experiments
from tilefuzz.fuzz.triage.failing_case import FailingCase
from tilefuzz.fuzz.triage.minimise import SHRINK_SECONDS, add_neighbours_and_rule
from tilefuzz.fuzz.triage.recheck import recheck


def _undamaged(folders: Iterable[Path], problems: list[str]) -> Iterator[Entry]:
    """Yields the findings that can be read whole, and adds a problem for each other one."""
    for folder in folders:
        try:
            entry = Entry.read(folder)
            entry.inputs(RECIPES)
        except UsageError as problem:
            problems.append(str(problem))
        else:
            yield entry


def _finish(summary: str, problems: list[str]) -> int:
    say(summary)
    for problem in dict.fromkeys(problems):
        complain(problem)
    return PROBLEM if problems else CLEAN


class _Distinct:
    """Findings of which no two are identical. No kernel runs, so nothing less counts as the same bug."""

    def __init__(self) -> None:
        self._by_inputs = defaultdict[str, list[Entry]](list)

    def add(self, entry: Entry) -> None:
        self._by_inputs[merge.inputs_key(entry)].append(entry)

    def twin_of(self, entry: Entry) -> Entry | None:
        failing = FailingCase.of(entry.finding)
        for other in self._by_inputs[merge.inputs_key(entry)]:
            if same_bug(FailingCase.of(other.finding), failing).answer is Answer.IDENTICAL:
                return other
        return None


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
    distinct, added, twins = _Distinct(), 0, 0
    for entry in _undamaged(corpus.folders(), problems):
        distinct.add(entry)
    for entry in _undamaged(dict.fromkeys(folders), problems):
        if twin := distinct.twin_of(entry):
            _take_mark(twin, entry)
            twins += 1
            continue
        distinct.add(copy := merge.copy_into(corpus, entry))
        added += 1
        if copy.finding.id != entry.finding.id:
            say(f"{entry.folder} is now {copy.finding.id}, since another finding has its id.")
    return _finish(f"Added {count(added, 'finding')} to {corpus.root}; {twins:,} it had already.", problems)


def prune(corpus: Corpus, kernels: Kernels, *, fixed: bool, dry_run: bool, verbose: bool) -> int:
    if not corpus.root.is_dir():
        raise UsageError(f"there is no corpus at {corpus.root}. Name one with --corpus.")
    problems: list[str] = []
    entries = sorted(_undamaged(corpus.folders(), problems), key=_preference)
    removed: list[Entry] = []

    def remove(entry: Entry, reason: str) -> None:
        removed.append(entry)
        say(f"{entry.finding.id} of {entry.finding.target} {reason}")
        if not dry_run:
            entry.remove()

    distinct, to_rerun, untested = _Distinct(), [], []
    for entry in entries:
        if twin := distinct.twin_of(entry):
            if not dry_run:
                _take_mark(twin, entry)
            remove(entry, f"is identical to {twin.finding.id}")
        else:
            distinct.add(entry)
            to_rerun.append(entry)
    explain = say if verbose else lambda text: None
    with kernels:
        for target, group in groupby(to_rerun, lambda entry: entry.finding.target):
            try:
                for entry, reason in _superfluous(kernels, list(group), explain, fixed=fixed):
                    remove(entry, reason)
            except Unsupported:
                untested.append(target)
            except CannotWrite:
                raise
            except UsageError as problem:
                problems.append(str(problem))
    if not dry_run:
        for path in list(merge.leftovers(corpus)):
            merge.remove_leftover(path)
    if untested:
        say(f"SKIPPED rerunning the findings of {', '.join(untested)} · name their kernels with --target")
    verb = "Would remove" if dry_run else "Removed"
    return _finish(f"{verb} {len(removed):,} of {count(len(entries), 'finding')}.", problems)


def _preference(entry: Entry) -> tuple[object, ...]:
    """Returns a sort key. Of two findings that show one bug, the one that comes first stays."""
    finding = entry.finding
    cost = find_op(finding.case.op).cost(finding.case)
    return finding.target, not finding.known, not finding.shrunk, cost, finding.id


def _superfluous(
    kernels: Kernels, entries: list[Entry], explain: Callable[[str], None], *, fixed: bool
) -> Iterator[tuple[Entry, str]]:
    """Yields the findings of one target that can go, each with the reason. Raises Unsupported without its kernel."""
    if len(entries) == 1 and not fixed:
        return
    kept: list[tuple[Entry, FailingCase]] = []
    for entry in entries:
        finding = entry.finding
        own = [selected for selected in kernels.for_finding(finding) if selected.spec.name == finding.target]
        if not own:
            raise Unsupported
        experiments = Experiments(kernels.executor(own[0], finding))
        with contextlib.suppress(Unsupported), experiments.for_at_most(SHRINK_SECONDS):
            # Only where it failed does passing mean anything, and a flaky one may pass by luck.
            is_same_place = finding.ran_on.label == experiments.executor.runner.ran_on.label
            may_be_fixed = fixed and is_same_place and not finding.flaky
            rechecked = recheck(experiments.executor, finding, entry.inputs(RECIPES), thorough=may_be_fixed)
            if may_be_fixed and not rechecked.failures:
                yield entry, "is fixed"
            if not rechecked.decision or rechecked.steps != PLAIN or rechecked.prepared.case != finding.case:
                continue
            failure, *others = rechecked.failures
            # A case that shows more than this one bug may be all that is left of another.
            shows_more = any(not failure.output or other.output in (None, failure.output) for other in others)
            if shows_more or failure.slow_to_repeat or finding.against:
                continue
            failing = FailingCase(finding.case, failure)
            if finding.shrunk:
                add_neighbours_and_rule(experiments, failing)
            for other, known in kept:
                decision = _each_repeats_the_other(experiments, known, failing)
                is_same = decision.answer is Answer.SAME
                verb = "is the same bug as" if is_same else "is a different bug from"
                explain(f"{finding.id} {verb} {other.finding.id}: {decision.reason}")
                if is_same and finding.known in (None, other.finding.known):
                    yield entry, f"shows the same bug as {other.finding.id}"
                    break
            else:
                if failing.neighbours.is_complete and not finding.forced:
                    kept.append((entry, failing))


def _each_repeats_the_other(experiments: Experiments, kept: FailingCase, other: FailingCase) -> Decision:
    """Asks more than a run does of a repeat, since a finding is about to be deleted."""
    if experiments.space.nearest_valid(kept.case) != kept.case:
        return Decision(Answer.DIFFERENT, "their domains differ")
    decision = same_bug(kept, other, experiments)
    if decision.answer is Answer.SAME and other.neighbours.is_complete:
        return same_bug(other, kept, experiments)
    return decision
