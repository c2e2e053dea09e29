"""The coordinator's store of one target's findings, through which all jobs file them and learn of them."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilefuzz.core.errors import UsageError
from tilefuzz.core.failure import Kind
from tilefuzz.corpus.files import CannotWrite, Lock
from tilefuzz.corpus.finding import Finding
from tilefuzz.corpus.store import CASE_FILE, SHIPPED, Corpus, Entry, make_folder
from tilefuzz.fuzz.execute.prepared import RECIPES
from tilefuzz.fuzz.reporting.events import AboutToSave, Compared, Found, Listener
from tilefuzz.fuzz.reporting.results import FindingStats, TargetRun
from tilefuzz.fuzz.triage import messages
from tilefuzz.fuzz.triage.dedup import same_bug
from tilefuzz.fuzz.triage.failing_case import FailingCase
from tilefuzz.fuzz.triage.messages import Bucket, Findings, Message, Saved

# Beside the saved one, a bucket keeps this many of its latest smallest cases.
_MOST_CASES = 32
# Another run holds a target's lock for milliseconds, unless it is suspended.
_LOCK_SECONDS = 5.0


def place_in(corpus: Corpus, finding: Finding) -> Path:
    """Gives a finding its id, and returns its folder, which is free or holds this very finding."""
    failing = FailingCase.of(finding)
    return corpus.place(finding, RECIPES, lambda there: bool(same_bug(FailingCase.of(there), failing, is_marked=True)))


class FindingStore:
    """Other runs may share the corpus, and their findings come in through it.

    Whoever is shrinking a provisional finding holds a lock on its folder. One without a lock was left by a run that
    ended too soon, and the next to come finishes it.
    """

    def __init__(
        self, run: TargetRun, corpus: Corpus, emit: Listener, stop: Callable[[str], None], *, builtin: bool
    ) -> None:
        """`stop` is told if the corpus cannot be written. Findings are then kept in memory until `finish`."""
        self._run, self._corpus, self._emit, self._stop = run, corpus, emit, stop
        self._corpora = [SHIPPED, corpus] if builtin else [corpus]
        self._buckets: dict[str, Bucket] = {}
        self._revision = 0
        self._checked: set[str] = set()  # the names of folders that need no rerun
        self._claims: dict[str, tuple[int, Lock]] = {}  # by the name of the folder, each with its job

    def handle(self, job: int, message: Message[Any]) -> Any:
        match message:
            case messages.GetFindings():
                buckets = None if message.revision == self._revision else list(self._buckets.values())
                return Findings(self._revision, buckets, self._unchecked())
            case messages.Load():
                return self._load(job, message.folder)
            case messages.Checked():
                self._record_recheck(message)
            case messages.SaveProvisional():
                return self._save(job, message.finding)
            case messages.DiscardProvisional():
                self._discard(job, message.entry)
            case messages.AddFinding():
                return self._add(job, message)
            case messages.ExtendFinding():
                self._extend(message)
            case messages.RevisePrecision():
                self._revise(message)
            case messages.Doing():
                self._run.doing = message.activity
            case messages.Explain():
                self._emit(Compared(self._run, message.text))
            case _:
                raise TypeError(f"a store has no use for {message!r}")
        return None

    def _unchecked(self) -> list[Path]:
        """Returns the saved findings that no job has rerun, without those that someone is shrinking."""
        folders = {folder.name: folder for corpus in self._corpora for folder in corpus.folders(self._run.spec.name)}
        return [
            folder
            for name, folder in folders.items()
            if name not in self._checked and name not in self._claims and not _is_being_shrunk(folder)
        ]

    def _claim(self, job: int, folder: Path) -> bool:
        """Locks a provisional finding for a job. Returns False if someone else has it."""
        if folder.name not in self._claims:
            lock = Lock(folder)
            with contextlib.suppress(OSError):  # then nobody else can lock it either
                if not lock.take():
                    return False
            self._claims[folder.name] = job, lock
        return self._is_claimed_by(job, folder)

    def _is_claimed_by(self, job: int, folder: Path) -> bool:
        return folder.name in self._claims and self._claims[folder.name][0] == job

    def _release(self, name: str) -> None:
        if name in self._claims:
            self._claims.pop(name)[1].release()

    def release_claims(self, job: int) -> None:
        """Leaves what a job had saved but not finished for the next one to pick up."""
        for name in [name for name, (holder, _) in self._claims.items() if holder == job]:
            self._release(name)

    def _load(self, job: int, folder: Path) -> Saved | None:
        if folder.name in self._checked or not (folder / CASE_FILE).exists():
            return None
        try:
            entry = Entry.read(folder)
            inputs = entry.inputs(RECIPES)
        except UsageError as problem:
            if (folder / CASE_FILE).exists():  # or else it was removed a moment ago
                self._checked.add(folder.name)
                self._run.problems.append(str(problem))
            return None
        if entry.finding.is_provisional and not self._claim(job, folder):
            return None
        return Saved(entry, inputs)

    def _is_new(self, entry: Entry) -> bool:
        stats = self._run.findings.get(entry.finding.id)
        return stats is not None and stats.new

    def _record_recheck(self, checked: messages.Checked) -> None:
        """Records whether a saved finding still fails."""
        entry, finding = checked.entry, checked.entry.finding
        self._checked.add(entry.folder.name)
        self._release(entry.folder.name)
        if finding.id in self._buckets:  # another job has seen it fail
            return
        if checked.cases:
            self._publish(Bucket(entry, checked.cases, self._is_new(entry), checked.explained_by))
        # A flaky finding that this campaign filed stays, even if its case passes this time.
        elif checked.passes and not (finding.flaky and self._is_new(entry)):
            self._run.findings.pop(finding.id, None)
            if not entry.folder.is_relative_to(SHIPPED.root):  # a built-in's fault may need other hardware
                self._run.now_passing[finding.id] = finding.known

    def _publish(self, bucket: Bucket) -> None:
        self._buckets[bucket.id] = bucket
        self._revision += 1
        self._checked.add(bucket.entry.folder.name)
        self._release(bucket.entry.folder.name)
        self._run.now_passing.pop(bucket.id, None)
        stats = self._run.findings.setdefault(bucket.id, FindingStats(bucket.entry, new=False))
        stats.entry = bucket.entry
        self._emit(Found(self._run, stats))

    def _save(self, job: int, finding: Finding) -> Entry:
        """Writes a finding, unless it is there already, and claims its folder for the job."""
        run = self._run
        finding.cases = finding.found_at_case = run.cases + 1 if finding.found_at_case else 0
        folder = place_in(self._corpus, finding)
        is_provisional_there = self._is_claimed_by(job, folder)
        if (folder / CASE_FILE).exists() and not is_provisional_there:
            entry = Entry.read(folder)
            run.findings.setdefault(finding.id, FindingStats(entry, found_at_case=finding.found_at_case))
            return entry
        unwritten = Entry(folder, finding, {})
        stats = run.findings.setdefault(finding.id, FindingStats(unwritten, found_at_case=finding.found_at_case))
        self._emit(AboutToSave())
        with self._stopping_if_unwritable():
            make_folder(folder)
            self._claim(job, folder)
            stats.entry = Entry.write(folder, finding, RECIPES)
        return stats.entry

    @contextlib.contextmanager
    def _stopping_if_unwritable(self) -> Iterator[None]:
        try:
            yield
        except CannotWrite as problem:
            self._stop(str(problem))

    def _rewrite(self, entry: Entry, better: Finding) -> Entry:
        """Replaces the case of a finding, on disk if that can be done, and otherwise in memory."""
        entry = _reread(entry) or entry
        with self._stopping_if_unwritable():
            return entry.rewritten(better, RECIPES)
        return Entry(entry.folder, entry.with_case_of(better), {})

    def _discard(self, job: int, entry: Entry) -> None:
        if entry.finding.id in self._buckets:
            return
        self._run.findings.pop(entry.finding.id, None)
        if self._is_claimed_by(job, entry.folder):
            now = _reread(entry)
            is_replaced = all(bucket.entry.inputs_record for bucket in self._buckets.values())
            if now and now.finding.is_provisional and not now.finding.known and is_replaced:
                with self._stopping_if_unwritable():
                    entry.remove()
            self._release(entry.folder.name)

    def _add(self, job: int, message: messages.AddFinding) -> str | None:
        with self._locked():
            if message.revision != self._revision or self._unchecked():
                return None
            if message.replaces and _reread(message.replaces):
                entry = self._rewrite(message.replaces, message.finding)
            else:
                entry = self._save(job, message.finding)
            if entry.finding.id in self._buckets:  # two bugs that the corpus cannot tell apart share a finding
                self._extend(messages.ExtendFinding(entry.finding.id, message.cases))
            else:
                self._publish(Bucket(entry, message.cases, self._is_new(entry), message.finding.explained_by))
        return entry.finding.id

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Keeps other runs from adding a finding between this one's last look at the corpus and its own addition."""
        deadline = time.monotonic() + _LOCK_SECONDS
        with contextlib.ExitStack() as stack:
            # Without the lock a bug may be filed twice, which is better than not at all.
            with contextlib.suppress(CannotWrite, OSError):
                lock = self._corpus.lock(self._run.spec.name)
                stack.callback(lock.release)
                while not lock.take() and time.monotonic() < deadline:
                    time.sleep(0.01)
            yield

    def _extend(self, message: messages.ExtendFinding) -> None:
        bucket = self._buckets[message.id]
        saved, *others = message.cases + bucket.cases if message.better else bucket.cases + message.cases
        bucket.cases = [saved, *others[-_MOST_CASES:]]
        if message.better:
            bucket.entry = self._rewrite(bucket.entry, message.better)
            if stats := self._run.findings.get(bucket.id):
                stats.entry = bucket.entry
        self._revision += 1

    def _revise(self, message: messages.RevisePrecision) -> None:
        bucket = self._buckets[message.id]
        bucket.explained_by = message.explained_by
        self._revision += 1
        if message.to_accept is None or bucket.entry.folder.is_relative_to(SHIPPED.root):
            return
        bucket.entry = self._run.findings[bucket.id].entry = _reread(bucket.entry) or bucket.entry
        finding = bucket.entry.finding
        finding.explained_by, finding.report.to_accept = message.explained_by, message.to_accept
        if message.explained_by is None:
            finding.kind, finding.report.cause = Kind.WRONG_VALUE, ""
        if bucket.entry.inputs_record:
            with self._stopping_if_unwritable():
                bucket.entry.update()

    def finish(self) -> None:
        """Reads the marks that were set during the run, and writes how often each new finding was seen."""
        for stats in self._run.findings.values():
            if not stats.entry.inputs_record:
                self._write_at_last(stats)
        for stats in self._run.findings.values():
            if stats.entry.inputs_record and (now := _reread(stats.entry)):
                stats.entry = now
                counted = replace(now.finding, seen=stats.seen, cases=max(self._run.cases, stats.seen))
                if stats.new and not now.finding.known and counted != now.finding:
                    now.finding = counted
                    now.update()

    def _write_at_last(self, stats: FindingStats) -> None:
        """Tries once more to write a finding: in its corpus, or else in a new one in the temporary folder."""
        folder, finding = stats.entry.folder, stats.entry.finding
        with contextlib.suppress(CannotWrite):
            stats.entry = Entry.write(folder, finding, RECIPES)
            return
        with contextlib.suppress(CannotWrite, OSError):
            other = Path(tempfile.mkdtemp(prefix="tilefuzz-corpus-"))
            stats.entry = Entry.write(other / folder.parent.name / folder.name, finding, RECIPES)
            stats.other_corpus = other


def _reread(entry: Entry) -> Entry | None:
    try:
        return Entry.read(entry.folder)
    except UsageError:
        return None


def _is_being_shrunk(folder: Path) -> bool:
    """Whether another run has claimed a provisional finding."""
    try:
        if not Entry.read(folder).finding.is_provisional:
            return False
        lock = Lock(folder)
        is_free = lock.take()
    except (UsageError, OSError):
        return False
    lock.release()
    return not is_free
