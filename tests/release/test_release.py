"""What the release at 4fd65e9 wrote, and a file that was written against it. None of it may ever be regenerated.

The folder holds a user's kernels, the corpus and the state of a campaign on them that was killed while it shrank a
failure, and three exports.
"""

import inspect
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import tilefuzz
from helpers import ENVIRONMENT

RELEASE = Path(__file__).with_name("4fd65e9")
SAVED_IDS = ["0795087c", "4e63c141", "764575c6", "e12a3e0d", "f3fa93c3"]
PARAMETERS = {
    "target": "op framework device needs name where requires layout inplace knobs precision conventions atomics "
    "compiles runs_as",
    "op": "arguments name where results inputs recipes",
    "custom_op": "arguments results name where inputs recipes",
    "command": "op arguments name optional result_dtype names knobs options",
    "smoke": "kernel cases time seed",
    "Precision": "scores operands accumulator partials ulps device",
    "Tensor": "axes dtype low high below positive",
    "strategies.Case": "op fields optional",
    "strategies.cases": "op where optional",
    "strategies.materialise": "case",
    "strategies.sizes": "min_value max_value tile",
    "strategies.seq_lens": "block_size min_length max_length min_batch max_batch",
    "strategies.dtypes": "float8",
    "strategies.block_tables": "seq_lens block_size kinds",
    "oracles.assert_correct": "op inputs result precision conventions",
    "pallas.elementwise": "function",
}


@pytest.fixture
def released(project):
    shutil.copytree(RELEASE, project.folder, dirs_exist_ok=True)
    corpus = (project.folder / "corpus").rename(project.folder / "tilefuzz-corpus")
    (corpus / ".campaigns").mkdir()
    with closing(sqlite3.connect(corpus / ".campaigns" / "state.sqlite")) as state:
        state.executescript((RELEASE / "state.sql").read_text())
    return project


def python(project, *arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=project.folder, env=ENVIRONMENT | environment, capture_output=True, text=True)


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_released_function_keeps_its_parameters_in_their_order(name):
    function = tilefuzz
    for part in name.split("."):
        function = getattr(function, part)
    released = PARAMETERS[name].split()
    assert [parameter for parameter in inspect.signature(function).parameters if parameter in released] == released


def test_the_stopped_campaign_resumes_with_its_counts_ids_and_marks(released):
    result = released.cli("run", "--resume")
    assert result.status == 1 and "after 240 cases" in result.out
    assert [target["cases"] for target in result.json["targets"]] == [60] * 5
    findings = {finding["id"]: finding for target in result.json["targets"] for finding in target["findings"]}
    assert sorted(findings) == SAVED_IDS == released.ids()
    assert (findings["4e63c141"]["shrunk"], findings["4e63c141"]["case"]["cols"]) == (True, 51)
    assert [name for name in SAVED_IDS if findings[name]["known"]] == ["e12a3e0d", "f3fa93c3"]


def test_findings_that_were_saved_without_an_output_name_theirs(released):
    outputs = {finding["id"]: finding["output"] for finding in released.cli("list").json["findings"]}
    assert outputs == {"0795087c": "out", "4e63c141": "out", "764575c6": "halves", "e12a3e0d": None, "f3fa93c3": "out"}


def test_a_new_run_recognises_the_saved_findings_and_their_marks_hold(released):
    targets = [f"user_kernels::{name}" for name in ("raises_and_gives_nan", "second_result_wrong")]
    marked, unmarked = released.cli("run", *targets, "--cases", 60, "--seed", 2).json["targets"]
    assert sorted((finding["id"], bool(finding["known"])) for finding in marked["findings"]) == [
        ("e12a3e0d", True),
        ("f3fa93c3", True),
    ]
    assert [finding["id"] for finding in unmarked["findings"]] == ["764575c6"]
    assert all(finding["seen"] > 2 for finding in marked["findings"] + unmarked["findings"])


def test_the_saved_findings_replay_and_open_unchanged(released):
    files = released.files()
    for environment, status in (({}, "failing"), ({"FIXED": "1"}, "fixed")):
        replayed = released.cli("replay", "--target", "user_kernels", env=ENVIRONMENT | environment).json["cases"]
        assert [case["status"] for case in replayed] == [status] * 5
    assert released.cli("report").status == 0 and released.cli("status").json["campaigns"][0]["status"] == "stopped"
    assert released.files() == files


@pytest.mark.parametrize("folder", ["exported-softmax", "exported-two-results"])
def test_an_exported_reproducer_and_its_golden_files_still_work(released, folder):
    assert "FAIL: " in python(released, f"{folder}/repro.py").stderr
    assert python(released, f"{folder}/repro.py", FIXED="1").returncode == 0
    for expected in (released.folder / folder).glob("*_expected.bin"):
        shutil.copy(expected, expected.with_name(expected.name.replace("_expected", "")))
    assert released.cli("check", folder, "--target", "user_kernels").status == 0


def test_the_reproducer_of_a_built_in_target_still_finds_its_kernel(released):
    assert python(released, "exported-builtin/repro.py").stderr.startswith("FAIL: ")


def test_the_users_smoke_test_passes(released):
    assert "4 passed" in python(released, "-m", "pytest", "-q", "user_kernels.py").stdout
