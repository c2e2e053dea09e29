"""A finding as a bug report in Markdown, ready to paste into an issue tracker."""

import base64
import importlib.metadata
import inspect
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
import textwrap
import zlib
from pathlib import Path

from tilefuzz import __version__
from tilefuzz.core.case import Inputs
from tilefuzz.core.failure import Kind
from tilefuzz.corpus.finding import Finding
from tilefuzz.fuzz.export import reproducer
from tilefuzz.fuzz.reporting import text
from tilefuzz.fuzz.reporting.terminal import lines, printable
from tilefuzz.targets.declare import DECLARED

FILE = "issue.md"
# GitHub takes 65,536 characters in an issue.
_LONGEST_SCRIPT, _LONGEST_CASE_IN_TITLE = 55_000, 100
_TRIAL_SECONDS, _OUTPUT_LINES = 120, 6
# These rows name the reporter's own files or example, or advise the reporter.
_PRIVATE_ROWS = ("known", "example", "errors", "replay", "shrink", "to accept", "ran on")
_LIBRARIES = {"liger_kernel": "liger-kernel", "fla": "fla-core", "vllm": "vllm", "tokamax": "tokamax"}
_UNPACK = """import base64, sys, tempfile, zlib
from pathlib import Path

HERE = Path(tempfile.mkdtemp())
SOURCES = {{
{sources}}}
for name, source in SOURCES.items():
    (HERE / name).write_text(source, encoding="utf-8")
sys.argv[1:] = sys.argv[1:] or [str(HERE / name) for name in {given!r}]
# The inputs, the exact results and their bounds, as safetensors.
(HERE / {data_name!r}).write_bytes(zlib.decompress(base64.b64decode("""
_UNPACK += '"""\n{data}\n""")))\n__file__ = str(HERE / "repro.py")\n'


def write(folder: Path, finding: Finding, inputs: Inputs, kernel_files: list[Path], why_no_script: str | None) -> str:
    """Writes the report into a folder that may hold a reproducer. Returns what the user should know before pasting it.

    `kernel_files` are copied into the report's script, which is then run once to see that it shows the fault.
    """
    sources = _with_their_neighbours(kernel_files)
    if why_no_script:
        section, note = "There is no standalone script.", f"it has no reproducer, since {why_no_script}"
    else:
        section, note = _reproducer_section(folder, finding, sources, [path.name for path in kernel_files])
    if wrapper := next((target for target in DECLARED if target.spec.name == finding.target and not sources), None):
        code = _block("text", textwrap.dedent(inspect.getsource(wrapper.declared_on)))
        section = (
            f"The kernel is called by this wrapper, which the script imports from tilefuzz.\n\n{code}\n\n{section}"
        )
    rows = [row for row in text.finding_rows(finding, "", None) if row[0] not in _PRIVATE_ROWS]
    output = f" in {finding.output}" if finding.output and finding.has_several_outputs else ""
    at = f" at {_code(finding.report.smallest)}" if 0 < len(finding.report.smallest) <= _LONGEST_CASE_IN_TITLE else ""
    axis = re.search(r"\b(\w+)_(\d)=", finding.report.smallest)
    key = (
        f" {_code(axis[0][:-1])} is the size of axis {axis[2]} of {_code(axis[1])}."
        if axis and axis[1] in inputs
        else ""
    )
    parts = [
        f"# {_code(finding.target)}: {finding.kind}{output}{at}",
        f"tilefuzz, a fuzzer, found this by comparing the kernel with {_code(finding.case.op)} in float64.{key}",
        "## The smallest case" if finding.shrunk else "## The case",
        _block("text", _without_folders(textwrap.dedent(lines("", rows))).strip("\n")),
        "## Inputs",
        _block("text", text.inputs_text(inputs)),
        "## Reproducer",
        section,
        "## Versions",
        _block("text", "\n".join(_versions(finding, "\n".join(sources.values())))),
    ]
    (folder / FILE).write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    return note


def _with_their_neighbours(files: list[Path]) -> dict[str, str]:
    """Returns the text of these files, and of those beside them that they import, by name."""
    sources, waiting = {}, list(files)
    for path in waiting:
        if path.name not in sources:
            sources[path.name] = path.read_text(encoding="utf-8", errors="replace")
            imported = re.findall(r"^\s*(?:from|import) +(\w+(?: *, *\w+)*)", sources[path.name], re.MULTILINE)
            beside = (path.with_name(f"{name}.py") for name in re.findall(r"\w+", " ".join(imported)))
            waiting += filter(Path.is_file, beside)
    return sources


def _shows(finding: Finding, status: int | None, printed: str) -> bool:
    """Whether a script ended as its finding would make it end, and not on some error of its own."""
    if finding.kind is Kind.HANG:
        return status is None or "Timeout (" in printed
    is_verdict = re.search(rf"^(FAIL: |[\w.]*{re.escape(finding.exception or 'FAIL: ')}\b)", printed, re.MULTILINE)
    is_wrapped = finding.exception and f"InterpreterError: {finding.exception}(" in printed
    return status is not None and (status < 0 or (status > 0 and bool(is_verdict or is_wrapped)))


def _reproducer_section(folder: Path, finding: Finding, sources: dict[str, str], given: list[str]) -> tuple[str, str]:
    packed = base64.b64encode(zlib.compress((folder / reproducer.DATA).read_bytes(), 9)).decode()
    attach = f"Run `python {reproducer.SCRIPT}` with `{reproducer.DATA}` beside it. Both are attached."
    if len(packed) > _LONGEST_SCRIPT:
        return attach, f"the case is too large for one block, so attach {reproducer.SCRIPT} and {reproducer.DATA}"
    script = _UNPACK.format(
        sources="".join(f"{name!r}: {_literal(source)},\n" for name, source in sources.items()),
        given=given,
        data_name=reproducer.DATA,
        data="\n".join(textwrap.wrap(packed, 120)),
    )
    # The report above the block says all that the script's own heading does.
    script += (
        "import faulthandler"
        + (folder / reproducer.SCRIPT).read_text(encoding="utf-8").partition("\nimport faulthandler")[2]
    )
    if len(script) > _LONGEST_SCRIPT:
        return attach, f"the kernel is too long for one block, so attach it, {reproducer.SCRIPT} and {reproducer.DATA}"
    status, printed = _trial(script)
    block = f"<details><summary>repro.py</summary>\n\n{_block('python', script)}\n\n</details>"
    copied = f"it holds the source of {' and '.join(sources)}" if sources else ""
    ending = "\n".join(line[:300] for line in printed.splitlines()[-_OUTPUT_LINES:])
    if status == 0:
        said = "The script below passes on the reporter's machine, so it does not show the fault."
        verdict = "its script passes here. `tilefuzz replay` says whether the kernel still has the fault"
    elif _shows(finding, status, printed):
        said = f"{_how_to_run(sources, given)} On the reporter's machine it ends with:\n\n{_block('text', ending)}"
        verdict = "its script shows the fault"
    else:
        said = "The script below is untested, since it does not run by itself on the reporter's machine."
        verdict = f"its script does not run in an empty folder: {(ending or 'it timed out').splitlines()[-1]}"
    return f"{said}\n\n{block}", "\n".join(filter(None, [verdict, copied]))


def _how_to_run(sources: dict[str, str], given: list[str]) -> str:
    if not sources:
        return "The script below needs tilefuzz, and exits with status 0 once the kernel is right."
    command = shlex.join(["python", reproducer.SCRIPT, *given])
    return (
        "The script below needs `pip install numpy ml_dtypes safetensors`, and exits with status 0 if the kernel is "
        f"right. It runs its own copy of {' and '.join(map(_code, sources))}. To check a fix, edit that copy, or name "
        f"your own file, as in {_code(command)}."
    )


def _trial(script: str) -> tuple[int | None, str]:
    """Runs a script in an empty folder, as its reader will. Returns its exit status, if it ends, and its output."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, reproducer.SCRIPT).write_text(script, encoding="utf-8")
        try:
            done = subprocess.run(
                [sys.executable, reproducer.SCRIPT], cwd=folder, env=os.environ | {"TMPDIR": folder}, text=True,
                errors="replace", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=_TRIAL_SECONDS,
            )  # fmt: skip
        except subprocess.TimeoutExpired:
            return None, ""
    return done.returncode, _without_folders(done.stdout).strip()


def _without_folders(output: str) -> str:
    """Returns text without the reporter's folders in its paths."""
    return re.sub(r"(?<![\w/.])/(?:[\w.+-]+/)+(?=[\w.+-])", "", output)


def _versions(finding: Finding, source: str) -> list[str]:
    """Returns what found it, and then what this machine has of the libraries that the kernel's file names."""
    installed = {
        distribution.name.lower().replace("_", "-"): distribution.version
        for distribution in importlib.metadata.distributions()
    }
    named = [
        name
        for module, name in _LIBRARIES.items()
        if re.search(rf"(\b|_){module.partition('_')[0]}(\b|_)", f"{finding.target} {source}")
    ]
    here = [f"{name} {installed[name]}" for name in named if name in installed]
    here += [
        f"tilefuzz {__version__}",
        f"Python {platform.python_version()}",
        f"{platform.system()} {platform.machine()}",
    ]
    return [f"found on     {finding.report.ran_on}", f"exported on  {', '.join(here)}"]


def _literal(source: str) -> str:
    """Returns source code as a Python string that stays readable, if it can."""
    is_plain = "'''" not in source and source.endswith("\n") and printable(source) == source
    return f"r'''{source}'''" if is_plain else ascii(source)


def _fence(content: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", content))])


def _block(language: str, content: str) -> str:
    fence = _fence(content, 3)
    return f"{fence}{language}\n{printable(content).rstrip()}\n{fence}"


def _code(name: str) -> str:
    name = " ".join(printable(name).split())
    return f"`{name}`" if "`" not in name else f"{_fence(name, 1)} {name} {_fence(name, 1)}"
