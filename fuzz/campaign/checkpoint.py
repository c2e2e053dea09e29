"""Keeps a campaign's counts in the state file, and brings them back."""

import hashlib
import json
import time
from collections import Counter
from contextlib import suppress

from tilefuzz.core.element_counts import ElementCounts
from tilefuzz.core.errors import UsageError
from tilefuzz.corpus.files import reading
from tilefuzz.corpus.state import REMEDY, Record, State
from tilefuzz.corpus.store import SHIPPED, Corpus, Entry
from tilefuzz.fuzz.campaign.coordinator import Coordinator
from tilefuzz.fuzz.campaign.progress import TaskProgress
from tilefuzz.fuzz.reporting.events import AboutToSave, Event, Finished, Found, Progress
from tilefuzz.fuzz.reporting.results import STATE_KEYS, FindingStats, TargetRun, snapshot

_INTERVAL = 0.5  # seconds, and so the most finished work that kill -9 can undo
_GAPS_KEPT, _POINTS_KEPT = 100, 128


def _key(run: TargetRun) -> str:
    return json.dumps([run.spec.name, run.spec.op, run.against])


def _fingerprint(run: TargetRun) -> str:
    """Returns a digest of the cells. Saved bits mean other cells once the domains, or a release's cells, change."""
    return hashlib.sha256(json.dumps(run.coverage.cells).encode()).hexdigest()[:12]


class Checkpointer:
    """A listener that saves the coordinator's counts twice a second, and whenever a finding changes."""

    def __init__(self, state: State, campaign: int, request: Record, coordinator: Coordinator) -> None:
        self._state, self._campaign, self._request, self._coordinator = state, campaign, request, coordinator
        self._saved_at = time.monotonic()
        self._saved: dict[str, Record] = {}
        self._gaps: dict[str, tuple[int, Record]] = {}  # each with the cells reached when it was worked out
        self._timelines: dict[str, list[list[float]]] = {}

    def __call__(self, event: Event) -> None:
        is_due = isinstance(event, Progress) and time.monotonic() - self._saved_at > _INTERVAL
        if is_due or isinstance(event, AboutToSave | Found | Finished):
            try:
                self.save()
            except UsageError as problem:  # a failure that a job has in hand must still be reported
                self._coordinator.stop(str(problem))

    def save(self, *, finished: bool = False) -> None:
        """Saves the counts, in a new file if someone has deleted the old one. Raises UsageError."""
        try:
            if not self._state.has_gone:
                return self._save(finished)
        except UsageError:
            if not self._state.has_gone:
                raise
        self._state.reopen()
        self._campaign, self._saved = self._state.begin(self._request), {}
        return self._save(finished)

    def _save(self, finished: bool) -> None:
        records = {_key(run): self._record(task, run) for task in self._coordinator.tasks for run in task.runs}
        changed = {key: record for key, record in records.items() if record != self._saved.get(key)}
        self._state.save(self._campaign, self._request, self._coordinator.elapsed, finished, changed)
        self._saved, self._saved_at = records, time.monotonic()

    def _record(self, task: TaskProgress, run: TargetRun) -> Record:
        record, key = snapshot(run), _key(run)
        if run.cases:
            if key not in self._gaps or self._gaps[key][0] != run.reached:
                gaps = run.coverage.gaps(run.reached)
                details = {"bits": f"{run.reached:x}", "of": _fingerprint(run), "gaps": len(gaps)}
                self._gaps[key] = run.reached, details | {"never_reached": gaps[:_GAPS_KEPT]}
            record["coverage"] |= self._gaps[key][1]
        unfinished = sorted([span.start, span.stop] for span in (*task.requeued, *task.assigned.values()) if span)
        return record | {"drawn": task.drawn, "owed": unfinished, "timeline": self._timeline(key, run.cases)}

    def _timeline(self, key: str, cases: int) -> list[list[float]]:
        """Returns points of the campaign's seconds and the target's cases by then. They thin out as it goes on."""
        points, now = list(self._timelines.get(key, [])), round(self._coordinator.elapsed, 2)
        last_time, last_cases = points[-1] if points else (0, 0)
        if cases != last_cases:
            if now - last_time > 4 * _INTERVAL:  # during a pause, as for another target's turn, the line stays level
                points.append([round(now - _INTERVAL, 2), last_cases])
            points.append([now, cases])
        if len(points) > _POINTS_KEPT:
            points = list({int(point[0] / now * _POINTS_KEPT / 2): point for point in points}.values())
        self._timelines[key] = points
        return points

    def restore(self, corpus: Corpus) -> None:
        """Gives the coordinator the counts that were saved for this campaign."""
        records = self._state.targets(self._campaign)
        with reading(self._state.path, REMEDY):
            for task in self._coordinator.tasks:
                for run in task.runs:
                    if record := records.get(_key(run)):
                        _restore(run, record, corpus)
                        timeline = record.get("timeline", [])
                        self._timelines[_key(run)] = [[float(seconds), int(cases)] for seconds, cases in timeline]
                        task.drawn = int(record["drawn"])
                        task.requeued = {range(*span): None for span in record["owed"]}


def _restore(run: TargetRun, record: Record, corpus: Corpus) -> None:
    for attribute, key in STATE_KEYS.items():
        setattr(run, attribute, type(getattr(run, attribute))(record[key]))
    run.declined, run.notes = Counter(record["declined"]), Counter(record.get("notes", {}))
    run.elements = {name: ElementCounts(*map(int, counts)) for name, counts in record.get("elements", {}).items()}
    run.without_launch = int(record.get("without_launch", 0))
    run.largest = {name: int(size) for name, size in record.get("largest", {}).items() if name in run.space.fields}
    run.configs = {kernel: (set(ran), int(count)) for kernel, (ran, count) in record.get("configs", {}).items()}
    run.sampled, run.huge = int(record.get("sampled", 0)), dict(record.get("huge_tensors", {}))
    run.now_passing = dict(record["now_passing"])
    run.margins = list(map(int, record.get("margins", run.margins)))
    if run.cases and record["coverage"]["of"] == _fingerprint(run):
        run.reached = int(record["coverage"]["bits"], 16)
    folders = {folder.name: folder for source in (SHIPPED, corpus) for folder in source.folders(run.spec.name)}
    for saved in record["findings"]:
        with suppress(UsageError):  # the job that reruns it will name the damage
            if folder := folders.get(saved["id"]):
                stats = FindingStats(Entry.read(folder), saved["new"], saved["repeats"], saved["found_at_case"])
                run.findings[saved["id"]] = stats
