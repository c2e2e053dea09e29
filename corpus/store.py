"""A folder of findings, each at <corpus>/<target>/<id>/case.json."""

import contextlib
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.errors import UsageError
from tilefuzz.core.ops import find_op
from tilefuzz.corpus import tensors
from tilefuzz.corpus.files import Lock, Newer, parse_json, read_bytes, reading, refuse_links, write_atomically, writing
from tilefuzz.corpus.finding import FORMAT, Finding

CASE_FILE, INPUTS_FILE, LISTING_FILE = "case.json", "inputs.safetensors", "listing.txt"
NEXT_INPUTS_FILE = "inputs.next.safetensors"
SIDE_FILES = (INPUTS_FILE, NEXT_INPUTS_FILE, LISTING_FILE)
WORKSPACE = ".campaigns"
# Larger inputs are rebuilt from the case, so that a corpus stays small enough to commit.
_LARGEST_STORED = 10**6


@dataclass(frozen=True)
class Recipes:
    """How a case becomes inputs."""

    version: int
    build: Callable[[Case], Inputs]


def load_record(folder: str | Path) -> dict[str, Any]:
    """Returns a case.json as it stands, unchecked. Call it within `reading`."""
    record: dict[str, Any] = parse_json(read_bytes(f"{folder}/{CASE_FILE}"))
    if record["format"] > FORMAT:
        raise Newer(f"format {record['format']}, and this tilefuzz reads up to {FORMAT}")
    return record


def make_folder(folder: Path) -> None:
    """Makes a finding's folder, unless it exists. Raises CannotWrite."""
    refuse_links(folder, folder.parent)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)


@dataclass
class Entry:
    """A finding on disk."""

    folder: Path
    finding: Finding
    inputs_record: dict[str, Any]  # empty if the finding could not be written

    @staticmethod
    def read(folder: Path) -> "Entry":
        with reading(folder / CASE_FILE):
            record = load_record(folder)
            saved = record["inputs"]
            inputs = {key: saved[key] for key in ("recipe", "sha256", "stored")} | {"scalars": dict(saved["scalars"])}
            return Entry(folder, Finding.from_json(record), inputs)

    @staticmethod
    def write(folder: Path, finding: Finding, recipes: Recipes) -> "Entry":
        """Creates or replaces a finding. Wherever this is interrupted, what is on disk opens."""
        inputs = finding.inputs or recipes.build(finding.case)
        arrays, scalars = tensors.split(inputs)
        record = {
            "recipe": recipes.version,
            "sha256": tensors.digest(inputs),
            "stored": False,
            "scalars": scalars,
        }
        entry = Entry(folder, replace(finding, inputs=None), record)
        make_folder(folder)
        with writing(folder):
            if finding.inputs or not find_op(finding.case.op).rebuilds_inputs:
                return entry._write_with_own_inputs(tensors.encode(arrays))
            if (folder / CASE_FILE).exists():
                entry.update()  # stands on its recipe alone while the tensors change
            if sum(array.nbytes for array in arrays.values()) <= _LARGEST_STORED:
                write_atomically(folder / INPUTS_FILE, tensors.encode(arrays))
                record["stored"] = True
            else:
                (folder / INPUTS_FILE).unlink(missing_ok=True)
            (folder / LISTING_FILE).unlink(missing_ok=True)
            if finding.listing:
                write_atomically(folder / LISTING_FILE, finding.listing.encode()[:_LARGEST_STORED])
        entry.update()
        return entry

    def _write_with_own_inputs(self, data: bytes) -> "Entry":
        """Stores tensors whatever their size. They cannot be rebuilt: a user's code made them, or they were shrunk.

        The new ones wait under another name until case.json has their digest.
        """
        self.inputs_record["stored"] = True
        write_atomically(self.folder / NEXT_INPUTS_FILE, data)
        self.update()
        (self.folder / NEXT_INPUTS_FILE).replace(self.folder / INPUTS_FILE)
        return self

    def rewritten(self, better: Finding, recipes: Recipes) -> "Entry":
        """Replaces the saved case with a smaller one."""
        return Entry.write(self.folder, self.with_case_of(better), recipes)

    def with_case_of(self, better: Finding) -> Finding:
        """Returns another finding with this one's mark, counts and id, which users may cite."""
        kept = {key: getattr(self.finding, key) for key in ("id", "known", "seen", "cases", "found_at_case")}
        return replace(better, **kept)

    def update(self) -> None:
        text = json.dumps(self.finding.to_json() | {"inputs": self.inputs_record}, indent=1)
        # One line for each list of numbers, not one for each number.
        text = re.sub(r"\[\n[\d\s,]+\]", lambda match: json.dumps(json.loads(match[0])), text)
        refuse_links(self.folder, self.folder.parent)
        with writing(self.folder):
            write_atomically(self.folder / CASE_FILE, text.encode() + b"\n")

    def remove(self) -> None:
        refuse_links(self.folder, self.folder.parent)
        with writing(self.folder):
            for name in (CASE_FILE, *SIDE_FILES):
                (self.folder / name).unlink(missing_ok=True)
        for folder in (self.folder, self.folder.parent):
            with contextlib.suppress(OSError):  # not empty
                folder.rmdir()

    def inputs(self, recipes: Recipes) -> Inputs:
        """Returns the very bits that the finding was saved with."""
        record = self.inputs_record
        path = self.folder / (INPUTS_FILE if record["stored"] else CASE_FILE)
        with contextlib.suppress(OSError, ValueError):
            waiting: Inputs = tensors.decode(read_bytes(self.folder / NEXT_INPUTS_FILE)) | record["scalars"]
            if tensors.digest(waiting) == record["sha256"]:
                return waiting
        with reading(path):
            if (self.finding.before or not record["stored"]) and record["recipe"] > recipes.version:
                raise Newer(f"value recipes {record['recipe']}, and this tilefuzz has up to {recipes.version}")
            stored: Inputs | None = tensors.decode(read_bytes(path)) | record["scalars"] if record["stored"] else None
        try:
            inputs = recipes.build(self.finding.case) if stored is None else stored
        except UsageError as problem:  # such as a case past this run's budget, which is not damage
            raise UsageError(f"cannot rebuild the inputs of {path}: {problem}") from None
        with reading(path):
            if tensors.digest(inputs) != record["sha256"]:
                raise ValueError("the inputs do not match their digest")
        return inputs


@dataclass(frozen=True)
class Corpus:
    root: Path

    def check_writable(self) -> None:
        with writing(self.root):
            self.root.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.root) as probe:
                os.write(probe.fileno(), b"x")

    def workspace(self) -> Path:
        """Returns the folder for locks and campaign state, which git ignores. No target's folder starts with a dot."""
        folder = self.root / WORKSPACE
        refuse_links(folder)
        with writing(folder):
            if not (folder / ".gitignore").exists():
                folder.mkdir(parents=True, exist_ok=True)
                write_atomically(folder / ".gitignore", b"*\n")
        return folder

    def lock(self, target: str) -> Lock:
        """Returns the lock to hold while adding a finding, so that runs which share a corpus file a bug once."""
        return Lock(self.workspace() / f"{self.target_folder(target).name}.lock")

    def target_folder(self, target: str) -> Path:
        """Returns the folder of a target's findings. Whatever the name holds, it is a plain child of the corpus."""
        name = re.sub(r"^\.", "%2E", quote(target, safe="+=,@", errors="backslashreplace"))
        if len(name) > 120:
            name = f"{name[:100]}~{hashlib.sha256(name.encode()).hexdigest()[:12]}"
        return self.root / name

    def folders(self, target: str | None = None) -> list[Path]:
        return list(map(Path, self.folder_names(target)))

    def folder_names(self, target: str | None = None) -> list[str]:
        """Returns the findings' folders as strings, since pathlib would take longer than reading the findings does."""
        homes = _children(str(self.root)) if target is None else [str(self.target_folder(target))]
        return [folder for home in homes for folder in _children(home) if os.path.exists(f"{folder}/{CASE_FILE}")]

    def place(self, finding: Finding, recipes: Recipes, is_same: Callable[[Finding], bool]) -> Path:
        """Gives a finding an id that follows from its content, and returns its folder.

        The folder is free, or holds a whole finding of the same case for which `is_same` is true.
        """
        symptom = f"{finding.kind} {finding.exception}".strip()
        identity = [finding.target, symptom, finding.shrunk, *map(dict, [finding.case, *finding.before])]
        if finding.has_several_outputs:
            identity.append(finding.output)
        while True:
            finding.id = new_id(identity)
            folder = self.target_folder(finding.target) / finding.id
            if not (folder / CASE_FILE).exists():
                return folder
            with contextlib.suppress(UsageError):  # a damaged or newer finding is left as it is
                there = Entry.read(folder)
                if there.finding.case == finding.case and is_same(there.finding):
                    there.inputs(recipes)
                    return folder
            identity.append("taken")


def _children(folder: str) -> list[str]:
    try:
        return [f"{folder}/{name}" for name in sorted(os.listdir(folder))]
    except OSError:  # it is a file, or another run has just removed it
        return []


def new_id(identity: list[Any]) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]


SHIPPED = Corpus(Path(__file__).parent.resolve() / "cases")
