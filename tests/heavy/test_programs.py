import shutil
import subprocess
from pathlib import Path

import pytest

from helpers import ENVIRONMENT

EXAMPLE = Path(__file__).parents[2] / "examples/paged_mla"
needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")


def build(project, change=("", "")):
    folder = shutil.copytree(EXAMPLE, project.folder / "with space")
    source = (folder / "paged_mla.cpp").read_text()
    assert change[0] in source
    (folder / "paged_mla.cpp").write_text(source.replace(*change))
    subprocess.run(["c++", "-O1", "-std=c++17", "-o", "paged_mla", "paged_mla.cpp"], cwd=folder, check=True)
    return "with space/target.py"


@needs_compiler
def test_the_cpp_example_is_clean(project):
    result = project.run(target=build(project), cases=30)
    assert (result.status, result.target["cases"]) == (0, 30)


@needs_compiler
def test_a_fault_in_the_cpp_example_is_shrunk(project):
    target = build(project, ("key < length;", "key < std::min<size_t>(length, 24);"))
    assert project.run(target=target, cases=8).finding["case"]["seq_len"] == [25]


def shell(project, script):
    """A program that copies x to out.bin, and for more than 8 columns runs `script` as well."""
    (project.folder / "copy.sh").write_text(f"""
        cd "$1"; cp x.bin out.bin
        test "$(grep '^input x' manifest.txt | cut -d' ' -f5)" -le 8 && exit 0
        {script}
    """)
    project.write("""
        where = {"dtype": "float32", "to": "float32", "rows": 1, "cols": range(1, 13), "values": "normal"}
        tilefuzz.command("cast", "sh copy.sh {dir}", name="copy", where=where)
    """)


@pytest.mark.parametrize(
    ("script", "kind", "phrase"),
    [
        ("echo last words >&2; kill -SEGV $$", "crash", "last words"),
        ("exit 3", "crash", "exited with status 3"),
        ("truncate -s -4 out.bin", "wrong-shape", "out.bin has 32 bytes"),
        ("rm out.bin", "unwritten-output", "wrote no out.bin"),
        ("printf abcd | dd of=x.bin conv=notrunc", "input-modified", "of x"),
        ("truncate -s 4 x.bin", "input-modified", "resized or removed x.bin"),
        ("sleep 4321 & wait", "hang", "no result after"),
    ],
)
def test_a_programs_failures_are_findings_and_leave_nothing_behind(project, script, kind, phrase):
    shell(project, script)
    (scratch := project.folder / "scratch").mkdir()
    result = project.cli(
        "run", "k.py", "--cases", 10, "--seed", 1, "--timeout", 1, env=ENVIRONMENT | {"TMPDIR": str(scratch)}
    )
    assert (result.finding["kind"], result.finding["case"]["cols"]) == (kind, 9) and phrase in result.out
    assert not list(scratch.iterdir())
    if kind == "hang":
        assert "subprocess.py" not in result.out
        assert not any(b"sleep\x004321" in _command_line(each) for each in Path("/proc").glob("[0-9]*"))


def _command_line(process):
    try:
        return (process / "cmdline").read_bytes()
    except OSError:
        return b""


def test_status_77_declines(project):
    shell(project, "exit 77")
    result = project.run(cases=10)
    assert result.status == 0 and result.target["declined"] > 0


def test_a_program_gets_pyptos_names(project):
    # The folder holds the expected result under PyPTO's name, and a copy of it must pass.
    project.write("""
        where = {"dtype": "bfloat16", "scale": "default", "values": "normal"}
        script = 'cd "$0"; test -s input_param.bin -a -s v_cache_nz.bin && cp atten_out.bin out.bin'
        tilefuzz.command("paged_mla", ["sh", "-c", script], names="pypto", where=where)
    """)
    result = project.run(cases=5)
    assert (result.status, result.target["cases"]) == (0, 5), result.out


def test_a_missing_program_is_a_broken_set_up(project):
    project.write('tilefuzz.command("exp", "./not_built")')
    result = project.run()
    assert result.status == 2 and "Build it first" in result.out + result.err and not project.files()


def test_a_misspelt_result_dtype_is_refused(project):
    project.write('tilefuzz.command("exp", "true", result_dtype="flaot32")')
    project.run().assert_refused("Did you mean 'float32'")
