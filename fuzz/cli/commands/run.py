"""`tilefuzz run`."""

from pathlib import Path

from tilefuzz.fuzz.campaign.run import run_campaign
from tilefuzz.fuzz.cli.commands import CLEAN, FINDING, INTERRUPTED, PROBLEM
from tilefuzz.fuzz.reporting import json_records, junit, text
from tilefuzz.fuzz.reporting.console import ConsoleReporter
from tilefuzz.fuzz.reporting.summary import summary_text
from tilefuzz.fuzz.reporting.terminal import complain, say
from tilefuzz.fuzz.settings import Settings


def run(typed: Settings, *, resuming: bool, verbose: bool, json_path: Path | None, junit_path: Path | None) -> int:
    json_records.check_writable(json_path)
    corpus_option = Path(typed.corpus) if typed.corpus else None
    with junit.reporting_refusals(junit_path, "tilefuzz run"):
        with ConsoleReporter(corpus_option, verbose=verbose) as reporter:
            result = run_campaign(typed, [reporter], resuming=resuming)
        for target in result.runs:
            say(summary_text(target, result.jobs, verbose=verbose))
        if not result.is_complete:
            say(f"Stopped. To go on: {text.resume_command(corpus_option)}")
        try:
            json_records.write(json_path, json_records.campaign_record(result))
            junit.write(junit_path, "tilefuzz run", junit.of_campaign(result, corpus_option))
        finally:
            for problem in result.all_problems:
                complain(problem)
    if result.problems:
        return PROBLEM
    if any(target.failed for target in result.runs):
        return FINDING
    if result.all_problems and not result.is_interrupted:
        return PROBLEM
    return INTERRUPTED if result.is_interrupted else CLEAN
