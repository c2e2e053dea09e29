import pytest


@pytest.mark.parametrize(
    ("condition", "smallest"),
    [
        ("cols > 1024", {"rows": 1, "cols": 1025}),
        ("cols > 40", {"rows": 1, "cols": 41}),
        ("cols > 100 and cols % 8 == 3", {"rows": 1, "cols": 107}),
        ("cols > 20 and cols % 13 == 5", {"rows": 1, "cols": 31}),
        ("cols > 200 and cols % 64 == 0", {"rows": 1, "cols": 256}),
        ("rows == cols > 3", {"rows": 4, "cols": 4}),
        ("rows > 6 and cols > 9 and x.dtype == np.float32", {"rows": 7, "cols": 10, "dtype": "float32"}),
        ("cols > 9 and tile == 32", {"rows": 1, "cols": 10, "tile": 32}),
    ],
)
def test_fields_shrink_to_their_true_minimum_and_values_to_ones(project, condition, smallest):
    project.softmax(f"if {condition}: y[:, -1] = 0", 'knobs={"tile": [64, 8, 32]}', "x, tile")
    finding = project.run(cases=400).finding
    plain = {"dtype": "float16", "strides": "contiguous", "values": "ones", "seed": 0, "tile": 8}
    assert finding["kind"] == "wrong-value" and finding["case"] == plain | smallest


@pytest.mark.parametrize(
    "body",
    [
        "if rows * cols > 300: y[-1] = 0",
        "if cols % 16: y[:, -1] = 0",
        "y = np.exp(x.astype('f4')); y /= y.sum(-1, keepdims=True)",
        "y = np.pad(softmax(x[:, :-1]), ((0, 0), (0, 1)))",
    ],
    ids=["a product of sizes", "a tail", "no maximum", "an empty loop raises"],
)
def test_one_fault_gives_one_finding(project, body):
    project.softmax(body)
    finding = project.run(cases=250).finding
    assert finding["kind"] == "wrong-value" and finding["seen"] > 10


@pytest.mark.parametrize(
    ("first", "second", "smallest"),
    [
        ("if cols % 8 == 3: y[:, -1] = 0", "if rows > 20: y[-1] = 0", {(1, 3), (21, 1)}),
        ("if cols % 7 == 3: y[:, -1] = 0", "if cols > 200: y[0] = 0", {(1, 3), (1, 201)}),
        ("if x.dtype == np.float16: y += 1", "if cols > 30: y[0] = 0", {(1, 1), (1, 31)}),
        ("if cols > 32 and cols % 32: y *= 1.1", "if cols >= 256: y[:, 200:] = 7", {(1, 33), (1, 256)}),
        ("if cols > 9: y[:, -1] = 0", "assert cols < 50", {(1, 10), (1, 50)}),
    ],
)
def test_two_faults_give_two_findings(project, first, second, smallest):
    project.softmax(f"{first}\n{second}")
    findings = project.run(cases=250).target["findings"]
    assert sorted((each["case"]["rows"], each["case"]["cols"]) for each in findings) == sorted(smallest)


def test_a_finding_reads_well(project):
    project.softmax("if cols > 16 and cols % 16: y[:, -1] = 0")
    result = project.run()
    finding = result.finding
    assert (
        f"""
FAIL kernel · softmax · wrong-value · {finding["id"]} · seen {finding["seen"]} times in 100 cases
smallest    dtype=float16 rows=1 cols=17 values=ones
where       out[row=0, col=16]: 1 of 17 elements
worst       got 0.0, expected 0.05882, allowed ±1.6e-05 (3,740×)
errors      MERE 0.0588, MARE 1, RMSE 0.0143
fails if    cols > 16 and cols % 16 != 0  (on all {finding["rule"]["cases"]} cases tried with values=ones)
passes if   cols=16 or 32;  no effect: dtype, rows
memory      guards intact, inputs unchanged, same result 3 of 3 times
ran on      cpu, {result.target["framework"]}
replay      tilefuzz replay {finding["id"]} --target k.py::kernel
"""
        in result.out
    )


def test_a_fault_left_by_an_earlier_call_is_saved_with_it(project):
    project.softmax("""
        y = y * kernel.__dict__.get("left", 1)
        kernel.left = 2 if cols > 50 else 1
    """)
    finding = project.run().finding
    assert (finding["earlier_calls"], finding["case"]["cols"]) == (1, 1)
    assert "with cols=51" in project.cli("show", finding["id"]).out
    assert project.cli("replay", "--target", "k.py").json["cases"][0]["status"] == "failing"


def test_a_flaky_fault_is_one_finding_and_replays_with_its_rate(project):
    project.softmax("if cols > 12 and os.urandom(1)[0] < 128: y[0] = 0")
    finding = project.run().finding
    assert (finding["kind"], finding["flaky"], finding["case"]["cols"]) == ("nondeterministic", True, 13)
    result = project.cli("replay", "--target", "k.py")
    assert (result.status, result.json["cases"][0]["status"]) == (1, "flaky") and " of 40 calls" in result.out
