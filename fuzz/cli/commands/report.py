"""`tilefuzz report`."""

from pathlib import Path

from tilefuzz.core.errors import UsageError, unknown
from tilefuzz.corpus.files import reading
from tilefuzz.corpus.state import REMEDY, Campaign, Record, State
from tilefuzz.corpus.store import SHIPPED, Corpus, Entry
from tilefuzz.fuzz.cli.commands import CLEAN, PROBLEM
from tilefuzz.fuzz.execute.prepared import RECIPES
from tilefuzz.fuzz.reporting import html, json_records
from tilefuzz.fuzz.reporting.terminal import complain, count, say

# A page with more would take a browser too long.
_MOST_FINDINGS = 5000


def write_report(corpus: Corpus, corpus_option: Path | None, campaign: int | None, path: Path) -> int:
    json_records.check_writable(path, "--out")
    if not corpus.root.is_dir():
        raise UsageError(f"there is no corpus at {corpus.root}. Name one with --corpus.")
    problems: list[str] = []
    runs, targets = [], []
    with State(corpus) as state:
        try:
            with reading(state.path, REMEDY):
                runs = _runs(state, campaign)
                targets = [html.target_view(*run) for run in runs]
        except UsageError as problem:
            if campaign is not None:
                raise
            runs, problems = [], [str(problem)]
    met = {(record["name"], stats["id"]): (record, stats) for _, record in runs for stats in record["findings"]}
    folders = corpus.folders() if campaign is None else []
    for name, id in met:  # a built-in's known faults lie with tilefuzz
        places = (source.target_folder(name) / id for source in (corpus, SHIPPED))
        folders += [place for place in places if place.is_dir()][:1]
    if len(folders := list(dict.fromkeys(folders))) > _MOST_FINDINGS:
        raise UsageError(f"a page holds {_MOST_FINDINGS:,} findings, not {len(folders):,}. Prune, or use --campaign.")
    findings = []
    for folder in folders:
        try:
            entry = Entry.read(folder)
            record, stats = met.get((entry.finding.target, entry.finding.id), ({}, {}))
            seen = (stats["repeats"], record["cases"]) if stats.get("repeats") else None
            findings.append(html.finding_view(entry, RECIPES, seen, corpus_option))
        except UsageError as problem:
            problems.append(str(problem))
    findings.sort(key=lambda view: (bool(view["finding"].known), view["finding"].target))
    marks = {(view["finding"].target, view["finding"].id): view["finding"].known for view in findings}
    for view in targets:  # as they are marked now
        name, met_there = view["record"]["name"], view["record"]["findings"]
        view["failed"] = any(not marks.get((name, stats["id"]), stats["known"]) for stats in met_there)
    title = corpus.root.resolve().name + ("" if campaign is None else f", campaign {campaign}")
    json_records.write_text(path, html.page(title, findings, targets, problems), "--out")
    say(f"Wrote {path}, with {count(len(findings), 'finding')} and {count(len(targets), 'target')}.")
    for text in problems:
        complain(text)
    return PROBLEM if problems else CLEAN


def _runs(state: State, wanted: int | None) -> list[tuple[Campaign, Record]]:
    """Returns each target of one campaign, or else of the last campaign that it ran in."""
    campaigns = sorted(state.campaigns(), key=lambda campaign: campaign.updated, reverse=True)
    if wanted is not None and wanted not in (ids := [campaign.id for campaign in campaigns]):
        raise unknown("campaign", wanted, sorted(ids))
    runs: dict[str, tuple[Campaign, Record]] = {}
    for campaign in campaigns:
        if wanted not in (None, campaign.id):
            continue
        for key, record in state.targets(campaign.id).items():
            if key not in runs or (record["cases"] and not runs[key][1]["cases"]):
                runs[key] = campaign, record
    return list(runs.values())
