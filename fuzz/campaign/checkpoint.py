"""Keeps a campaign's counts in the state file, and brings them back."""

import hashlib
import json
import time
from collections import Counter
from contextlib import suppress

from tilefuzz.core.errors import UsageError
from tilefuzz.corpus.files import reading
from tilefuzz.corpus.state import REMEDY, Record, State
from tilefuzz.corpus.store import SHIPPED, Corpus, Entry
from tilefuzz.fuzz.campaign.coordinator import Coordinator
from tilefuzz.fuzz.campaign.progress import TaskProgress
from tilefuzz.fuzz.reporting.events import PLAIN_COUNTS, Event, FindingStats, Progress, TargetRun, snapshot

_INTERVAL = 0.5  # seconds, and so the most finished work that kill -9 can undo
_GAPS_KEPT, _POINTS_KEPT = 100, 128


def _key(run: TargetRun) -> str:
    return json.dumps([run.spec.name, run.spec.op, run.against])


def _fingerprint(run: TargetRun) -> str:
    """Bits mean other cells once the target's domains, or a release's cells, have changed."""
    return hashlib.sha256(json.dumps(run.coverage.cells).encode()).hexdigest()[:12]


class Checkpointer:
    def __init__(self, state: State, campaign: int, request: Record, coordinator: Coordinator) -> None:
        self._state, self._campaign, self._request, self._desk = state, campaign, request, coordinator
        self._saved_at = time.monotonic()
        self._saved: dict[str, Record] = {}
        self._gaps: dict[str, tuple[int, Record]] = {}
        self._timelines: dict[str, list[list[float]]] = {}

    def __call__(self, event: Event) -> None:
        if not isinstance(event, Progress) or time.monotonic() - self._saved_at > _INTERVAL:
            self.save()

    def save(self, *, finished: bool = False) -> None:
        records = {_key(run): self._record(account, run) for account in self._desk.accounts for run in account.runs}
        changed = {key: record for key, record in records.items() if record != self._saved.get(key)}
        self._state.save(self._campaign, self._request, self._desk.elapsed, finished, changed)
        self._saved, self._saved_at = records, time.monotonic()

    def _record(self, account: TaskProgress, run: TargetRun) -> Record:
        record, key = snapshot(run), _key(run)
        if run.cases:
            if self._gaps.get(key, (None,))[0] != run.reached:
                gaps = run.coverage.gaps(run.reached)
                more = {"bits": f"{run.reached:x}", "of": _fingerprint(run), "gaps": len(gaps)}
                self._gaps[key] = run.reached, more | {"never_reached": gaps[:_GAPS_KEPT]}
            record["coverage"] |= self._gaps[key][1]
        owed = sorted([each.start, each.stop] for each in (*account.owed, *account.lent.values()) if each)
        return record | {"drawn": account.drawn, "owed": owed, "timeline": self._timeline(key, run.cases)}

    def _timeline(self, key: str, cases: int) -> list[list[float]]:
        """Seconds of the campaign, and cases by then. Points thin out as it goes on."""
        points, now = self._timelines.get(key, []), round(self._desk.elapsed, 2)
        if cases != (points[-1][1] if points else 0):
            # After a pause, as for another target's turn, the line stays level.
            level = [[round(now - _INTERVAL, 2), points[-1][1] if points else 0]]
            points = points + level * (now - (points[-1][0] if points else 0) > 4 * _INTERVAL) + [[now, cases]]
        if len(points) > _POINTS_KEPT:
            points = list({int(point[0] / now * _POINTS_KEPT / 2): point for point in points}.values())
        self._timelines[key] = points
        return points

    def restore(self, corpus: Corpus) -> None:
        records = self._state.targets(self._campaign)
        with reading(self._state.path, REMEDY):
            for account in self._desk.accounts:
                for run in account.runs:
                    if record := records.get(_key(run)):
                        _restore(run, record, corpus)
                        self._timelines[_key(run)] = [[float(at), int(done)] for at, done in record.get("timeline", [])]
                        account.drawn, account.owed = (
                            int(record["drawn"]),
                            {range(*each): None for each in record["owed"]},
                        )


def _restore(run: TargetRun, record: Record, corpus: Corpus) -> None:
    for key in PLAIN_COUNTS:
        setattr(run, key, type(getattr(run, key))(record[key]))
    run.declined, run.now_passing = Counter(record["declined"]), dict(record["now_passing"])
    run.margins = [int(each) for each in record.get("margins", run.margins)]
    if run.cases and record["coverage"]["of"] == _fingerprint(run):
        run.reached = int(record["coverage"]["bits"], 16)
    folders = {each.name: each for source in (SHIPPED, corpus) for each in source.folders(run.spec.name)}
    for each in record["findings"]:
        with suppress(UsageError):  # the lane that reruns it will name the damage
            if folder := folders.get(each["id"]):
                run.findings[each["id"]] = FindingStats(
                    Entry.read(folder), each["new"], each["repeats"], each["found_at_case"]
                )
