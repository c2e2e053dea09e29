import json

import pytest

import tilefuzz
from helpers import KERNELS
from tilefuzz import Precision, UsageError
from tilefuzz.fuzz.campaign import progress


def test_the_function_stays_as_it_was():
    def kernel(x):
        return x

    assert tilefuzz.target("softmax")(kernel) is kernel


@pytest.mark.parametrize(
    ("op", "kernel", "options", "message"),
    [
        ("sofmax", lambda x: x, {}, "Valid: paged_attention"),
        ("softmax", lambda x: x, {"framework": "tf"}, "numpy, torch, jax"),
        ("softmax", lambda logits: 0, {}, "unknown argument of softmax 'logits'.*Valid: x, out"),
        ("softmax", lambda: 0, {}, "does not take x"),
        ("softmax", lambda x: x, {"where": {"colz": 1}}, "Did you mean 'cols'"),
        ("softmax", lambda x: x, {"where": {"cols": range(5, 5)}}, "empty"),
        ("softmax", lambda x: x, {"where": ["cols"]}, "must be a dict"),
        ("softmax", lambda x: x, {"layout": {"x": "col rows"}}, "Valid: row, col"),
        ("softmax", lambda x: x, {"layout": {"x": "col col"}}, "each of these once"),
        ("softmax", lambda x: x, {"layout": {"y": "col row"}}, "Valid: x, out"),
        ("softmax", lambda x: x, {"knobs": {"tile": [1]}}, "no parameter for the knob tile"),
        ("softmax", lambda x, tile: x, {"knobs": {"tile": []}}, "no values"),
        ("softmax", lambda x, cols: x, {"knobs": {"cols": [1]}}, "name of a field"),
        ("softmax", lambda x: x, {"framework": "jax", "where": {"strides": "transposed"}}, "no strides"),
        ("attention", lambda q, k, v: q, {}, "pin it"),
        ("attention", lambda q, k, v, scale, window: q, {}, "needs the argument causal"),
        ("attention", lambda q, k, v, scale: q, {"where": {"window": 4}}, "only if the kernel takes"),
        ("attention", lambda q, k, v, scale: q, {"conventions": {"causal_alignment": "top"}}, "end, start"),
    ],
)
def test_mistakes_name_the_valid_choices(op, kernel, options, message):
    with pytest.raises(UsageError, match=message):
        tilefuzz.target(op, **options)(kernel)


@pytest.mark.parametrize("options", [{"scores": "int4"}, {"ulps": 0}, {"ulps": "4"}])
def test_bad_precision_is_refused(options):
    with pytest.raises(UsageError, match="Precision"):
        Precision(**options)


def test_where_requires_layout_and_knobs_reach_the_kernel(project):
    project.write("""
        import json

        @tilefuzz.target(
            "softmax", name="mine", where={"dtype": np.float32, "cols": range(8, 65, 8)},
            requires=lambda case: case["rows"] <= case["cols"] and case["cast"] is not None,
            layout={"x": "col row", "out": "col row"}, knobs={"tile": [(1, 2), (3, 4)], "cast": [None, np.float32]},
        )
        def kernel(x, out, tile, cast, unrelated=5):
            with open("calls", "a") as log:
                print(json.dumps([x.shape, x.flags.c_contiguous, x.dtype == cast, repr(tile)]), file=log)
            out[...] = softmax(x.T).T
    """)
    result = project.run("--verbose")
    assert result.status == 0 and (result.target["name"], result.target["cases"]) == ("mine", 100)
    assert f"{result.target['rejected']} of {100 + result.target['rejected']} cases, by `requires`" in result.out
    assert "never varied: unrelated" in result.out
    calls = [json.loads(line) for line in (project.folder / "calls").read_text().splitlines()]
    assert all(cols % 8 == 0 and rows <= cols <= 64 and all(flags) for (cols, rows), *flags, _ in calls)
    assert {call[-1] for call in calls} == {"(1, 2)", "(3, 4)"}


def test_declined_cases_are_shown_and_not_counted(project):
    project.softmax('if cols % 2: raise tilefuzz.Unsupported("odd width")\nopen("ran", "a").write("x")')
    result = project.run(cases=50)
    assert (result.status, result.target["cases"], result.target["findings"]) == (0, 50, [])
    assert result.target["declined"] > 0 and "odd width" in result.out
    assert len((project.folder / "ran").read_text()) >= 50


@pytest.mark.parametrize(
    ("body", "declaration"), [('raise tilefuzz.Unsupported("no")', ""), ("", "requires=lambda case: False")]
)
def test_a_target_that_runs_nothing_is_no_pass(project, monkeypatch, body, declaration):
    monkeypatch.setattr(progress, "_MOST_REFUSALS", 200)
    project.softmax(body, declaration)
    project.run("--where", "cols=1..9", "--where", "rows=1").assert_refused("no case ran on k.py")


def test_atomics_allow_reruns_to_differ_within_the_bound(project):
    wobble = "y = np.where(np.frombuffer(os.urandom(cols), 'u1') < 128, y, np.nextafter(y, np.float32(0)))"
    project.softmax(wobble, 'where={"dtype": "float32"}')
    assert project.run(cases=30).finding["kind"] == "nondeterministic"
    project.softmax(wobble, 'where={"dtype": "float32"}, atomics=True')
    assert project.run(cases=30).status == 0


def test_nz_layouts_reach_the_kernel_and_come_back(project):
    project.write("""
        @tilefuzz.target("sqrt", where={"dtype": "float32"}, layout={"x": "col row nz", "out": "col row nz"})
        def tiled(x):
            assert x.ndim == 4 and x.shape[2:] == (16, 16) and x.flags.c_contiguous
            return np.sqrt(x)

        @tilefuzz.target("sqrt", where={"dtype": "float32"}, layout={"x": "nz"}, inplace="x")
        def forgets_second_tile(x):
            x[:1] = np.sqrt(x[:1])
    """)
    sound, faulty = project.run(cases=30).json["targets"]
    assert not sound["findings"] and [each["case"]["cols"] for each in faulty["findings"]] == [17]


@pytest.mark.parametrize("dtype", ["hifloat8", "float8_e4m3fnuz"])
def test_rare_formats_run_and_are_saved(project, dtype):
    project.write(f"""
        HIFLOAT8 = np.loadtxt({str(KERNELS.parent / "core" / "hifloat8.txt")!r}).ravel()

        @tilefuzz.target("cast", where={{"dtype": "{dtype}", "to": "float32"}})
        def kernel(x, to):
            y = (HIFLOAT8[x] if x.dtype == np.uint8 else x).astype(to)
            return np.where(y == 224, 0, y)
    """)
    assert "expected 224.0" in project.run(cases=40).finding["report"]["worst"]
    assert project.cli("replay", "--target", "k.py").json["cases"][0]["status"] == "failing"
