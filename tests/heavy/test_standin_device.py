"""The path that CUDA and NPU tensors share, on a stand-in device whose memory is apart from the host's."""

import pytest

from helpers import with_path

STANDIN = with_path("standin")

KERNELS = """
import torch, torch_npu
import torch._dynamo  # or else every fresh worker imports it

def target(function):
    where = {"dtype": "float32", "rows": range(1, 4), "cols": range(1, 20), "values": "normal"}
    return tilefuzz.target("softmax", framework="torch", where=where)(function)

@target
def finishes_late(x, out):
    assert str(x.device) == str(out.device) == "npu:1"
    torch_npu.device.pending_write(out, x.softmax(-1))

@target
def overruns(x, out):
    out.as_strided((x.numel() + 1,), (1,)).fill_(0)
    out.copy_(x.softmax(-1))

@target
def reads_the_guard(x):
    return x.softmax(-1) + 0 * x.as_strided((x.numel() + 1,), (1,))[-1]

@target
def uses_fresh_memory(x):
    return torch.empty_like(x) * 0 + x.softmax(-1)

@target
def runs_out_of_memory(x):
    if x.shape[1] > 4:
        torch_npu.device.queue_error("NPU out of memory. Tried to allocate 2.00 GiB")
    return x.softmax(-1)

@target
def faults(x):
    if x.shape[1] > 4:
        torch_npu.device.queue_error("an illegal memory access was encountered", fatal=True)
    return x.softmax(-1)
"""


def test_guards_poison_faults_and_late_writes_on_a_device(project):
    project.write(KERNELS)
    result = project.cli("run", "k.py", "--device", "npu:1", "--cases", 12, "--seed", 1, env=STANDIN)
    runs = {run["name"]: run for run in result.json["targets"]}
    assert {name: [each["kind"] for each in run["findings"]] for name, run in runs.items()} == {
        "finishes_late": [], "overruns": ["out-of-bounds"], "reads_the_guard": ["out-of-bounds"],
        "uses_fresh_memory": ["unwritten-output"], "runs_out_of_memory": [], "faults": ["crash"],
    }  # fmt: skip
    assert all(run["ran_on"].startswith("npu:1") and run["cases"] == 12 for run in runs.values())
    assert list(runs["runs_out_of_memory"]["declined_because"]) == ["out of device memory"]
    # Only a fresh worker lets 4 columns pass after a fault.
    assert runs["faults"]["findings"][0]["case"]["cols"] == 5 and "--device npu:1" in result.out


@pytest.mark.parametrize(
    ("error", "is_caught", "kinds"),
    [
        ("torch.OutOfMemoryError('NPU out of memory')", False, []),
        ("RuntimeError('The Inner error is reported as above')", False, ["exception"]),
        ("RuntimeError('The Inner error is reported as above')", True, ["exception"]),
        ("RuntimeError('copy failed, error code:507043')", False, ["crash"]),
    ],
)
def test_a_queue_that_has_stopped_is_not_blamed_on_later_cases(project, error, is_caught, kinds):
    project.write(f"""
        import contextlib, torch, torch_npu, torch._dynamo

        where = {{"dtype": "float32", "rows": range(1, 4), "cols": range(1, 20), "values": "normal"}}

        @tilefuzz.target("softmax", framework="torch", where=where)
        def kernel(x):
            with contextlib.suppress({"Exception" if is_caught else ""}):
                if x.shape[1] > 8:
                    torch_npu.device.fail_in_the_queue({error})
            return x.softmax(-1)
    """)
    run = project.run("--device", "npu", cases=20, env=STANDIN).target
    assert [(each["kind"], each["case"]["cols"]) for each in run["findings"]] == [(kind, 9) for kind in kinds]
    assert run["cases"] == 20 and bool(run["declined"]) == (not kinds)


def test_a_torch_for_cuda_is_named_as_the_reason_why_torch_npu_cannot_load(project):
    (project.folder / "site").mkdir()
    (project.folder / "site/torch_npu.py").write_text("raise RuntimeError('Two accelerators cannot be used')")
    result = project.cli("run", "npu.add", env=with_path(project.folder / "site"))
    result.assert_refused()
    assert "built for a GPU" in result.out and "whl/cpu" in result.out


def test_a_device_against_the_cpu(project):
    result = project.cli("run", "npu.add", "--against", "torch.add", "--device", "npu", "--cases", 5, env=STANDIN)
    assert result.status == 0 and [run["ran_on"][:3] for run in result.json["targets"]] == ["npu", "cpu"]


def test_a_torch_npu_without_cann_disables_only_its_own_targets(project):
    package, metadata = project.folder / "site/torch_npu", project.folder / "site/torch_npu-1.dist-info"
    package.mkdir(parents=True), metadata.mkdir()
    (package / "__init__.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    (metadata / "METADATA").write_text("Name: torch_npu\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    broken = with_path(package.parent)
    cpu, npu = project.cli("run", "torch.add", "npu.add", "--cases", 3, env=broken).json["targets"]
    assert (cpu["cases"], cpu["ran_on"], npu["cases"]) == (3, "cpu", 0) and "CANN" in npu["skipped"]
    listed = {each["name"]: each for each in project.cli("list", "add", env=broken).json["targets"]}
    assert listed["torch.add"]["available"] and "libhccl.so" in listed["npu.add"]["reason"]


def test_doctor_tries_each_back_end_and_says_what_to_install(project):
    result = project.cli("doctor", "--device", "cpu", "--json", "result.json")
    rows = {each["name"]: each for each in result.json["back_ends"]}
    assert result.status == 0 and [name for name, each in rows.items() if each["status"] != "ok"] == [
        "PyPTO's interpreter", "the TPU compiler (--compile-for)",
    ]  # fmt: skip
    assert rows["Triton's interpreter"]["checks"]["self-test in bfloat16"] == "ok" and "[libtpu] extra" in result.out
    project.cli("doctor", "--device", "npu").assert_refused("nothing runs on npu")


def test_compiling_does_not_count_towards_the_timeout(project):
    project.write("""
        import torch, torch._dynamo
        from tilefuzz.targets.worker.allocator import on_device

        def slow_compiler(graph, inputs):
            time.sleep(5)
            return graph

        @torch.compile(backend=slow_compiler, fullgraph=True)
        def compiled(x):
            return torch.empty_like(x).copy_(x.softmax(-1))

        @tilefuzz.target("softmax", framework="torch", where={"dtype": "float32", "rows": 2, "cols": 3})
        def kernel(x):
            with on_device(0xFF):  # as on a GPU
                return compiled(x)
    """)
    result = project.run("--timeout", 3, cases=2)
    assert (result.status, result.target["cases"]) == (0, 2), result.out
