"""Whether the code that a corpus names was named by this user. A corpus from elsewhere must run none by itself."""

import contextlib
import os
from fnmatch import fnmatchcase
from pathlib import Path

from tilefuzz.core.errors import UsageError
from tilefuzz.corpus.state import Campaign, State
from tilefuzz.corpus.store import Corpus
from tilefuzz.fuzz.execute.hosts import BUILTINS
from tilefuzz.fuzz.settings import Settings
from tilefuzz.targets.worker.sources import is_file, parts_of, with_files_changed


def began_here(state: State, campaign: Campaign) -> bool:
    """Whether a campaign was saved in this very file, and has not been edited since."""
    return campaign.origin == state.origin_of(campaign.request)


def unnamed_code(state: State, campaign: Campaign, old: Settings, own: Settings) -> list[str]:
    """Returns the TARGET arguments in a campaign's `old` settings that nobody here has asked for."""
    if began_here(state, campaign):
        return []
    named = {_source(argument) for argument in _code_in(own)}
    unnamed = [argument for argument in _code_in(old) if not _is_builtin(argument) and _source(argument) not in named]
    if campaign.origin is None:  # the first release left no record, so the user's own folder has to vouch for it
        return [argument for argument in unnamed if not _is_in_project(_source(argument), state.path.parents[1])]
    return unnamed


def was_named(source: str, corpus: Corpus, own: Settings) -> bool:
    """Whether a file or a module is in the user's settings, or in a campaign that they ran on this corpus."""
    arguments = _code_in(own)
    with contextlib.suppress(UsageError, TypeError), State(corpus) as state:
        for campaign in state.campaigns():
            old = Settings.from_request(campaign.request)
            arguments += set(_code_in(old)) - set(unnamed_code(state, campaign, old, own))
    return _source(source) in map(_source, arguments)


def _code_in(settings: Settings) -> list[str]:
    return [*settings.targets, *filter(None, [settings.against])]


def _source(argument: str) -> str:
    source = argument.partition("::")[0]
    return with_files_changed(source, os.path.abspath)


def _is_builtin(argument: str) -> bool:
    return any(fnmatchcase(selected.spec.name, argument) for selected in BUILTINS)


def _is_in_project(source: str, corpus: Path) -> bool:
    if len(parts_of(source)) > 1:  # which the first release did not have
        return False
    path = (Path(source) if is_file(source) else Path(source.replace(".", "/") + ".py")).resolve()
    return path.is_file() and path.is_relative_to(Path.cwd().resolve()) and not path.is_relative_to(corpus.resolve())
