"""`tilefuzz status`."""

import os
import time
from pathlib import Path

from tilefuzz.core.errors import UsageError
from tilefuzz.corpus.files import reading
from tilefuzz.corpus.state import REMEDY, Campaign, Record, State
from tilefuzz.corpus.store import Corpus
from tilefuzz.fuzz.cli.commands import CLEAN
from tilefuzz.fuzz.reporting import json_records, status_table, text
from tilefuzz.fuzz.reporting.terminal import count, duration, lines, say
from tilefuzz.fuzz.settings import Settings

_ONLY_FOR_RESUMING = ("drawn", "owed", "last_news")


def show_status(corpus: Corpus, corpus_option: Path | None, json_path: Path | None, *, everything: bool) -> int:
    """Shows every running campaign, or else the one that ran last."""
    json_records.check_writable(json_path)
    with State(corpus) as state:
        campaigns = state.campaigns()
        if not campaigns:
            raise UsageError(f"no campaign has run in {corpus.root}. Name another corpus with --corpus.")
        running = [campaign for campaign in campaigns if not campaign.finished and state.is_running(campaign.id)]
        shown = campaigns if everything else running or [max(campaigns, key=lambda campaign: campaign.updated)]
        with reading(state.path, REMEDY):
            results = [
                _show(campaign, list(state.targets(campaign.id).values()), campaign in running, corpus_option)
                for campaign in shown
            ]
    if len(campaigns) > len(shown):
        say(f"--all shows {count(len(campaigns) - len(shown), 'more campaign')}.")
    json_records.write(json_path, {"campaigns": results})
    return CLEAN


def _show(campaign: Campaign, targets: list[Record], is_running: bool, corpus_option: Path | None) -> Record:
    settings = Settings.from_request(campaign.request).with_paths(os.path.relpath)
    status = "running" if is_running else "finished" if campaign.finished else "stopped"
    budget = f" of {duration(settings.seconds)}" if settings.seconds else ""
    heading = [
        f"Campaign {campaign.id}", f"{status} on {campaign.host}", f"{duration(campaign.elapsed)}{budget}",
        f"seed {settings.seed}", f"updated {duration(max(0.0, time.time() - campaign.updated))} ago",
    ]  # fmt: skip
    targets = [target if is_running else target | {"doing": ""} for target in targets]
    parts = [" · ".join(heading), *status_table.table(targets)]
    for target in targets:
        coverage = target["coverage"]
        rows = [
            (f"  {finding['id']}", f"{status_table.kind_text(finding)} · {finding['smallest']}")
            for finding in target["findings"]
        ]
        rows.append(("  unreached", text.gaps_text(coverage.get("never_reached", []), coverage.get("gaps", 0))))
        if any(line for _, line in rows):
            parts.append(lines(target["name"], rows))
    if status == "stopped":
        parts.append(f"`{text.resume_command(corpus_option, settings.targets)}` goes on with it.")
    say("\n".join([*parts, ""]))
    return {
        "id": campaign.id, "status": status, "host": campaign.host, "started": campaign.started,
        "updated": campaign.updated, "seconds": campaign.elapsed, "seed": settings.seed,
        "targets": [{key: target[key] for key in target if key not in _ONLY_FOR_RESUMING} for target in targets],
    }  # fmt: skip
