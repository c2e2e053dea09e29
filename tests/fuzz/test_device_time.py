"""What a run spends the kernel's calls on."""

from helpers import LOG_CALL


def test_coming_cases_are_judged_while_the_kernel_runs(project):
    project.write("""
        @tilefuzz.custom_op({"x": "n"}, results="n", where={"n": range(1, 100), "dtype": "float32"})
        def same(x):
            print("judged", file=open("oracle", "a"))
            return x, 0 * x

        judged = lambda: len(open("oracle").readlines())

        @tilefuzz.target(same)
        def kernel(x):
            if not os.path.exists("waited"):
                before = judged()
                while judged() < before + 5:
                    time.sleep(0.01)
                open("waited", "w")
            return x
        """)
    assert project.run("--timeout", 20, cases=20).status == 0


def test_few_calls_are_reruns(project):
    project.softmax(LOG_CALL, 'where={"dtype": "float32", "cols": range(1, 200), "rows": range(1, 9)}')
    assert project.run(cases=1000).status == 0 and 1000 < len(project.lines()) < 1080


def test_a_kernel_that_compiles_meets_each_shape_many_times(project):
    shapes = []
    for compiles in (False, True):
        project.softmax('print(x.shape, file=open("calls", "a"))', f"compiles={compiles}")
        project.run(cases=160)
        shapes.append(len(set(project.lines())))
        (project.folder / "calls").unlink()
    # Each of a run's first five cases has a shape of its own.
    assert shapes[1] - 5 <= 20 < shapes[0] / 3


def test_no_reference_runs_on_a_case_that_requires_rejects(project):
    project.write("""
        @tilefuzz.custom_op({"x": "n"}, results="n", where={"n": range(1, 100), "dtype": "float32"})
        def same(x):
            print(len(x), file=open("calls", "a"))
            return x, 0 * x

        tilefuzz.target(same, requires=lambda case: case["n"] < 30)(lambda x: time.sleep(0.003) or x)
        """)
    assert project.run(cases=1).status == 0
    at_import = len(project.lines())
    assert project.run(cases=60).target["rejected"]
    assert len(project.lines()) <= 2 * at_import + 60


def test_large_cases_do_not_pile_up_behind_a_slow_kernel(project):
    body = """
        time.sleep(1.5)
        fuzzer = open(f"/proc/{os.getppid()}/stat").read().split()[3]
        print(open(f"/proc/{fuzzer}/status").read().partition("VmHWM:")[2].split()[0], file=open("calls", "a"))
        """
    project.softmax(body, 'where={"dtype": "float32", "rows": 256, "cols": 4096}')
    project.cli("run", "k.py", "--time", 4, "--seed", 1, own_process=True)
    assert int(project.lines()[-1]) < 400 * 2**10
