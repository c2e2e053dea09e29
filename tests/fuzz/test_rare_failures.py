"""A rare failure keeps its kind, and is not called fixed by luck."""

WHERE = 'where={"dtype": "float32", "rows": range(1, 4), "cols": range(1, 40)}'
COUNT_CALLS = 'open("calls", "a").write("."); calls = os.path.getsize("calls")\n'


def test_a_crash_that_is_seen_once_is_a_flaky_crash_and_is_kept(project):
    project.softmax(f"{COUNT_CALLS}if calls == 20: os.abort()", WHERE)
    finding = project.run(cases=30).finding
    assert (finding["kind"], finding["flaky"], finding["rate"]["failures"]) == ("crash", True, 1)
    replayed = project.cli("replay", "--target", "k.py")
    assert replayed.json["cases"][0]["status"] == "not seen" and "not seen in 1," in replayed.out
    project.cli("prune", "--fixed", "--target", "k.py")
    assert project.ids() == [finding["id"]] and project.run(cases=5).target["now_passing"] == []


def test_a_fault_on_one_call_in_a_hundred_gets_enough_calls(project):
    is_wrong = 'zlib.crc32(str(calls).encode()) % 100 == 0 and not os.path.exists("fixed")'
    project.softmax(f"{COUNT_CALLS}if {is_wrong}: y += 1", WHERE)
    finding = project.run(cases=300).finding
    assert (finding["kind"], finding["earlier_calls"], finding["report"]["passes_if"]) == ("nondeterministic", 0, "")
    for _ in range(3):
        (replayed,) = project.cli("replay", "--target", "k.py").json["cases"]
        assert replayed["status"] == "flaky" and 0.004 < replayed["rate"] < 0.03
    (project.folder / "fixed").touch()
    calls_before = (project.folder / "calls").stat().st_size
    assert project.cli("replay", "--target", "k.py").json["cases"][0]["status"] == "fixed"
    assert (project.folder / "calls").stat().st_size - calls_before > 400
