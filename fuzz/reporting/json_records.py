"""Results as JSON."""

import contextlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilefuzz.core.errors import UsageError
from tilefuzz.corpus.finding import with_structured_fields
from tilefuzz.fuzz.reporting.declaration_text import inferred_text
from tilefuzz.fuzz.reporting.refusals import suggested_where

if TYPE_CHECKING:  # `list` has no use for Hypothesis, which these import and which is slow to load
    from tilefuzz.fuzz.reporting.results import CampaignResult, Replayed, TargetRun

Record = dict[str, Any]

FORMAT = 1
_LANGUAGES = {"--json": ("JSON", b"{"), "--junit": ("XML", b"<"), "--out": ("HTML", b"<")}
_MOST_INDENTED = 1000


def check_writable(path: Path | None, option: str = "--json") -> None:
    """Raises UsageError unless results may be written there. Call it first, so that a typo does not lose a run."""
    if path is None:
        return
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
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
        is_long = any(isinstance(value, list) and len(value) > _MOST_INDENTED for value in record.values())
        write_text(path, json.dumps({"format": FORMAT, **record}, indent=None if is_long else 1), "--json")


def write_text(path: Path, text: str, option: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {option} {path}: {error.strerror}.") from None


def finding_record(saved: Record, folder: str) -> Record:
    """Returns a finding as `--json` shows it, given the content of its case.json."""
    saved = with_structured_fields(saved)
    copied = ("id", "target", "op", "kind", "output", "known", "shrunk", "flaky", "case", "report")
    return {key: saved[key] for key in copied} | {
        "earlier_calls": len(saved["before"]),
        "path": folder,
        "rate": saved.get("rate"),
        "rule": saved.get("rule"),
        "needs_other_shape": saved.get("needs_other_shape"),
        "metrics": saved.get("metrics", {}),
        "against": (saved.get("against") or {}).get("target"),
        "instructions": saved.get("instructions", {}),
    }


def campaign_record(result: "CampaignResult") -> Record:
    return {"seed": result.seed, "targets": [run_record(run) for run in result.runs]}


def run_record(run: "TargetRun") -> Record:
    findings = []
    for stats in run.findings.values():
        finding = stats.entry.finding
        counts = {
            "new": stats.new,
            "seen": stats.seen if stats.new else stats.seen + 1,  # its saved case counts too
            "found_at_case": stats.found_at_case,
            "shrink_calls": finding.shrink_calls if stats.new else 0,
        }
        findings.append(finding_record(finding.to_json(), str(stats.entry.folder)) | counts)
    return {
        "name": run.spec.name,
        "op": run.spec.op,
        "status": run.status,
        "inconclusive_because": run.doubts if run.status == "inconclusive" else [],
        "outputs": [_output_record(run, name) for name in run.space.op.output_names(run.space.optional)],
        "notes": dict(run.notes),
        "inferred": inferred_text(run.space.op) or None,
        "without_launch": run.without_launch,
        "ran_on": run.ran_on,
        "framework": run.version,
        "against": run.against or None,
        "skipped": run.skipped or None,
        "cases": run.cases,
        "seconds": round(run.seconds, 2),
        "vacuous": run.undecided,
        "rejected": run.rejected,
        "declined": run.declined.total(),
        "declined_because": dict(run.declined),
        "suggested_where": {line: where for line in run.refused if (where := suggested_where(run, line))},
        "avoided": run.avoided,
        "too_slow": run.too_slow,
        "sampled": run.sampled,
        "huge_tensors": {axis: {"ran": not problem, "because": problem or None} for axis, problem in run.huge.items()},
        "not_reached": run.out_of_reach,
        "triton_configs": {kernel: {"ran": len(ran), "of": count} for kernel, (ran, count) in run.configs.items()},
        "closest_to_bound": run.closest,
        "not_tried": run.space.not_tried(),
        "now_passing": list(run.now_passing),
        "findings": findings,
        "coverage": {
            "reached": run.reached.bit_count(),
            "cells": len(run.coverage.cells),
            "never_reached": run.coverage.gaps(run.reached),
        },
    }


def _output_record(run: "TargetRun", name: str) -> Record:
    counts = run.elements.get(name)
    return {
        "name": name,
        "undecided": counts.undecided_share if counts else 0.0,
        "overflowed": counts.overflowed if counts else 0,
        "statistical": counts.statistical / counts.total if counts and counts.total else 0.0,
    }


def replay_record(result: "Replayed") -> Record:
    return {
        "id": result.finding.id,
        "target": result.target,
        "status": result.status,
        "known": result.known,
        "kind": result.failure.kind if result.failure else None,
        "output": result.failure.output if result.failure else None,
        "note": result.note,
        "ran_on": result.ran_on,
        "rate": result.rate,
        "stale_mark": result.has_stale_mark,
    }
