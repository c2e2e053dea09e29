"""What a run, a replay and a mark make of an op with several outputs."""

import textwrap

from helpers import KERNELS


def two_outputs(project, body, second_bound="0"):
    """A kernel whose `body` may change `first` and `second`, and sees `m`, `n` and the `widths` of earlier calls."""
    lines = ["first, second, (m, n) = x.copy(), -x, x.shape", textwrap.dedent(body), "widths.append(n)"]
    head = f"""
        WHERE, widths = {{"dtype": "float32", "m": range(1, 5), "n": range(1, 33), "values": ["ones", "normal"]}}, [0]

        @tilefuzz.custom_op({{"x": "m n"}}, results={{"first": "m n", "second": "m n"}}, where=WHERE)
        def both_signs(x, precision):
            ulp = 2.0**-23 * np.abs(x)
            return {{"first": (x, precision.ulps * ulp), "second": (-x, {second_bound} + 0 * x)}}

        @tilefuzz.target(both_signs)
        def kernel(x):
        """
    project.write(textwrap.dedent(head) + textwrap.indent("\n".join([*lines, "return first, second"]), "    "))


def by_output(result):
    findings = result.target["findings"]
    assert len({finding["output"] for finding in findings}) == len(findings), result.out
    return {finding["output"]: finding for finding in findings}


BOTH_WRONG = "first += n > 8; second += n > 20"


def test_findings_name_their_output_and_only_verbose_says_why_they_differ(project):
    two_outputs(project, BOTH_WRONG)
    result = project.run("--verbose", cases=40)
    first, second = (by_output(result)[name] for name in ("first", "second"))
    assert (first["case"]["n"], second["case"]["n"]) == (9, 21) and f"wrong-value in first {first['id']}" in result.out
    assert f"is a different bug from {first['id']}: it is second that is wrong, not first" in result.out
    assert "repeats " in result.out and "repeats " not in project.run(cases=10).out
    replayed = {case["output"]: case for case in project.cli("replay", "--target", "k.py").json["cases"]}
    assert (replayed["first"]["status"], replayed["second"]["status"]) == ("failing", "failing")
    assert replayed["second"]["note"] == "the same case also shows wrong-value in first"


def test_marking_or_fixing_one_output_leaves_the_others_finding(project):
    two_outputs(project, BOTH_WRONG)
    ids = {output: finding["id"] for output, finding in by_output(project.run(cases=40)).items()}
    project.cli("known", ids["first"], "reported")
    assert project.run(cases=10).status == 1
    two_outputs(project, "second += n > 20")
    replayed = project.cli("replay", "--target", "k.py").json["cases"]
    assert {case["id"]: case["status"] for case in replayed} == {ids["first"]: "fixed", ids["second"]: "failing"}


def test_a_saved_case_that_spoils_another_output_now_gets_a_finding_for_that(project):
    two_outputs(project, "first += n > 8")
    project.cli("known", project.run(cases=20).finding["id"], "reported")
    two_outputs(project, "first += n > 8; second += (m, n) == (1, 9) and (x == 1).all()")
    result = project.run(cases=1)
    assert result.status == 1 and by_output(result)["second"]["case"]["n"] == 9


def test_a_mark_covers_a_by_product_only_if_that_was_wrong_when_it_was_saved(project):
    def run(faults):
        project.write(f"""
            sys.path.append({str(KERNELS.parent)!r})
            from kernels.faulty import decode

            @tilefuzz.target("paged_attention", where={{"dtype": "float32", "batch": 1, "seq_len": range(1, 9),
                             "kv_heads": 1, "group": 1, "head_dim": 4, "block_size": 4, "values": ["ones", "normal"]}})
            def kernel(q, k_cache, v_cache, block_table, seq_lens, scale, out, lse):
                decode(set({faults}), q, k_cache, v_cache, block_table, seq_lens, scale, out, lse)
                out *= 2
            """)
        return project.run(target="k.py::kernel", cases=5)

    project.cli("known", run([]).finding["id"], "reported")
    findings = by_output(run(["lse_in_base_2"]))
    assert (findings["out"]["known"], findings["lse"]["known"]) == ("reported", None)


def test_an_output_that_is_always_wrong_hides_no_dependence_of_another_on_earlier_calls(project):
    two_outputs(project, "first += 1; second += n < 4 < widths[-1]")
    findings = by_output(project.run(cases=40))
    assert (findings["first"]["earlier_calls"], findings["second"]["earlier_calls"]) == (0, 1)


def test_each_output_can_depend_on_earlier_calls_in_a_way_of_its_own(project):
    two_outputs(project, "first += n < 4 < widths[-1]; second += n > 20 > widths[-1] > 0")
    findings = by_output(project.run(cases=60))
    assert [(findings[name]["earlier_calls"], findings[name]["flaky"]) for name in ("first", "second")] == [
        (1, False)
    ] * 2


def test_an_output_that_is_always_wrong_hides_no_crash_that_is_seen_once(project):
    body = """
        first += 1
        if (x != 1).any() and n > 20 and not os.path.exists("crashed"):
            open("crashed", "w"), os.abort()
        """
    two_outputs(project, "first += 1")
    project.run(cases=1)
    two_outputs(project, body)
    findings = by_output(project.run(cases=40))
    assert (findings["first"]["kind"], findings[None]["kind"], findings[None]["flaky"]) == (
        "wrong-value",
        "crash",
        True,
    )


def test_a_logic_bug_in_one_output_does_not_spoil_the_precision_to_accept_for_another(project):
    two_outputs(project, "first *= 1 + 2.0**-18 * np.sin(1e4 * x); second += 1")
    accept = by_output(project.run(cases=5))["first"]["report"]["to_accept"]
    assert accept in ("precision=tilefuzz.Precision(ulps=32)", "precision=tilefuzz.Precision(ulps=64)")


def test_a_second_output_that_no_bound_decides_is_counted(project):
    two_outputs(project, "second += 1", second_bound="np.inf")
    result = project.run(cases=30)
    assert result.target["vacuous"] == 30 and "100% of second is undecided" in result.out
