"""`export --issue`: a bug report whose one block of Python runs as pasted."""

import json
import shutil

import pytest
from markdown_it import MarkdownIt

from helpers import reproduce

SMALL = 'where={"dtype": "float16", "rows": range(1, 5), "cols": range(1, 60)}'


def report(project, finding, *options):
    result = project.cli("export", finding["id"], "--issue", "--out", "exported", *options)
    assert result.status == 0 and "exported/issue.md" in result.out, result.err
    text = (project.folder / "exported/issue.md").read_text()
    tokens = MarkdownIt().parse(text)
    return text, [token.content for token in tokens if token.type == "fence" and token.info == "python"], tokens


def test_the_report_has_the_case_the_rule_the_versions_and_a_script_that_needs_no_other_file(project):
    project.softmax("y[:, 40:] = 0  # ``` and ''' stay text", f'{SMALL}, name="<b>`k`"')
    text, (script,), tokens = report(project, project.run(cases=30).finding)
    assert all(words in text for words in ("cols=41", "cols > 40", "numpy 2.", "FAIL: 1 of 41 elements are wrong"))
    assert str(project.folder) not in text and "`python repro.py k.py`" in text and "cols=41" in tokens[1].content
    assert [part.type for part in tokens[1].children] == ["code_inline", "text", "code_inline"]
    (project.folder / "report").mkdir()
    (project.folder / "report/repro.py").write_text(script)
    shutil.rmtree(project.folder / "exported"), (project.folder / "k.py").unlink()
    status, out = reproduce(project)
    assert status == 1 and "out[0, 40] is 0" in out
    project.softmax("", f'{SMALL}, name="<b>`k`"', name="fixed.py")
    assert reproduce(project, project.folder / "fixed.py")[0] == 0


def test_a_large_case_is_to_be_attached(project):
    project.softmax("y[:, -1] = 0", 'where={"dtype": "float32", "rows": 2, "cols": 20_000, "values": "normal"}')
    text, scripts, _ = report(project, project.run(cases=1).finding)
    assert not scripts and "attached" in text and (project.folder / "exported/repro.py").exists()


def test_a_corpus_cannot_have_a_file_copied_into_a_report(project):
    project.softmax("y[:, 40:] = 0", SMALL)
    finding = project.run(cases=30).finding
    (project.folder / "private.py").write_text("PASSWORD = 1\n")
    path = project.folder / finding["path"] / "case.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"source": "private.py::kernel"}))
    text, scripts, _ = report(project, finding)
    assert not scripts and "PASSWORD" not in text


@pytest.mark.parametrize(("module", "verdict"), [("mine", "shows the fault"), ("folder.mine", "No module named")])
def test_files_beside_the_kernels_are_copied_and_an_import_error_is_not_taken_for_the_fault(project, module, verdict):
    (project.folder / "folder").mkdir()
    (project.folder / f"{module.replace('.', '/')}.py").write_text("WIDEST = 40\n")
    project.softmax(f"from {module} import WIDEST\ny[:, WIDEST:] = 0", SMALL)
    result = project.cli("export", project.run(cases=30).finding["id"], "--issue", "--out", "exported")
    text = (project.folder / "exported/issue.md").read_text()
    assert verdict in result.out and ("untested" in text) == ("." in module) != ("WIDEST = 40" in text)


def test_an_op_is_no_finding(project):
    project.cli("export", "softmax", "--issue").assert_refused("--issue reports a finding")


def test_a_report_cannot_be_judged_otherwise_than_its_finding(project):
    project.cli("export", "4325", "--issue", "--precision", "operands=float16").assert_refused("as it was judged")
