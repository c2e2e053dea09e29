"""Faults that only a device shows."""

from pathlib import Path

import pytest

FAULTS = Path(__file__).with_name("device_faults.py")


def run(on_gpu, name):
    return on_gpu("run", f"{FAULTS}::{name}", "--cases", 30, "--time", 100, "--seed", 1).target


@pytest.mark.parametrize("name", ["sound", "with_barrier"])
def test_the_sound_twins_pass(on_gpu, name):
    assert run(on_gpu, name)["status"] == "ok"


def test_a_run_recovers_from_an_illegal_address(on_gpu):
    (finding,) = run(on_gpu, "illegal_address")["findings"]
    # Only a fresh context lets 4 columns pass after a fault.
    assert (finding["kind"], finding["case"]["cols"]) == ("crash", 5)


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("overrun", {"out-of-bounds"}),
        ("int32_offset", {"crash", "wrong-value", "unwritten-output", "out-of-bounds"}),
        ("without_barrier", {"nondeterministic", "wrong-value"}),
    ],
)
def test_a_fault_is_found(on_gpu, name, kinds):
    found = {finding["kind"] for finding in run(on_gpu, name)["findings"]}
    assert found and found <= kinds
