"""Merging and pruning."""

import json
import os
import shutil

SMALL = 'where={"dtype": ["float16", "float32"], "rows": range(1, 9), "cols": range(1, 200)}'
WIDE, TALL = "if cols > 40: y[:, -1] = 0", "if rows > 5: y[-1] = 0"


def find(project, fault, corpus, *arguments):
    project.softmax(fault, SMALL)
    return project.run("--corpus", corpus, *arguments, cases=30).finding["id"]


def test_merging_keeps_each_distinct_finding_once_with_its_marks(project):
    wide, tall = find(project, WIDE, "a"), find(project, TALL, "b")
    shutil.copytree(project.folder / "a", project.folder / "c")
    project.cli("known", wide, "ticket 1", "--corpus", "c")
    # Another finding under the first one's id, and a damaged one.
    clash = shutil.copytree(project.folder / "b/kernel" / tall, project.folder / "d/kernel" / wide)
    (clash / "case.json").write_text(json.dumps(json.loads((clash / "case.json").read_text()) | {"id": wide}))
    (shutil.copytree(clash, project.folder / "d/kernel/00000000") / "inputs.safetensors").write_text("")
    project.cli("merge", "a", "d", "c", "b").assert_refused("00000000/inputs.safetensors is damaged")
    merged = project.cli("list").json["findings"]
    assert sorted((each["case"]["rows"], each["known"]) for each in merged) == [(1, "ticket 1"), (6, None)]
    files = project.files()
    assert project.cli("merge", "a", "b", "c", "tilefuzz-corpus").status == 0 and project.files() == files
    project.softmax(f"{WIDE}\n{TALL}", SMALL)
    assert [each["status"] for each in project.cli("replay", "--target", "k.py").json["cases"]] == ["failing"] * 2
    project.cli("merge", "nowhere").assert_refused("no corpus at nowhere")


def test_pruning_drops_repeats_and_on_request_the_fixed(project):
    wide, tall = find(project, WIDE, "a"), find(project, TALL, "b")
    find(project, WIDE, "c", "--where", "dtype=float32")
    project.cli("merge", "a", "b", "c")
    project.softmax(f"{WIDE}\n{TALL}", SMALL)
    assert "name their kernels with --target" in project.cli("prune").out
    assert "Would remove 1 of 3" in project.cli("prune", "--target", "k.py", "--dry-run").out
    assert len(project.ids()) == 3
    orphan = project.folder / "tilefuzz-corpus/kernel/12345678"
    orphan.mkdir()
    (orphan / "inputs.safetensors").touch()
    os.utime(orphan, (0, 0))
    assert project.cli("prune", "--target", "k.py").status == 0 and not orphan.exists()
    assert len(project.ids()) == 2 and tall in project.ids() and wide in project.ids("a")
    project.softmax(TALL, SMALL)
    assert "Removed 0 of 2" in project.cli("prune", "--target", "k.py").out
    project.cli("prune", "--target", "k.py", "--fixed")
    assert project.ids() == [tall]


def test_merging_keeps_two_faults_that_have_one_smallest_case(project):
    faint = find(project, "if cols > 40: y *= 1.1", "a")
    assert find(project, "if cols > 40: y[:, -1] = 7", "tilefuzz-corpus") == faint
    project.cli("known", faint, "ticket 1", "--corpus", "a")
    project.cli("merge", "a")
    marks = {
        each["report"]["worst"].startswith("got 7"): each["known"] for each in project.cli("list").json["findings"]
    }
    assert marks == {True: None, False: "ticket 1"}
