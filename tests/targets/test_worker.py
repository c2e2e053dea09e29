"""Whatever a kernel does to its process is a finding, and the run goes on."""

import signal

import pytest

from helpers import alive, wait_for


@pytest.mark.parametrize(
    ("death", "kind", "cause"),
    [
        ("ctypes.string_at(0)", "crash", "SIGSEGV"),
        ("os._exit(0)", "crash", "exited with status 0"),
        ("sys.exit(3)", "crash", "exited with status 3"),
        ("raise KeyboardInterrupt('mine')", "exception", "KeyboardInterrupt: mine"),
        ("time.sleep(1000)", "hang", "no result after 2 s"),
        ("hoard = [np.ones(10**6) for _ in range(10**6)]", "crash", "runaway memory"),
    ],
)
def test_deaths_are_shrunk_findings_with_stderr(project, death, kind, cause):
    project.softmax(f'if cols > 40:\n    os.write(2, b"last words\\n")\n    {death}')
    result = project.run("--timeout", 2 if kind == "hang" else 30, "--memory", "200M", "--where", "rows=1..9", cases=40)
    finding = result.finding
    assert (result.status, result.target["cases"], finding["kind"]) == (1, 40, kind)
    assert (finding["case"]["rows"], finding["case"]["cols"]) == (1, 41)
    assert cause in finding["report"]["cause"] and "last words" in result.out


def test_a_module_that_starts_threads_is_not_forked(project):
    project.write("""
        import concurrent.futures
        pool = concurrent.futures.ThreadPoolExecutor(1)
        pool.submit(int).result()

        @tilefuzz.target("softmax", where={"rows": [1, 2], "cols": 4, "dtype": "float16", "values": "ones"})
        def kernel(x):
            return ctypes.string_at(0) if len(x) == 2 else pool.submit(softmax, x).result()
    """)
    finding = project.run("--timeout", 5, cases=4).finding
    assert (finding["kind"], finding["case"]["rows"]) == ("crash", 2) and "SIGSEGV" in finding["report"]["cause"]


def test_a_slow_kernel_is_not_a_hang(project):
    project.softmax("time.sleep(rows * 0.1)", 'where={"rows": [1, 2, 4, 6, 12, 14], "cols": 2, "dtype": "float32"}')
    result = project.run("--timeout", 1, cases=12)
    assert (result.status, result.target["findings"]) == (0, []) and result.target["too_slow"]
    assert not project.files()


@pytest.mark.parametrize("jobs", [1, 2])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_no_process_outlives_the_fuzzer(project, how, jobs):
    project.softmax("""
        import subprocess
        child = subprocess.Popen(["sleep", "1000"])
        job = open(f"/proc/{os.getppid()}/stat").read().split()[3]
        print(os.getpid(), os.getppid(), child.pid, job, file=open("pids", "a"), flush=True)
        while True: pass
    """)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on an ignored SIGINT
    fuzzer = project.start("run", "k.py", "--jobs", jobs)
    wait_for(lambda: len(project.lines("pids")) == jobs)
    pids = " ".join(project.lines("pids")).split()
    assert all(map(alive, pids))
    fuzzer.send_signal(how)
    assert "Traceback" not in fuzzer.communicate()[1] and fuzzer.returncode != 0
    wait_for(lambda: not any(map(alive, pids)))


@pytest.mark.parametrize(
    ("body", "parameters", "kind", "words"),
    [
        ("y = y[:, :-1] if cols > 3 else y", "x", "wrong-shape", "expected (1, 4)"),
        ("y = y.astype(np.float64)", "x", "wrong-shape", "dtype float64"),
        ("y = None", "x", "wrong-shape", "returned None"),
        ("x[-1, -1] = 7", "x", "input-modified", "elements of x"),
        ("out[:, :5] = y[:, :5]", "x, out", "unwritten-output", "col=5"),
        ("z = np.empty_like(y); z[:3] = y[:3]; y = z", "x", "unwritten-output", "row=3"),
        ("out[...] = y; ctypes.memset(out.ctypes.data - 1, 0, 1)", "x, out", "out-of-bounds", "before the start"),
        ("out[...] = y; ctypes.memset(out.ctypes.data + out.nbytes, 0, 2**30)", "x, out", "out-of-bounds", "past"),
        (
            "y += 0 * np.lib.stride_tricks.as_strided(x, (x.size + 1,), (x.itemsize,))[-1]",
            "x",
            "out-of-bounds",
            "reads",
        ),
    ],
)
def test_checks_that_need_no_tolerance(project, body, parameters, kind, words):
    project.softmax(body, parameters=parameters)
    result = project.run(cases=25)
    assert result.finding["kind"] == kind and words in result.out


def test_torch_sees_guards_strides_and_poisoned_allocations(project):
    project.write("""
        import torch

        @tilefuzz.target("softmax", framework="torch", where={"strides": ["transposed", "misaligned"]})
        def strided(x, out):
            out.copy_(x.softmax(-1))

        @tilefuzz.target("softmax", framework="torch")
        def overrun(x, out):
            out.as_strided((out.numel() + 1,), (1,)).zero_()
            out.copy_(x.softmax(-1))

        @tilefuzz.target("softmax", framework="torch")
        def half_written(x):
            out = torch.empty_like(x)
            out[:, :9] = x.softmax(-1)[:, :9]
            return out
    """)
    kinds = [[finding["kind"] for finding in target["findings"]] for target in project.run(cases=30).json["targets"]]
    assert kinds == [[], ["out-of-bounds"], ["unwritten-output"]]
