"""Run by `make test-versions` in environments other than the pinned one, beside some of the other suites' tests."""

import re
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_every_lower_bound_is_in_one_of_the_environments():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ranges = " ".join([*project["dependencies"], *map(" ".join, project["optional-dependencies"].values())])
    pins = "".join(
        (ROOT / name).read_text() for name in ("requirements-oldest.txt", "requirements-gpu-host.txt", "Makefile")
    )
    bounds = re.findall(r"([\w-]+)>=([\d.]+)", ranges)
    assert bounds and [name for name, least in bounds if not re.search(rf"{name}=={least}(\.0)?\s", pins)] == []


def test_both_interpreters_have_their_checks_and_repairs(project):
    rows = project.cli("doctor", "--device", "cpu", "--json", "result.json").json["back_ends"]
    assert "FAILED" not in {row["status"] for row in rows}
    checks = {name: outcome for row in rows for name, outcome in row["checks"].items()}
    assert set(checks.values()) == {"ok"} and "Pallas TPU interpreter" in checks
    assert ("self-test in bfloat16" in checks) == bool(find_spec("triton"))


@pytest.mark.parametrize("dtype", ["float8_e4m3fnuz", "bfloat16"])
def test_a_finding_is_saved_replayed_exported_and_reported(project, dtype):
    project.write(f"""
        @tilefuzz.target("cast", where={{"dtype": "{dtype}", "to": "float32"}})
        def kernel(x, to):
            return np.zeros(x.shape, np.float32)
    """)
    finding = project.run(cases=5).target["findings"][0]
    assert project.cli("replay", "--target", "k.py").status == 1
    assert project.cli("export", finding["id"]).status == project.cli("report").status == 0
