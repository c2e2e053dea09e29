"""What a user installs, away from the checkout and with only the core dependencies. Run by `make test-package`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_fuzzes_the_readmes_kernel(tmp_path, source):
    programs, clone, requirement = tmp_path / "venv/bin", tmp_path / "clone", f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", programs.parent, check=True)
    if source == "wheel":
        run("git", "clone", ROOT, clone, check=True)
        run(programs / "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, clone, check=True)
        (requirement,) = tmp_path.glob("*.whl")
    run(programs / "pip", "install", requirement, check=True)
    assert run(programs / "python", "-c", "import torch").returncode

    def tilefuzz(*arguments):
        return run(programs / "tilefuzz", *arguments, cwd=tmp_path)

    (tmp_path / "kernels.py").write_text(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1])
    fuzzed = tilefuzz("run", "kernels.py", "--cases", 50, "--seed", 1)
    assert fuzzed.returncode == 1 and "cols=33" in fuzzed.stdout, fuzzed.stderr
    (saved,) = (tmp_path / "tilefuzz-corpus").glob("*/*/case.json")
    # These need the files that the package holds beside its code.
    for command in (["report"], ["export", json.loads(saved.read_text())["id"]], ["show", "27a54947"]):
        assert (result := tilefuzz(*command)).returncode == 0, result.stderr
    assert "pip install torch" in tilefuzz("run", "torch.add").stderr
