"""What a finding says beyond its smallest case."""

import json

import pytest

from helpers import KERNELS


@pytest.mark.parametrize(
    ("fault", "rule"),
    [
        ("cols > 32 and cols % 32", "cols > 32 and cols % 32 != 0"),
        ("cols % 8 == 5 and rows > 2", "rows > 2 and cols % 8 == 5"),
        ("cols > 20 and cols % 13 == 5", "cols > 30 and cols % 13 == 5"),
        ("rows > cols", "rows > cols"),
        ("cols > 20 and x.dtype == np.float32", "dtype == float32 and cols > 20"),
        ("cols > 9 and zlib.crc32(bytes(cols)) % 3", None),
    ],
)
def test_the_rule_is_stated_if_a_simple_one_fits(project, fault, rule):
    project.softmax(f"if {fault}: y[0, -1] += 1")
    finding = project.run(cases=60).finding
    assert (finding["report"]["fails_if"].partition("  (")[0] or None) == rule


def test_a_rule_names_the_contents_that_it_needs(project):
    project.softmax("if cols > 20 and x.std() > 0: y[0, -1] += 1")
    finding = project.run(cases=20).finding
    assert finding["report"]["fails_if"].endswith(f" cases tried with values={finding['case']['values']})")


def test_a_paged_fault_has_its_rule_and_the_slot_that_leaked(project):
    result = project.run(target=f"{KERNELS}/faulty.py::tail_v_times_zero", cases=20)
    assert "fails if    seq_len % block_size != 0" in result.out
    assert "leaked      v_cache[page=1, slot=1], position 1 of sequence 0, past its length 1\n" in result.out
    saved = json.loads((project.folder / result.finding["path"] / "case.json").read_text())
    assert saved["leaks"] == {"v_cache": [[1, 1]]} and saved["heat"]["rows"] == ["7"]


def test_the_rule_names_the_block_size_in_a_narrow_domain_too(project):
    narrow = ["--where", "block_size=16,32", "--where", "seq_len=20..400"]
    finding = project.run(*narrow, target=f"{KERNELS}/faulty.py::tail_v_times_zero", cases=10).finding
    assert finding["report"]["fails_if"].startswith("seq_len % block_size != 0  (")


def test_the_worst_element_and_the_heat_map_name_their_axes(project):
    project.softmax("y[1:, 250:] *= 1.1; y[-1, -1] *= 9", 'where={"dtype": "float16", "rows": 3, "cols": 300}')
    finding = project.run(cases=1).finding
    assert finding["report"]["worst"].endswith("at [row=2, col=299]")
    heat = json.loads((project.folder / finding["path"] / "case.json").read_text())["heat"]
    assert (heat["axes"], heat["shape"]) == (["row", "col"], [3, 300])
    wrong = [[at for at, digit in enumerate(row) if digit > "2"] for row in heat["rows"]]
    assert wrong == [[], *[list(range(250 // 5, 300 // 5))] * 2] and heat["rows"][2][-1] > heat["rows"][1][-1]


@pytest.mark.parametrize(
    ("body", "suggested"),
    [
        ("y = softmax((x.astype(np.float32) * 1.5).astype('bfloat16').astype(np.float32) / 1.5)", 'scores="bfloat16"'),
        ("y = y * (1 + 2.0**-15 * np.sin(1000 * np.nan_to_num(x.astype(np.float32))))", "ulps="),
    ],
)
def test_the_suggested_precision_can_be_pasted_and_then_passes(project, body, suggested):
    where = 'where={"dtype": ["bfloat16", "float32"], "rows": range(1, 9), "cols": range(1, 200)}'
    project.softmax(body, where)
    finding = project.run(cases=20).finding
    line = finding["report"]["to_accept"].partition("  #")[0]
    assert finding["kind"] == "precision" and line.startswith(f"precision=tilefuzz.Precision({suggested}")
    project.softmax(body, f"{where}, {line}")
    assert project.run(cases=200).status == 0


CRUDE = "y = y * (1 + 2.0**-19 * np.sin(1000 * np.nan_to_num(x)))"
FLOAT32 = 'where={"dtype": "float32", "rows": range(1, 5), "cols": range(1, 200)}'


def test_a_known_precision_finding_does_not_cover_far_weaker_arithmetic(project):
    project.softmax(CRUDE, FLOAT32)
    marked = project.run(cases=30).finding["id"]
    project.cli("known", marked, "by design")
    files = project.files()
    assert project.run(cases=100).status == 0
    project.softmax(f"{CRUDE}\nif cols > 64: y = y.astype(__import__('ml_dtypes').bfloat16).astype('f')", FLOAT32)
    result = project.run(cases=100)
    assert result.status == 1 and [each["kind"] for each in result.target["findings"]] == ["precision"] * 2
    project.softmax(CRUDE, FLOAT32)
    assert project.run(cases=30).status == 0 and files.items() <= project.files().items()


def test_a_logic_bug_that_the_first_release_called_precision_loses_its_advice(project):
    project.softmax("y *= np.float32(0.9999)", FLOAT32)
    path = project.folder / project.run(cases=5).finding["path"] / "case.json"
    saved = json.loads(path.read_text())
    saved["report"]["to_accept"] = "precision=tilefuzz.Precision(ulps=512)"
    path.write_text(json.dumps(saved | {"kind": "precision"}))
    finding = project.run(cases=5).finding
    assert (finding["id"], finding["kind"], finding["report"]["to_accept"]) == (saved["id"], "wrong-value", "")


def test_a_precision_finding_says_if_the_reference_fails_too(project):
    project.write("""
        @tilefuzz.op({"x": "m n", "y": "m n"}, where={"dtype": "bfloat16", "m": range(1, 5), "n": range(1, 40)})
        def polynomial(x, y):
            return (x * x + y) * x + y

        tilefuzz.target(polynomial, framework="torch", name="eager", where={"values": "normal"})(polynomial)
    """)
    assert "The reference fails too" in project.run(cases=20).finding["report"]["cause"]
