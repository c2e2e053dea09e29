"""A small problem at the end of huge tensors."""

import pytest

import tilefuzz
from helpers import KERNELS, campaign_cases

FAR_KERNELS = f"{KERNELS}/far.py"
SMALL = "--where", "dtype=float16", "--where", "strides=contiguous,past_int32"


def test_an_int32_page_offset_is_caught_and_replayed_in_little_memory(project):
    project.write(f"""
        import resource
        sys.path.append({str(KERNELS.parent)!r})
        from kernels.far import far_pages

        @tilefuzz.target("paged_attention", where={{"strides": ["contiguous", "past_int32"]}})
        def kernel(q, k_cache, v_cache, block_table, seq_lens, scale):
            out = far_pages(q, k_cache, v_cache, block_table, seq_lens, scale, "int32")
            print(k_cache.size, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, file=open("calls", "a"))
            return out
        """)
    finding = project.run(*SMALL, target="k.py::kernel", cases=10).finding
    assert (finding["kind"], finding["case"]["strides"]) == ("wrong-value", "past_int32")
    assert "strides=contiguous" in finding["report"]["passes_if"] and "pages of zeros" in finding["report"]["memory"]
    elements, kibibytes = (max(map(int, each)) for each in zip(*map(str.split, project.lines()), strict=True))
    assert elements > 2**31 and kibibytes < 2**20
    assert project.cli("replay", "--target", "k.py::kernel").json["cases"][0]["status"] == "failing"
    assert "tilefuzz replay" in project.cli("export", finding["id"]).out


def test_sound_kernels_pass_and_uint32_needs_more(project):
    names = "sound_far_pages", "sound_far_experts", "far_pages_uint32"
    result = project.cli("run", *(f"{FAR_KERNELS}::{each}" for each in names), *SMALL, "--cases", 8, "--seed", 1)
    assert result.status == 0 and [target["cases"] for target in result.json["targets"]] == [8] * 3, result.out
    target = f"{FAR_KERNELS}::far_pages_uint32"
    finding = project.run("--where", "strides=past_uint32", target=target, cases=2).finding
    assert (finding["kind"], finding["case"]["strides"]) == ("wrong-value", "past_uint32")


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_only_the_last_rows_are_judged_wherever_the_layout_puts_them(project, framework):
    project.write(f"""
        for name, first in {{"whole": 0, "short": 1}}.items():
            @tilefuzz.target("add", name=name, framework={framework!r}, layout={{"y": "col row"}},
                             where={{"strides": "past_int32", "rows": 3, "cols": 128, "dtype": "float32"}})
            def _(x, y, out, first=first):
                assert x.shape == out.shape == y.T.shape == (2**24 + 3, 128)
                out[first - 3:] = x[first - 3:] + y.T[first - 3:]
        """)
    whole, short = project.run(cases=3).json["targets"]
    assert (whole["findings"], [each["kind"] for each in short["findings"]]) == ([], ["unwritten-output"])


@pytest.mark.parametrize("copy", ["x.copy()[:, :1]", "np.empty((x.size, 2**20))"], ids=["past the limit", "refused"])
def test_a_copy_of_a_whole_tensor_is_no_finding(project, copy):
    where = {"dtype": "float32", "strides": "past_int32", "stop": 1}
    project.write(f'tilefuzz.target("slice_copy", where={where})(lambda x, start, stop: {copy})')
    result = project.run("--memory", "200M", cases=1)
    result.assert_refused("nothing was tested")
    assert "more memory than --memory" in result.out and not project.ids()


def test_what_cannot_be_placed_is_refused():
    with pytest.raises(tilefuzz.UsageError, match="cols of at least 128"):
        tilefuzz.strategies.cases("softmax", where={"strides": ["contiguous", "past_int32"], "cols": range(1, 65)})
    with pytest.raises(tilefuzz.UsageError, match="needs a target"):
        tilefuzz.strategies.materialise(*campaign_cases("softmax", 1, where={"strides": "past_int32"}))


LOOKUP = """
    @tilefuzz.op({{"table": "slots dim", "ids": tilefuzz.Tensor("n", below="slots", pad=-1)}}, where={op_where})
    def lookup(table, ids):
        return np.where(ids[:, None] < 0, 0, table[ids])

    @tilefuzz.target(lookup, where={{"dtype": "float32", "n": range(1, 9)}} | {where})
    def kernel(table, ids):
        index = np.int64
        {line}
        at = (ids.astype(index) * index(table.shape[1])).astype(np.int64)[:, None] + np.arange(table.shape[1])
        return np.where(ids[:, None] < 0, 0, table.reshape(-1)[at])
"""


def run_lookup(project, line, *budget, where=None, op_where=None):
    project.write(LOOKUP.format(line=line, where=where or {}, op_where=op_where or {}))
    return project.cli("run", "k.py", "--seed", 1, *(budget or ("--time", 60, "--cases", 40)))


def test_a_long_run_tries_a_users_indexed_axis_unasked(project):
    assert run_lookup(project, "index = np.int32", "--time", 59, "--cases", 40).status == 0
    finding = run_lookup(project, "index = np.int32").finding
    assert (finding["case"]["strides"], finding["case"]["n"]) == ("past_int32", 1)
    assert project.cli("replay", "--target", "k.py").json["cases"][0]["status"] == "failing"
    result = run_lookup(project, "")
    assert result.target["now_passing"] and result.target["huge_tensors"] == {"slots": {"ran": True, "because": None}}


@pytest.mark.parametrize(
    ("line", "because"),
    [("table = table.copy()", "more memory"), ("assert table.size < 2**31, 'size is out of bounds'", "AssertionError")],
)
def test_a_kernel_that_cannot_afford_or_refuses_them_is_noted(project, line, because):
    result = run_lookup(project, line)
    assert result.target["status"] == "ok" and because in result.target["huge_tensors"]["slots"]["because"]
    assert "not along slots" in result.out and not result.target["declined"]


@pytest.mark.parametrize(
    "limit",
    [{"where": {"slots": range(1, 4097)}}, {"op_where": {"slots": range(1, 99)}}, {"where": {"strides": "contiguous"}}],
)
def test_a_declared_limit_is_kept_to(project, limit):
    result = run_lookup(project, "index = np.int32", **limit)
    assert result.status == 0 and not result.target["huge_tensors"]


@pytest.mark.parametrize(
    ("formula", "can_grow"),
    [("x * 2", True), ("x - x.mean(0)", False), ("x * (np.arange(len(x)) % 2)[:, None]", False)],
)
def test_a_leading_axis_grows_only_if_zeros_before_it_change_nothing(project, formula, can_grow):
    project.write(f"""
        @tilefuzz.op({{"x": "rows cols"}}, where={{"dtype": "float32", "rows": 3, "cols": 128, "values": "normal"}})
        def formula(x):
            return {formula}

        @tilefuzz.target(formula, where={{"strides": ["contiguous", "past_int32"]}})
        def kernel(x, out):
            out[-3:] = (lambda x: {formula})(x[-3:])
        """)
    target = project.run(cases=12).target
    assert not target["findings"] and bool(target["huge_tensors"]) == can_grow
    assert any("entries before them" in reason for reason in target["declined_because"]) != can_grow


def test_a_reference_that_treats_large_indices_apart_gets_no_huge_table(project):
    project.write("""
        @tilefuzz.op({"table": "position d", "ids": tilefuzz.Tensor("t", below="position")}, where={"dtype": "float16"})
        def clamped(table, ids):
            return table[np.minimum(ids, 32000)]

        @tilefuzz.target(clamped)
        def kernel(table, ids):
            return table[np.minimum(ids, 32000)]
        """)
    target = project.run("--time", 60, cases=45).target
    assert target["status"] == "ok" and "position" not in target["huge_tensors"]
