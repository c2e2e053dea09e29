"""Merging corpora, and finding what one holds twice. No kernel runs, so only identical failures count as one."""

import json
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from tilefuzz.corpus.files import read_bytes, write_atomically, writing
from tilefuzz.corpus.store import CASE_FILE, SIDE_FILES, Corpus, Entry, new_id

# A younger leftover may be a write in progress.
_LEFTOVER_SECONDS = 3600


def identity(entry: Entry) -> str:
    finding = entry.finding
    cases = [[each.op, each.optional, dict(each)] for each in (finding.case, *finding.before)]
    rival = finding.against and finding.against.target
    failure = [finding.symptom, finding.report.cause, finding.report.where, finding.report.worst]
    parts = [finding.target, failure, rival, cases, entry.inputs_record["sha256"]]
    return json.dumps(parts, sort_keys=True)


def copy_into(corpus: Corpus, entry: Entry) -> Entry:
    """With its own id, unless another finding has that."""
    finding, home = entry.finding, corpus.target_folder(entry.finding.target)
    record, name = json.loads(read_bytes(entry.folder / CASE_FILE)), entry.finding.id
    while not (name.isascii() and name.isalnum() and len(name) <= 64) or (home / name / CASE_FILE).exists():
        name = new_id([name, identity(entry)])
    with writing(home / name):
        (home / name).mkdir(parents=True, exist_ok=True)
        for file in SIDE_FILES:
            if (entry.folder / file).is_file():
                write_atomically(home / name / file, (entry.folder / file).read_bytes())
        renamed = json.dumps(record | {"id": name}, indent=1).encode() + b"\n"
        write_atomically(
            home / name / CASE_FILE, read_bytes(entry.folder / CASE_FILE) if name == finding.id else renamed
        )
    return Entry.read(home / name)


def leftovers(corpus: Corpus) -> Iterator[Path]:
    """What a killed run was writing: temporary files, and the inputs of a finding that never got its case.json."""
    for folder in sorted(each for each in corpus.root.glob("[!.]*/*") if each.is_dir() and not each.is_symlink()):
        files = list(folder.iterdir())
        temporary = [each for each in files if each.name.startswith(".") and each.suffix == ".tmp"]
        is_orphan = len(folder.name) == 8 and all(each in temporary or each.name in SIDE_FILES for each in files)
        for path in [folder] if is_orphan else temporary:
            if time.time() - path.stat().st_mtime > _LEFTOVER_SECONDS:
                yield path


def remove_leftover(path: Path) -> None:
    with writing(path):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
