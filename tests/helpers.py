"""Running tilefuzz as its users do: by its command line, in a folder of their own, with real workers."""

import contextlib
import io
import itertools
import json
import os
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

from tilefuzz.core.ops import OPS, find_op
from tilefuzz.core.space import Space
from tilefuzz.fuzz.cli.app import run_command
from tilefuzz.strategies.inputs import build_inputs
from tilefuzz.strategies.sampling.stream import stream

KERNELS = Path(__file__).parent / "kernels"
# Hundreds of processes start here: one thread each, and compiled modules kept.
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}


def with_path(folder):
    """An environment in which this folder, relative to the tests, is on Python's path."""
    return ENVIRONMENT | {"PYTHONPATH": str(Path(__file__).parent / folder)}


# Without bfloat16 a run starts in a third of the time, and without huge cases its oracle takes next to none.
QUICK_WHERE = {"dtype": ["float16", "float32"], "rows": range(1, 65), "cols": range(1, 4097)}
PREAMBLE = """\
import ctypes, os, sys, time, zlib
import numpy as np
import tilefuzz

def softmax(x):
    weights = np.exp(x.astype(np.float32) - x.astype(np.float32).max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)

"""


@dataclass
class Result:
    status: int
    out: str
    err: str
    json: dict | None

    @property
    def target(self):
        (only,) = self.json["targets"]
        return only

    @property
    def finding(self):
        assert len(self.target["findings"]) == 1, self.out
        return self.target["findings"][0]

    def assert_refused(self, *phrases):
        assert self.status == 2, self.out + self.err
        assert f"\n{self.err}".count("\nerror:") == 1 and "Traceback" not in self.out + self.err, self.err
        for phrase in phrases:
            assert phrase in self.err


@dataclass
class Project:
    folder: Path

    def write(self, source, name="k.py"):
        (self.folder / name).write_text(PREAMBLE + textwrap.dedent(source))

    def softmax(self, body, declaration="", parameters="x", name="k.py"):
        """A softmax target named `kernel`. `body` may change `y`, and sees `rows` and `cols`."""
        lines = ["y = softmax(x)", "rows, cols = x.shape", textwrap.dedent(body), "return y"]
        if "where" not in declaration:
            declaration = f"where={QUICK_WHERE}, {declaration}"
        head = f'@tilefuzz.target("softmax", {declaration})\ndef kernel({parameters}):\n'
        self.write(head + textwrap.indent("\n".join(lines), "    ") + "\n", name)

    def start(self, *arguments, **options):
        command = [sys.executable, "-m", "tilefuzz", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, cwd=self.folder, text=True, **{"env": ENVIRONMENT} | pipes | options)

    def cli(self, *arguments, env=ENVIRONMENT, own_process=False, **options):
        """Runs a command. That happens in this process, unless the command forks jobs or must load other code."""
        record, words = self.folder / "result.json", list(map(str, arguments))
        record.unlink(missing_ok=True)
        if words[0] in ("run", "replay", "list", "status") and "--json" not in words:
            words += ["--json", str(record)]
        loads_otherwise = any(env.get(name) != ENVIRONMENT.get(name) for name in ("PYTHONPATH", "LD_PRELOAD"))
        needs_process = own_process or options or loads_otherwise or {"-j", "--jobs", "--cluster"} & set(words)
        if needs_process:
            status, out, err = self._in_own_process(words, env, options)
        else:
            status, out, err = self._in_this_process(words, env)
        return Result(status, out, err, json.loads(record.read_text()) if record.exists() else None)

    def _in_own_process(self, words, env, options):
        process = self.start(*words, env=env, **options)
        try:
            out, err = process.communicate(timeout=400)
        finally:
            process.kill()
        return process.returncode, out, err

    def _in_this_process(self, words, env):
        with (
            contextlib.chdir(self.folder),
            mock.patch.dict(os.environ, env, clear=True),
            contextlib.redirect_stdout(io.StringIO()) as out,
            contextlib.redirect_stderr(io.StringIO()) as err,
            pytest.raises(SystemExit) as ended,
        ):
            run_command(words)
        return ended.value.code, out.getvalue(), err.getvalue()

    def run(self, *arguments, target="k.py", cases=100, **options):
        return self.cli("run", target, "--cases", cases, "--seed", 1, *arguments, **options)

    def lines(self, name="calls"):
        return (self.folder / name).read_text().splitlines() if (self.folder / name).exists() else []

    def ids(self, corpus="tilefuzz-corpus"):
        return sorted(path.parent.name for path in (self.folder / corpus).glob("*/*/case.json"))

    def files(self):
        corpus = self.folder / "tilefuzz-corpus"
        return {
            path: path.read_bytes() for path in corpus.rglob("*") if path.is_file() and path.parent.name != ".campaigns"
        }


# Appends a line for each call to the file `calls`, or to the one that LOG names.
LOG_CALL = 'print(x.dtype, x.shape, zlib.crc32(x.tobytes()), file=open(os.environ.get("LOG", "calls"), "a"))'


WITHOUT = "import runpy, sys; sys.modules.update(tilefuzz=None, hypothesis=None); del sys.argv[0]; "


def reproduce(project, *arguments):
    """Runs the script that was exported to the folder `report`, where tilefuzz cannot be imported."""
    command = [sys.executable, "-c", f"{WITHOUT}runpy.run_path(sys.argv[0])", project.folder / "report/repro.py"]
    done = subprocess.run([*command, *arguments], cwd="/", env=ENVIRONMENT, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def build(case):
    return build_inputs(find_op(case.op), case)


def campaign_cases(op, count, *, where=None, optional=None, compiles=False):
    space = Space.of(OPS[op], OPS[op].optional if optional is None else optional).where(where)
    return list(itertools.islice(stream(space, "tests", compiles=compiles), count))


def without_sinks_or_alibi(op):
    """The other optional arguments. tests/heavy/test_llm_ops.py has the kernels that take these two."""
    return [name for name in OPS[op].optional if name not in ("sinks", "alibi_slopes")]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
