"""The sample kernels, briefly. benchmarks/ runs them at full length."""

import pytest

from helpers import KERNELS
from kernels import faulty, weak

# Each needs one axis at its extreme, which takes longer than a test should wait for by chance.
HINTS = {
    "page_ids_in_int16": ["spare_pages=30000..40000", "block_size=1,2", "kv_heads=1", "head_dim=1,2"],
    "grid_limit_256": ["batch=1,257", "seq_len=1..4"],
    "partition_limit": ["seq_len=16000..17000", "batch=1", "kv_heads=1", "head_dim=1,2", "group=1"],
    "mla_key_tile_of_512": ["heads=65,128", "head_dim=512", "batch=1"],
}
GROUPS = 6


@pytest.mark.parametrize("group", range(GROUPS))
def test_common_faults_are_found_once_with_the_right_kind(project, group):
    names = [name for name in faulty.FAULTS if name not in HINTS][group::GROUPS]
    result = project.cli("run", *(f"{KERNELS}/faulty.py::{name}" for name in names), "--cases", 120, "--seed", 1)
    found = {each["name"]: [finding["kind"] for finding in each["findings"]] for each in result.json["targets"]}
    assert {name: kinds for name, kinds in found.items() if len(kinds) != 1} == {}
    assert {name: kinds for name, kinds in found.items() if kinds[0] not in faulty.FAULTS[name][1]} == {}


@pytest.mark.parametrize("name", HINTS)
def test_faults_at_the_extremes_are_found_there(project, name):
    where = [word for hint in HINTS[name] for word in ("--where", hint)]
    finding = project.run(*where, target=f"{KERNELS}/faulty.py::{name}", cases=60).finding
    assert finding["kind"] in faulty.FAULTS[name][1]


def test_pairs_of_faults_are_told_apart(project):
    result = project.run(target=f"{KERNELS}/faulty.py::*+*", cases=80)
    assert [len(each["findings"]) for each in result.json["targets"]] == [2] * len(faulty.PAIRS)


@pytest.mark.parametrize(
    "kernels", ["sound.py::paged*", "sound.py::[md]*", "sound.py::softmax*", "faulty.py::no_fault"]
)
def test_sound_kernels_raise_no_alarm(project, kernels):
    result = project.run(target=f"{KERNELS}/{kernels}", cases=150)
    assert result.status == 0, result.out
    assert all(each["cases"] == 150 and each["vacuous"] < 15 for each in result.json["targets"])


def test_weak_arithmetic_is_a_finding_until_declared(project):
    targets = project.run(target=f"{KERNELS}/weak.py", cases=100).json["targets"]
    kinds = [[finding["kind"] for finding in each["findings"]] for each in targets]
    assert kinds == [[], ["precision"]] * len(weak.DECLARATIONS)
