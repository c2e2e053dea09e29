"""Which campaign `--resume` goes on with, and under what settings."""

import os
import re
import shlex
from dataclasses import replace

from tilefuzz.core.errors import UsageError
from tilefuzz.core.formats import dtype_name
from tilefuzz.corpus.files import reading
from tilefuzz.corpus.state import REMEDY, Campaign, Record, State
from tilefuzz.fuzz.campaign import trust
from tilefuzz.fuzz.settings import Settings
from tilefuzz.fuzz.settings.parsing import parse_time

# These decide which cases a campaign has, so its counts would mean nothing under others.
_DEFINING = ("targets", "seed", "where", "force_where", "against", "exact")


def request_of(settings: Settings) -> Record:
    """Returns the settings as the state file keeps them, with paths that hold from any folder."""
    return replace(settings, corpus=None).with_paths(os.path.abspath).given()


def find(state: State, typed: Settings, settings: Settings) -> Campaign | None:
    """Claims and returns the latest campaign that fits what was typed, preferring an unfinished one."""
    wanted = {key: value for key, value in request_of(typed).items() if key in _DEFINING}
    campaigns = state.campaigns()
    with reading(state.path, REMEDY):
        for campaign in campaigns:
            Settings.from_request(campaign.request)
    alike = campaigns
    if typed.targets:
        alike = [old for old in campaigns if sorted(old.request.get("targets", [])) == sorted(wanted["targets"])]
    fitting = [old for old in alike if not _differences(old, wanted)]
    if alike and not fitting:
        key = _differences(alike[0], wanted)[0]
        had = alike[0].request.get(key, "none")
        raise UsageError(
            f"--resume cannot change --{key.replace('_', '-')}: the campaign had "
            f"{' '.join(had) if isinstance(had, list) else had}. Leave one of the two out."
        )
    unfinished = [old for old in fitting if not old.finished]
    for campaign in unfinished or fitting[:1]:
        if state.claim(campaign.id):
            return next(now for now in state.campaigns() if now.id == campaign.id)  # as its last holder left it
    if fitting:
        raise UsageError("that campaign is still running. `tilefuzz status` shows it.")
    if not settings.targets:
        raise UsageError(f"there is no campaign to resume in {state.path.parents[1]}. Name its --corpus, or a TARGET.")
    return None


def _differences(campaign: Campaign, wanted: Record) -> list[str]:
    def differs(key: str, given: object) -> bool:
        had = campaign.request.get(key)
        if not (isinstance(given, list) and isinstance(had, list)):
            return bool(had != given)
        return not {_spelling(key, item) for item in given} <= {_spelling(key, item) for item in had}

    return [key for key, value in wanted.items() if differs(key, value)]


def _spelling(key: str, item: str) -> str:
    """Returns a form that is the same for `dtype=bf16` and `dtype=bfloat16`."""
    return item if key == "targets" else re.sub(r"\w+", lambda word: dtype_name(word[0]), item)


def continued(state: State, campaign: Campaign, typed: Settings, own: Settings) -> Settings:
    """Returns the settings to go on with. The same --time gets what is left of it, and any other comes on top.

    `own` has the project's settings too. Raises UsageError if a campaign from elsewhere names code that those do not.
    """
    old = Settings.from_request(campaign.request).with_paths(os.path.relpath)
    if unnamed := trust.unnamed_code(state, campaign, old, own):
        words = [*old.targets, *(["--against", old.against] if old.against else [])]
        raise UsageError(
            f"campaign {campaign.id} may come from elsewhere, and resuming it would import {', '.join(unnamed)}. "
            f"If you trust that code, name it: {shlex.join(['tilefuzz', 'run', *words, '--resume'])}"
        )
    if not trust.began_here(state, campaign):
        old = replace(old, cluster=own.cluster)
    changes = {key: value for key, value in typed.given().items() if key not in _DEFINING}
    if typed.time is not None:
        seconds = parse_time(typed.time, "--time")
        is_same = old.time is not None and parse_time(old.time, "--time") == seconds and not campaign.finished
        changes |= {"time_from": old.time_from if is_same else campaign.elapsed, "cases": typed.cases}
    elif typed.cases is not None:
        changes["time"] = None
    return replace(old, **changes)
