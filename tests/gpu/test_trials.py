"""Trials of the CUDA-only checks. Each may move into tilefuzz once it has passed here on a GPU."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
KIND_OF = {"memcheck": "out-of-bounds", "racecheck": "race", "initcheck": "unwritten-output"}
CALL = """
import torch
from device_faults import cuda_add

x, y = torch.ones(1, 1000).cuda(), torch.ones(1, 1000).cuda()
cuda_add(x, y, torch.empty_like(x), {fault})
torch.cuda.synchronize()
"""


@pytest.mark.parametrize("mode", ["replayed", "behind_a_producer"])
def test_another_way_of_launching_tells_a_faulty_kernel_from_a_sound_one(on_gpu, mode):
    result = on_gpu("run", f"{HERE}/launch_modes.py::{mode}_*", "--cases", 10, "--time", 100, "--seed", 1)
    assert {run["name"]: run["status"] for run in result.json["targets"]} == {
        f"{mode}_sound": "ok", f"{mode}_faulty": "failed",
    }  # fmt: skip


def sanitized(tool, *arguments):
    """Runs Python under one of compute-sanitizer's tools. Returns the kind of finding that its report amounts to."""
    assert shutil.which("compute-sanitizer"), "compute-sanitizer is not on PATH"
    # Without torch's cache each tensor is an allocation of its own, so the sanitizer knows where it ends.
    path = os.pathsep.join([str(HERE), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": path}
    command = ["compute-sanitizer", "--tool", tool, "--print-limit", "3", sys.executable, *arguments]
    report = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200).stdout
    print(report)
    if "Device not supported" in report:
        pytest.skip("compute-sanitizer refuses this device")
    summary = re.search(r"(?:ERROR|RACECHECK) SUMMARY: (\d+)", report)
    assert summary, "compute-sanitizer gave no summary"
    return KIND_OF[tool] if int(summary[1]) else None


@pytest.mark.parametrize("is_faulty", [False, True])
@pytest.mark.parametrize(
    ("tool", "fault"), [("memcheck", "reads_past=1"), ("racecheck", "has_barrier=0"), ("initcheck", "reads_scratch=1")]
)
def test_the_sanitizer_reports_a_fault_and_nothing_else(tool, fault, is_faulty):
    assert sanitized(tool, "-c", CALL.format(fault=fault * is_faulty)) == (KIND_OF[tool] if is_faulty else None)


def test_a_saved_finding_can_be_rerun_under_the_sanitizer(on_gpu, project):
    finding = on_gpu("run", f"{HERE}/device_faults.py::without_barrier", "--cases", 10, "--seed", 1).target["findings"][
        0
    ]
    assert project.cli("export", finding["id"], "--out", "report").status == 0
    assert sanitized("racecheck", project.folder / "report/repro.py", HERE / "device_faults.py") == "race"
