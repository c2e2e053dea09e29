import json
import shutil
from pathlib import Path

import pytest
import safetensors

from helpers import KERNELS, build, wait_for
from tilefuzz.core.ops import OPS
from tilefuzz.corpus.tensors import digest
from tilefuzz.strategies import Case

FROZEN = Path(__file__).parent / "frozen"
FAULT = "if cols > 40: y[:, -1] = 0"


@pytest.fixture
def finding(project):
    project.softmax(FAULT)
    return project.run(cases=20).finding


def status(result):
    return result.status, [each["status"] for each in result.json["cases"]]


def test_a_finding_is_two_plain_files(project, finding):
    folder = project.folder / "tilefuzz-corpus" / "kernel" / finding["id"]
    assert project.folder / finding["path"] == folder
    assert {path.name for path in project.files()} == {"case.json", "inputs.safetensors"}
    record = json.loads((folder / "case.json").read_text())
    assert (record["format"], record["case"]) == (1, finding["case"])
    with safetensors.safe_open(folder / "inputs.safetensors", "np") as tensors:
        assert tensors.get_tensor("x").tolist() == [[1.0] * 41]
    assert finding["id"] in project.cli("list").out
    assert "x: float16[1, 41]" in project.cli("show", finding["id"][:4]).out


def test_replay_follows_the_kernel(project, finding):
    for name in (finding["id"], finding["path"], f"{finding['path']}/case.json"):
        assert status(project.cli("replay", name, "--target", "k.py")) == (1, ["failing"])
    project.softmax("")
    assert status(project.cli("replay", "--target", "k.py")) == (0, ["fixed"])
    assert project.run(cases=5).target["now_passing"] == [finding["id"]]
    project.softmax("", 'where={"cols": 8, "dtype": "float16"}')
    assert status(project.cli("replay", "--target", "k.py")) == (2, ["could not run"])


def test_replay_never_imports_what_a_corpus_names(project, finding):
    project.write('open("imported", "w")')
    assert status(project.cli("replay")) == (2, ["could not run"])
    assert not (project.folder / "imported").exists()


def test_a_case_runs_on_every_other_target_of_its_op(project):
    project.run(target=f"{KERNELS}/faulty.py::tail_v_times_zero", cases=10)
    others = [
        f"{KERNELS}/sound.py::paged_online",
        f"{KERNELS}/sound.py::paged_torch",
        f"{KERNELS}/faulty.py::additive_mask",
    ]
    result = project.cli("replay", *(word for other in others for word in ("--target", other)))
    assert status(result) == (1, ["fixed", "fixed", "failing"])


def test_a_second_run_fails_again_without_a_second_copy(project, finding):
    files = project.files()
    again = project.cli("run", "k.py", "--cases", 100, "--seed", 2)
    assert (again.status, again.finding["id"], project.files()) == (1, finding["id"], files)


def test_a_saved_case_that_now_fails_in_another_way_is_a_new_finding(project):
    project.softmax("if cols > 40: raise KeyError")
    first = project.run(cases=30).finding
    assert project.cli("known", first["id"], "ticket 12").status == 0
    for body, kind in (("if cols > 40: raise IndexError", "exception"), ("y[:, 40:] = 0", "wrong-value")):
        project.softmax(body)
        result = project.run(cases=1)
        assert (result.status, result.finding["kind"], result.finding["case"]["cols"]) == (1, kind, 41)
        assert "KeyError" not in result.out and not result.target["now_passing"]


def test_a_known_finding_fails_no_run_and_hides_no_other(project, finding):
    assert project.cli("known", finding["id"], "ticket 12").status == 0
    result = project.run()
    assert result.status == 0 and "KNOWN kernel" in result.out and "ticket 12" in result.out
    assert status(project.cli("replay", "--target", "k.py")) == (0, ["failing"])
    project.softmax(f"{FAULT}\nif rows > 3: y[-1] = 0")
    result = project.run()
    assert result.status == 1 and [each["known"] for each in result.target["findings"]] == ["ticket 12", None]


def test_a_failure_is_saved_before_shrinking_and_can_be_shrunk_later(project):
    slow_once_saved = 'if os.path.exists("slow") and os.path.exists("tilefuzz-corpus/kernel"): time.sleep(1000)'
    project.softmax(f"{slow_once_saved}\n{FAULT}")
    (project.folder / "slow").touch()
    fuzzer = project.start("run", "k.py", "--seed", 1)
    wait_for(lambda: list(project.folder.glob("tilefuzz-corpus/*/*/case.json")))
    fuzzer.kill()
    fuzzer.communicate()
    (project.folder / "slow").unlink()
    (saved,) = project.cli("list").json["findings"]
    assert not saved["shrunk"] and saved["case"]["cols"] > 41
    assert project.cli("shrink", saved["id"], "--target", "k.py").status == 1
    (shrunk,) = project.cli("list").json["findings"]
    assert (shrunk["id"], shrunk["shrunk"], shrunk["case"]["cols"]) == (saved["id"], True, 41)
    assert status(project.cli("replay", "--target", "k.py")) == (1, ["failing"])


def test_large_inputs_are_saved_as_a_recipe(project):
    project.softmax("y[0] = 0", 'where={"rows": 600, "cols": 1000, "values": "normal", "dtype": "float16"}')
    assert project.run(cases=1).finding["shrunk"]
    assert [(path.name, len(data) < 4000) for path, data in project.files().items()] == [("case.json", True)]
    assert status(project.cli("replay", "--target", "k.py")) == (1, ["failing"])


def test_a_finding_past_the_budget_is_valid_though_it_cannot_be_run(project):
    shutil.copytree(FROZEN / "corpus" / "kernel", project.folder / "tilefuzz-corpus" / "kernel")
    project.softmax(FAULT)
    (path,) = (path for path in project.files() if path.name == "case.json")
    saved = json.loads(path.read_text())
    saved["case"] |= {"rows": 60_000, "cols": 200_000}
    path.write_text(json.dumps(saved))
    assert [finding["id"] for finding in project.cli("list").json["findings"]] == [saved["id"]]
    assert project.cli("known", saved["id"], "too large for this host").status == 0
    (case,) = project.cli("replay", "--target", "k.py").json["cases"]
    assert case["status"] == "could not run" and "past the limit" in case["note"]


@pytest.mark.parametrize(
    ("file", "damage", "phrase"),
    [
        ("case.json", lambda data: data[:200], "damaged"),
        ("case.json", lambda data: b"[]", "damaged"),
        ("case.json", lambda data: data.replace(b'"format": 1', b'"format": 2'), "Upgrade tilefuzz"),
        ("case.json", lambda data: data.replace(b'"rows": 1', b'"rows": 1000000000'), "past the limit"),
        ("inputs.safetensors", lambda data: data[:-9], "damaged"),
        ("inputs.safetensors", lambda data: data[:-1] + b"\0", "digest"),
    ],
)
def test_a_damaged_case_is_named_and_left_alone(project, file, damage, phrase):
    shutil.copytree(FROZEN / "corpus" / "kernel", project.folder / "tilefuzz-corpus" / "kernel")
    project.softmax(FAULT)
    (path,) = (path for path in project.files() if path.name == file)
    path.write_bytes(damage(path.read_bytes()))
    files = project.files()
    for command in (["replay", "--target", "k.py"], ["show", path.parent.name], ["shrink", path.parent.name]):
        project.cli(*command).assert_refused(file, phrase)
    assert project.files() == files
    project.run(cases=20).assert_refused(file, phrase)
    assert project.files().items() > files.items()


def test_a_name_is_never_a_path_or_markup(project):
    project.softmax('raise ValueError("[bold]x[/nothing] \\x1b[2J")', 'name="../../up [red] $(x)"')
    result = project.run(cases=2)
    assert (project.folder / result.finding["path"]).resolve().parents[1] == project.folder / "tilefuzz-corpus"
    assert "[bold]x[/nothing]" in result.out and "\x1b" not in result.out
    assert "--target 'k.py::../../up [red] $(x)'" in result.out


def test_a_format_1_corpus_still_opens_and_fails(project):
    project.softmax(FAULT)
    targets = ["--target", "k.py", "--target", KERNELS / "faulty.py"]
    assert status(project.cli("replay", "--corpus", FROZEN / "corpus", *targets)) == (1, ["failing"] * 3)


def test_recipes_still_give_the_same_bits():
    """Findings above 1 MB depend on this. See RECIPE_VERSION before changing a digest."""
    for line in (FROZEN / "recipes.jsonl").read_text().splitlines():
        op, optional, fields, sha256 = json.loads(line)
        assert digest(build(Case(op, fields, optional)))[:16] == sha256, fields


def test_the_frozen_recipes_cover_every_choice():
    frozen = [json.loads(line) for line in (FROZEN / "recipes.jsonl").read_text().splitlines()]
    for op in OPS.values():
        seen = {fields["values"] for name, _, fields, _ in frozen if name == op.name}
        assert seen >= {*next(field for field in op.fields if field.name == "values").default}, op.name


def test_replay_gives_the_rate_of_a_fault_that_has_become_rare(project, finding):
    project.softmax('kernel.calls = getattr(kernel, "calls", 0) + 1\nif kernel.calls % 10 == 0: y[:, -1] = 0')
    result = project.cli("replay", "--target", "k.py")
    assert status(result) == (1, ["flaky"]) and result.json["cases"][0]["rate"] == 0.1 and "10 of 100" in result.out


def test_a_known_finding_holds_outside_where_and_is_flagged_once_it_passes(project, finding):
    project.cli("known", finding["id"], "ticket 12")
    result = project.run("--where", "dtype=float32", cases=40)
    assert (result.status, result.finding["id"]) == (0, finding["id"]) and result.finding["seen"] > 2
    project.softmax("")
    assert f"{finding['id']} (still marked known)" in project.run(cases=1).out
    assert project.cli("replay", "--target", "k.py").json["cases"][0]["stale_mark"]


def test_a_known_finding_that_was_never_shrunk_hides_no_other(project, finding):
    path = project.folder / finding["path"] / "case.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"shrunk": False, "neighbours": None, "known": "yes"}))
    project.softmax(f"{FAULT}\nif rows > 3: y[-1] = 0")
    assert [each["known"] for each in project.run().target["findings"]] == ["yes", None]


@pytest.mark.parametrize(
    ("added", "cols"),
    [("if cols > 32: y[:] = np.nan", 33), ("if cols > 32: y[-1, -1] = 7", 33), ("y *= cols != 64", 64)],
)
def test_a_known_finding_hides_no_worse_fault_on_its_own_case_or_next_to_it(project, added, cols):
    tail = "if cols > 32 and cols % 32: y *= 1.03"
    project.softmax(tail)
    project.cli("known", project.run(cases=30).finding["id"], "ticket 12")
    project.softmax(f"{tail}; y *= 1.01")
    assert project.run(cases=30).status == 0
    project.softmax(f"{tail}\n{added}")
    result = project.run(cases=1)
    assert result.status == 1 and [each["case"]["cols"] for each in result.target["findings"] if not each["known"]] == [
        cols
    ]
    assert project.cli("replay", "--target", "k.py").status == 1


def test_a_known_flaky_finding_hides_no_other_flaky_one(project):
    def now_and_then(condition):
        return f"if {condition} and os.urandom(1)[0] < 128: y[0, 0] += 1\n"

    small = 'where={"dtype": "float32", "rows": range(1, 9), "cols": range(1, 17)}'
    project.softmax(now_and_then("cols > 8"), small)
    project.cli("known", project.run(cases=60).finding["id"], "ticket 12")
    project.softmax(now_and_then("cols > 8") + now_and_then("rows > 5"), small)
    findings = project.run(cases=200).target["findings"]
    assert [each["case"]["rows"] for each in findings if not each["known"]] == [6]
