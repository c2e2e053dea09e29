"""Results as JSON."""

import contextlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilefuzz.core.errors import UsageError

if TYPE_CHECKING:  # `list` has no use for the engine, which is slow to import
    from tilefuzz.fuzz.reporting.events import TargetRun
    from tilefuzz.fuzz.triage.replay import Replayed

Record = dict[str, Any]

_LANGUAGES = {"--json": ("JSON", b"{"), "--junit": ("XML", b"<"), "--out": ("HTML", b"<")}
_MOST_INDENTED = 1000


def check_writable(path: Path | None, option: str = "--json") -> None:
    """Before the run, so that hours of results are not lost to a typo."""
    if path is None:
        return
    nearest = next(each for each in (path, *path.absolute().parents) if each.exists())
    if nearest.is_dir() == (nearest == path) or not os.access(nearest, os.W_OK):
        raise UsageError(f"cannot write {option} {path}. Name a file in a writable folder.")
    language, opening = _LANGUAGES[option]
    if path.is_file() and path.suffix != f".{language.lower()}":
        with contextlib.suppress(OSError), path.open("rb") as file:
            if file.read(1) not in (b"", opening):
                raise UsageError(f"{option} {path} would overwrite a file that is not {language}. Name another.")


def write(path: Path | None, record: Record) -> None:
    if path is not None:
        # Only without indentation does json use its fast encoder.
        is_long = any(isinstance(each, list) and len(each) > _MOST_INDENTED for each in record.values())
        write_text(path, json.dumps({"format": 1, **record}, indent=None if is_long else 1), "--json")


def write_text(path: Path, text: str, option: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {option} {path}: {error.strerror}.") from None


def finding_record(saved: Record, folder: str) -> Record:
    """From the content of its case.json."""
    return {key: saved[key] for key in ("id", "target", "op", "kind", "known", "shrunk", "flaky", "case", "report")} | {
        "earlier_calls": len(saved["before"]), "path": folder, "metrics": saved.get("metrics", {}),
        "against": (saved.get("against") or {}).get("target"), "instructions": saved.get("instructions", {}),
    }  # fmt: skip


def run_record(run: "TargetRun") -> Record:
    findings = [
        finding_record(each.entry.finding.to_json(), str(each.entry.folder))
        | {
            "new": each.new,
            "seen": each.seen + (not each.new),  # its saved case counts too
            "found_at_case": each.found_at_case,
            "shrink_calls": each.entry.finding.shrink_calls * each.new,
        }
        for each in run.findings.values()
    ]
    return {
        "name": run.spec.name, "op": run.spec.op, "ran_on": run.ran_on, "framework": run.version,
        "against": run.against or None,
        "skipped": run.skipped or None, "cases": run.cases, "seconds": round(run.seconds, 2),
        "vacuous": run.vacuous, "rejected": run.rejected, "declined": run.declined.total(),
        "declined_because": dict(run.declined), "avoided": run.avoided, "too_slow": run.too_slow,
        "closest_to_bound": run.closest, "not_tried": run.space.not_tried(), "now_passing": list(run.now_passing),
        "findings": findings, "coverage": {
            "reached": run.reached.bit_count(), "cells": len(run.coverage.cells),
            "never_reached": run.coverage.gaps(run.reached),
        },
    }  # fmt: skip


def replay_record(result: "Replayed") -> Record:
    return {
        "id": result.finding.id, "target": result.target, "status": result.status, "known": result.known,
        "kind": result.failure.kind if result.failure else None, "note": result.note, "ran_on": result.ran_on,
        "rate": result.rate, "stale_mark": result.has_stale_mark,
    }  # fmt: skip
