"""A corpus from someone else runs no code and writes nowhere else, and odd files are refused."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from helpers import Project

STATE = "tilefuzz-corpus/.campaigns/state.sqlite"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("original"))
    project.softmax("raise KeyError", 'where={"dtype": "float32", "rows": 1, "cols": 2}')
    project.run(cases=1)
    return project


@pytest.fixture
def copied(original, project):
    shutil.copytree(original.folder, project.folder, dirs_exist_ok=True)
    (project.folder / "other.py").write_text('open("imported", "w")')
    return project


def finding_folder(project):
    return project.folder / "tilefuzz-corpus" / "kernel" / project.ids()[0]


def edit_finding(project, **changes):
    path = finding_folder(project) / "case.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_state(project, statement, *values):
    with closing(sqlite3.connect(project.folder / STATE)) as state, state:
        state.execute(statement, values)


@pytest.mark.parametrize("request_", [{"targets": ["other.py"]}, {"targets": ["torch.add"], "against": "other.py"}])
def test_resuming_imports_only_what_the_user_names(copied, request_):
    edit_state(copied, "UPDATE campaign SET request = ?", json.dumps(request_))
    copied.cli("run", "--resume").assert_refused("would import other.py")
    assert not (copied.folder / "imported").exists()


def test_a_moved_campaign_resumes_once_its_target_is_named(copied):
    edit_state(
        copied, "UPDATE campaign SET request = ?", json.dumps({"targets": [str(copied.folder / "k.py")], "cases": 2})
    )
    assert "Resuming campaign 1" in copied.cli("run", "k.py", "--resume").out
    assert copied.cli("run", "--resume").status == 1


def test_a_reproducer_imports_only_what_its_command_names(copied):
    edit_finding(copied, source="other.py::kernel")
    assert "python bug/repro.py other.py\n" in copied.cli("export", copied.ids()[0], "--out", "bug").out
    bare = subprocess.run([sys.executable, "bug/repro.py"], cwd=copied.folder, capture_output=True, text=True)
    assert (
        bare.returncode == 2 and "name the kernel's file" in bare.stderr and not (copied.folder / "imported").exists()
    )


def test_an_id_that_is_a_path_is_refused(copied):
    name = copied.ids()[0]
    edit_finding(copied, id="../../../zz")
    copied.cli("export", name).assert_refused("no name for a folder")


@pytest.mark.parametrize("linked", ["kernel", ".campaigns", ".campaigns/state.sqlite"])
def test_nothing_is_written_through_a_link(copied, linked):
    link, elsewhere = copied.folder / "tilefuzz-corpus" / linked, copied.folder / "elsewhere"
    elsewhere.mkdir()
    link.symlink_to(link.rename(elsewhere / "moved"))
    before = {path: path.read_bytes() for path in elsewhere.rglob("*") if path.is_file()}
    copied.softmax("raise IndexError", 'where={"dtype": "float32", "rows": 1, "cols": 2}')
    copied.run(cases=1).assert_refused("is a link")
    assert {path: path.read_bytes() for path in elsewhere.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(
    ("name", "make", "phrase"),
    [
        ("inputs.safetensors", lambda path: path.symlink_to("/dev/zero"), "not a plain file"),
        ("case.json", os.mkfifo, "not a plain file"),
        ("case.json", lambda path: path.write_text("[" + "[]," * 20_000_000 + "[]]"), "more than the limit"),
        (
            "inputs.safetensors",
            lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
            "git lfs pull",
        ),
    ],
)
def test_an_odd_file_is_refused(copied, name, make, phrase):
    path = finding_folder(copied) / name
    path.unlink()
    make(path)
    result = copied.cli("replay", "--target", "k.py")
    result.assert_refused(phrase)
    assert "limit" in phrase or "delete" not in result.err


@pytest.mark.parametrize("request_", ["[]", '{"targets": 3}', '{"time": []}'])
@pytest.mark.parametrize("command", [["status"], ["run", "--resume"]])
def test_an_odd_request_is_refused(copied, request_, command):
    edit_state(copied, "UPDATE campaign SET request = ?", request_)
    copied.cli(*command).assert_refused("state.sqlite is damaged")


def test_a_view_that_never_ends_is_refused(copied):
    edit_state(copied, "DROP TABLE origin")
    edit_state(copied, "DROP TABLE target")
    numbers = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"
    edit_state(copied, f"CREATE VIEW target AS {numbers} SELECT -i campaign, i key, 0 record, 0 rowid FROM n")
    copied.cli("status").assert_refused("state.sqlite is damaged")


def test_a_newer_state_is_never_called_damaged(copied):
    edit_state(copied, "PRAGMA user_version = 2")
    result = copied.cli("report")
    result.assert_refused("Upgrade tilefuzz")
    assert "damaged" not in result.err and "Delete" not in result.err


def test_settings_that_are_nested_too_deeply_are_refused(project):
    (project.folder / "pyproject.toml").write_text(f"[tool.tilefuzz]\ntargets = {'[' * 5000}{']' * 5000}")
    project.cli("run").assert_refused("nested too deeply")
