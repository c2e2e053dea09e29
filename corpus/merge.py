"""Copying findings between corpora, and clearing up after killed runs."""

import json
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from tilefuzz.corpus.files import read_bytes, reading, write_atomically, writing
from tilefuzz.corpus.store import CASE_FILE, SIDE_FILES, Corpus, Entry, make_folder, new_id

# A younger leftover may be a write in progress.
_LEFTOVER_SECONDS = 3600


def inputs_key(entry: Entry) -> str:
    """Returns a key that two findings share if they give the same kernels the same calls."""
    finding = entry.finding
    cases = [[case.op, case.optional, dict(case)] for case in (finding.case, *finding.before)]
    other_kernel = finding.against and finding.against.target
    return json.dumps([finding.target, other_kernel, cases, entry.inputs_record["sha256"]], sort_keys=True)


def copy_into(corpus: Corpus, entry: Entry) -> Entry:
    """Copies a finding into a corpus. It keeps its id, unless another finding has that."""
    finding, home = entry.finding, corpus.target_folder(entry.finding.target)
    record, name = json.loads(read_bytes(entry.folder / CASE_FILE)), entry.finding.id
    while not (name.isascii() and name.isalnum() and len(name) <= 64) or (home / name / CASE_FILE).exists():
        name = new_id([name, inputs_key(entry)])
    side_files = {}
    for file in (entry.folder / file for file in SIDE_FILES):
        if file.is_file():
            with reading(file):
                side_files[file.name] = read_bytes(file)
    make_folder(home / name)
    with writing(home / name):
        for file_name, data in side_files.items():
            write_atomically(home / name / file_name, data)
        renamed = json.dumps(record | {"id": name}, indent=1).encode() + b"\n"
        write_atomically(
            home / name / CASE_FILE, read_bytes(entry.folder / CASE_FILE) if name == finding.id else renamed
        )
    return Entry.read(home / name)


def leftovers(corpus: Corpus) -> Iterator[Path]:
    """Yields what a killed run was writing: temporary files, and the folders of findings without a case.json."""
    for folder in sorted(path for path in corpus.root.glob("[!.]*/*") if path.is_dir()):
        if folder.is_symlink() or folder.parent.is_symlink():
            continue
        files = list(folder.iterdir())
        temporary = [file for file in files if file.name.startswith(".") and file.suffix == ".tmp"]
        is_orphan = len(folder.name) == 8 and all(file in temporary or file.name in SIDE_FILES for file in files)
        for path in [folder] if is_orphan else temporary:
            if time.time() - path.stat().st_mtime > _LEFTOVER_SECONDS:
                yield path


def remove_leftover(path: Path) -> None:
    with writing(path):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
