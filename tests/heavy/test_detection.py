"""Sample kernels of each kind, from the command line. benchmarks/ runs them all."""

import json

import pytest

from helpers import KERNELS
from kernels import faulty, matmul, nsa, rows  # noqa: F401  (they fill in FAULTS)
from kernels.labels import FAULTS

SAMPLES = [
    ("faulty", "tail_v_times_zero skips_empty_sequences stores_whole_vectors scales_q_in_place table_read_in_pairs"),
    ("faulty", "race truncates_result max_starts_at_zero drops_lone_tail assumes_unit_stride"),
    ("matmul", "gmm_last_rows_unwritten add_gmm_changes_y add_gmm_in_place_y_left_as_it_was"),
    ("nsa", "compress_repeats_first_block window_attention_negative_start select_duplicates_when_short"),
    ("rows", "cast_flushes_float8_subnormals topk_padding_scores_zero topk_compares_in_bfloat16"),
]


@pytest.mark.parametrize(("module", "names"), SAMPLES)
def test_a_fault_is_found_once_with_the_right_kind(project, module, names):
    targets = [f"{KERNELS}/{module}.py::{name}" for name in names.split()]
    result = project.cli("run", *targets, "--cases", 70, "--seed", 1)
    found = {each["name"]: [finding["kind"] for finding in each["findings"]] for each in result.json["targets"]}
    assert {name: kinds for name, kinds in found.items() if len(kinds) != 1 or kinds[0] not in FAULTS[name][1]} == {}
    replayed = project.cli("replay", "--target", f"{KERNELS}/{module}.py").json["cases"]
    assert len(replayed) == len(found) and {each["status"] for each in replayed} <= {"failing", "flaky"}


def test_the_sweep_finds_one_bad_bit_pattern_and_shrinks_to_it(project):
    arguments = "--where", "dtype=float16", "--where", "rows=1..8", "--where", "cols=1..128"
    finding = project.run(*arguments, target=f"{KERNELS}/rows.py::sqrt_one_bad_pattern").finding
    assert (finding["case"]["rows"], finding["case"]["cols"]) == (1, 1) and "x=199.5" in finding["report"]["worst"]


@pytest.mark.parametrize(
    "pair",
    [
        "tail_v_times_zero+gqa_interleaved",
        "window_one_too_wide+v_scale_only_for_e4m3",
        "head_tail_dropped+softcap_before_scale",
    ],
)
def test_pairs_of_faults_are_told_apart(project, pair):
    findings = project.run(target=f"{KERNELS}/faulty.py::{pair}", cases=80).target["findings"]
    # On a kernel with only one of the faults, only that fault's finding still fails.
    project.write(f"""
        sys.path.append({str(KERNELS.parent)!r})
        from kernels.faulty import paged_target

        optional = ["window", "softcap", "k_scale", "v_scale", "lse", "splits"]
        paged_target("first", [{pair.split("+")[0]!r}], optional)
        paged_target("second", [{pair.split("+")[1]!r}], optional)
        """)
    replays = [project.cli("replay", "--target", f"k.py::{name}").json["cases"] for name in ("first", "second")]
    failing = [[case["id"] for case in cases if case["status"] == "failing"] for cases in replays]
    assert sorted(failing) == sorted([finding["id"]] for finding in findings)


def test_a_case_without_the_option_that_a_finding_needs_is_no_repeat_of_it(project):
    target = f"{KERNELS}/faulty.py::head_tail_dropped+softcap_before_scale"
    one_token = "--where", "scale=default", "--where", "seq_len=1"
    first = project.run(*one_token, "--where", "head_dim=1..32", target=target, cases=10).finding
    path = project.folder / first["path"] / "case.json"
    saved = json.loads(path.read_text())
    saved["rule"] = saved["neighbours"]["rule"] = None  # most findings have none
    path.write_text(json.dumps(saved))
    findings = project.run(*one_token, "--where", "head_dim=1,2,48", target=target, cases=40).target["findings"]
    assert sorted(finding["case"]["head_dim"] for finding in findings) == [2, 48]


@pytest.mark.parametrize("kernels", ["sound.py::*_[tj]*", "matmul.py::sound*"])
def test_sound_kernels_raise_no_alarm(project, kernels):
    result = project.run(target=f"{KERNELS}/{kernels}", cases=50)
    assert result.status == 0, result.out
    targets = result.json["targets"]
    assert all(target["cases"] == 50 and target["vacuous"] <= 3 for target in targets)
    assert sum(target["vacuous"] for target in targets) <= 0.025 * 50 * len(targets)


def test_weak_arithmetic_is_a_finding_until_declared(project):
    targets = project.run("--where", "seq_len=1..100", target=f"{KERNELS}/weak.py::*declared*", cases=40).json[
        "targets"
    ]
    assert [[finding["kind"] for finding in each["findings"]] for each in targets] == [[], ["precision"]] * 4
