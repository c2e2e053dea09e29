"""A campaign's targets at a glance, from the records that its state holds."""

from typing import Any

from tilefuzz.fuzz.reporting.terminal import columns, count, duration, share

Snapshot = dict[str, Any]


def _findings(target: Snapshot) -> str:
    known = sum(bool(finding["known"]) for finding in target["findings"])
    failing = count(len(target["findings"]) - known, "finding")
    return f"{failing}, {known} known" if known else failing


def _coverage(target: Snapshot) -> str:
    reached = share(target["coverage"]["reached"], target["coverage"]["cells"]) if target["cases"] else "0%"
    return f"{reached} coverage"


def kind_text(finding: Snapshot) -> str:
    return f"{finding['kind']} (known)" if finding["known"] else str(finding["kind"])


def line(target: Snapshot) -> str:
    counts = f"{count(target['cases'], 'case')}, {_coverage(target)}, {_findings(target)}"
    return f"{target['name']}: {counts} · {target['doing']}"


def table(targets: list[Snapshot]) -> list[str]:
    rows = []
    for target in targets:
        is_inconclusive = target.get("status") == "inconclusive"
        doing = target["doing"] or ("skipped" if target["skipped"] else "inconclusive" if is_inconclusive else "")
        cases, seconds = count(target["cases"], "case"), duration(target["seconds"])
        rows.append((target["name"], cases, seconds, _coverage(target), _findings(target), doing))
    return columns(rows, right=(1, 2, 3))
