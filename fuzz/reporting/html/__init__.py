"""One self-contained HTML page. It has no script, and the template escapes every text."""

import time
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from tilefuzz import __version__
from tilefuzz.corpus.state import Campaign, Record
from tilefuzz.corpus.store import Entry, Recipes
from tilefuzz.fuzz.reporting import text
from tilefuzz.fuzz.reporting.html import block_table, charts
from tilefuzz.fuzz.reporting.results import doubts_of_cases
from tilefuzz.fuzz.reporting.terminal import count, duration, printable, share


def finding_view(
    entry: Entry, recipes: Recipes, seen: tuple[int, int] | None, corpus_option: Path | None
) -> dict[str, Any]:
    """Returns what the page shows of a finding. `seen` is how often it was seen, and in how many cases.

    Raises UsageError if its inputs are damaged.
    """
    finding = entry.finding
    return {
        "finding": finding,
        "seen": text.seen_text(*(seen or (finding.seen, finding.cases))),
        "name": text.pair_name(finding.target, finding.against.target if finding.against else None),
        "rows": [(label, line) for label, line in text.finding_rows(finding, finding.source, corpus_option) if line],
        "heat": charts.heat_map(finding.heat) if finding.heat else None,
        "pages": block_table.block_table(entry, recipes),
    }


def target_view(campaign: Campaign, record: Record) -> dict[str, Any]:
    """Returns what the page shows of a target. An earlier release's campaign has no timeline and no margins."""
    coverage, gaps = record["coverage"], record["coverage"].get("never_reached", [])
    elements = record.get("elements", {})
    counts = {
        "failing": record["failing"], "undecided": record["vacuous"], "rejected by requires": record["rejected"],
        "declined": sum(record["declined"].values()), "avoided as likely hangs": record["avoided"],
        "too slow": record["too_slow"],
    }  # fmt: skip
    return {
        "record": record, "campaign": campaign,
        "doubts": record.get("doubts", doubts_of_cases(record["vacuous"], record["cases"])),
        "undecided": {name: share(undecided, total) for name, (total, undecided, *_) in elements.items() if undecided},
        "counts": {name: f"{cases:,}" for name, cases in counts.items() if cases},
        "cases": f"{count(record['cases'], 'case')} in {duration(record['seconds'])}",
        "started": time.strftime("%Y-%m-%d %H:%M", time.gmtime(campaign.started)),
        "timeline": charts.timeline(record.get("timeline", [])), "margins": charts.margins(record.get("margins", [])),
        "closest": f"{record['closest']:.3g}", "share": share(coverage["reached"], coverage["cells"] or 1),
        "gaps": gaps, "more_gaps": coverage.get("gaps", 0) - len(gaps),
    }  # fmt: skip


def page(title: str, findings: list[dict[str, Any]], targets: list[dict[str, Any]], problems: list[str]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )  # fmt: skip
    template = environment.from_string(files(__name__).joinpath("page.html.in").read_text(encoding="utf-8"))
    return template.render(
        title=title, findings=findings, targets=targets, problems=problems, version=__version__, count=count,
        levels=charts.LEVELS,
    )  # fmt: skip
