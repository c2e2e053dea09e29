"""One target's findings, which one lane at a time may change."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tilefuzz.core.case import Inputs
from tilefuzz.core.errors import UsageError
from tilefuzz.corpus.files import CannotWrite, Lock
from tilefuzz.corpus.finding import Finding
from tilefuzz.corpus.store import SHIPPED, Corpus, Entry
from tilefuzz.fuzz.execute.executor import RECIPES
from tilefuzz.fuzz.reporting.events import Event, Filing, FindingStats, Found, TargetRun
from tilefuzz.fuzz.triage.loop import Bucket


class FindingStore:
    """Lanes share what they have learnt through it. Other runs' findings come in through the corpus."""

    def __init__(self, run: TargetRun, corpus: Corpus, emit: Callable[[Event], None], *, builtin: bool) -> None:
        self._run, self._corpus, self._emit = run, corpus, emit
        self._sources = [SHIPPED] * builtin + [corpus]
        self._buckets: list[Bucket] = []
        self._revision = 0
        self._checked: set[str] = set()
        self._in_hand: set[str] = set()  # written by the lane that has it open
        self._holder: int | None = None
        self._lock: Lock | None = None

    def news(self, since: int) -> tuple[int, list[Bucket] | None]:
        return self._revision, self._buckets if since != self._revision else None

    def unchecked(self) -> list[Path]:
        """The saved findings that no lane has rerun yet."""
        folders = {each.name: each for source in self._sources for each in source.folders(self._run.spec.name)}
        return [folder for name, folder in folders.items() if name not in self._checked and name not in self._in_hand]

    def open(self, lane: int) -> bool:
        """Does not wait. Returns whether the lane now has the findings to itself."""
        if self._holder is not None:
            return False
        # Without a lock the findings of a read-only corpus can still be rerun.
        with contextlib.suppress(CannotWrite, OSError):
            self._lock = self._corpus.lock(self._run.spec.name)
            if not self._lock.take():
                return False
        self._holder = lane
        return True

    def close(self, lane: int, buckets: list[Bucket], checked: list[Path]) -> int:
        """Returns the revision that `buckets` now are."""
        known = {each.id for each in self._buckets}
        self._buckets = list({each.id: each for each in (*self._buckets, *buckets)}.values())
        self._checked |= {each.name for each in checked} | {each.entry.folder.name for each in buckets}
        self._revision += 1
        self.abandon(lane)
        for bucket in buckets:
            if bucket.id not in known:
                sighting = self._run.findings.setdefault(bucket.id, FindingStats(bucket.entry, new=False))
                self._run.now_passing.pop(bucket.id, None)
                self._emit(Found(self._run, sighting))
        return self._revision

    def abandon(self, lane: int) -> None:
        """What the lane had saved but not finished stays, for the next one to pick up."""
        if self._holder == lane:
            self._holder, self._in_hand = None, set()
            if self._lock:
                self._lock.release()

    def read(self, folder: Path) -> tuple[Entry, Inputs] | None:
        try:
            entry = Entry.read(folder)
            return entry, entry.inputs(RECIPES)
        except UsageError as problem:
            if folder.exists():  # else it was pruned a moment ago
                self._run.problems.append(str(problem))
            return None

    def is_own(self, entry: Entry) -> bool:
        """Whether this campaign filed it."""
        sighting = self._run.findings.get(entry.finding.id)
        return sighting is not None and sighting.new

    def passes(self, entry: Entry) -> None:
        finding = entry.finding
        if not (finding.flaky and self.is_own(entry)):  # one quiet spell does not undo what this campaign saw
            self._run.findings.pop(finding.id, None)
            self._run.now_passing[finding.id] = finding.known

    def add(self, finding: Finding) -> Entry:
        run = self._run
        finding.cases = finding.found_at_case = finding.found_at_case and run.cases + 1
        unwritten = Entry(self._corpus.place(finding, RECIPES), finding, {})
        sighting = run.findings.setdefault(finding.id, FindingStats(unwritten, found_at_case=finding.found_at_case))
        try:
            self._emit(Filing())
            sighting.entry = self._corpus.add(finding, RECIPES.inputs_of(finding), RECIPES)
        finally:
            if sighting.entry is unwritten:
                del run.findings[finding.id]
        self._in_hand.add(finding.id)
        return sighting.entry

    def improve(self, entry: Entry, better: Finding) -> Entry:
        """Its id may be in a ticket by now, so it stays."""
        if entry.folder.parents[1] == SHIPPED.root or not (now := _reread(entry)):
            return entry
        entry = now.rewritten(better, RECIPES)
        if sighting := self._run.findings.get(entry.finding.id):
            sighting.entry = entry
        return entry

    def discard(self, entry: Entry) -> None:
        """Drops a failure that was saved before it turned out to be a repeat, or to shrink."""
        self._run.findings.pop(entry.finding.id, None)
        if (now := _reread(entry)) and now.finding.is_provisional and not now.finding.known:
            entry.remove()

    def nearest_valid(self) -> None:
        """Takes in the marks that were set during the run, and writes the counts of new findings."""
        for sighting in self._run.findings.values():
            if now := _reread(sighting.entry):
                sighting.entry = now
                counted = replace(now.finding, seen=sighting.seen, cases=max(self._run.cases, sighting.seen))
                if sighting.new and not now.finding.known and counted != now.finding:
                    now.finding = counted
                    now.update()


def _reread(entry: Entry) -> Entry | None:
    try:
        return Entry.read(entry.folder)
    except UsageError:
        return None
