"""A campaign's targets at a glance, from the records that its state holds."""

from typing import Any

from tilefuzz.fuzz.reporting.terminal import columns, count, duration, share

Snapshot = dict[str, Any]


def _findings(target: Snapshot) -> str:
    known = sum(bool(each["known"]) for each in target["findings"])
    return count(len(target["findings"]) - known, "finding") + f", {known} known" * bool(known)


def _coverage(target: Snapshot) -> str:
    return share(target["coverage"]["reached"], target["coverage"]["cells"]) if target["cases"] else "0%"


def line(target: Snapshot) -> str:
    counts = f"{count(target['cases'], 'case')}, {_coverage(target)} coverage, {_findings(target)}"
    return f"{target['name']}: {counts} · {target['doing']}"


def table(targets: list[Snapshot]) -> list[str]:
    rows = [
        (
            each["name"], count(each["cases"], "case"), duration(each["seconds"]),
            f"{_coverage(each)} coverage", _findings(each), each["doing"] or "skipped" * bool(each["skipped"]),
        )
        for each in targets
    ]  # fmt: skip
    return columns(rows, right=(1, 2, 3))
