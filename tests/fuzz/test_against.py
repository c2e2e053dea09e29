import pytest

WHERE = 'where={"dtype": "float32"}'
DROPS_A_TILE = "if cols > 40: y[:, 40:] = 0"


@pytest.mark.parametrize("wrong", ["old.py", "new.py"])
def test_the_oracle_blames_the_wrong_one_of_two_namesakes_and_the_pair_replays(project, wrong):
    for name in ("old.py", "new.py"):
        project.softmax(DROPS_A_TILE * (name == wrong), WHERE, name=name)
    result = project.run("--against", "old.py", target="new.py", cases=30)
    new, old = result.json["targets"]
    assert (result.status, new["against"], old["against"]) == (1, "kernel@old.py", "kernel")
    (finding,), innocent = (old["findings"], new) if wrong == "old.py" else (new["findings"], old)
    assert (finding["kind"], finding["case"]["cols"], innocent["findings"]) == ("wrong-value", 41, [])
    culprit, other, reference = finding["report"]["results"].splitlines()
    assert " 0, wrong" in culprit and "within its bound" in other and "0.024390" in reference

    command = next(line for line in result.out.splitlines() if line.startswith("replay")).split()[2:]
    replayed = project.cli(*command)
    assert replayed.status == 1 and "within its bound" in replayed.out
    project.softmax("", WHERE, name=wrong)
    assert project.cli(*command).json["cases"][0]["status"] == "fixed"


def test_exact_finds_one_differing_bit_behind_the_other_kernels_knob(project):
    project.softmax("", WHERE, name="a.py")
    nudge = "if cols > 20 and splits > 1: y[0, 0] = np.nextafter(y[0, 0], np.float32(0))"
    project.softmax(nudge, f'{WHERE}, name="b", knobs={{"splits": [1, 2, 4]}}', "x, splits", name="b.py")
    options = ("--against", "b.py", "--where", "values=normal")
    assert project.run(*options, target="a.py", cases=30).status == 0
    first, second = project.run(*options, "--exact", target="a.py", cases=30).json["targets"]
    (finding,) = first["findings"]
    assert (finding["kind"], finding["case"]["cols"], finding["case"]["against.splits"]) == ("mismatch", 21, 2)
    assert not second["findings"]
    assert project.cli("replay", "--target", "a.py", "--against", "b.py").json["cases"][0]["kind"] == "mismatch"
    alone = project.cli("replay", "--target", "a.py")
    assert alone.status == 2 and "--against b.py::b" in alone.out
    declines = 'raise tilefuzz.Unsupported("not today")'
    project.softmax(declines, f'{WHERE}, name="b", knobs={{"splits": [1, 2, 4]}}', "x, splits", name="b.py")
    assert project.cli("replay", "--target", "a.py", "--against", "b.py").json["cases"][0]["status"] == "could not run"
    assert project.run(*options, target="a.py", cases=5).json["targets"][0]["cases"] == 200


def test_two_kernels_get_the_same_bytes_over_their_common_domain(project):
    project.write("""
        import hashlib

        def note(name, q, k, scale):
            digest = hashlib.sha256(q.tobytes() + k.tobytes()).hexdigest()
            print(q.dtype, q.shape[3], scale, digest, file=open(name, "a"))
            scores = q.astype(np.float32) @ k.astype(np.float32).swapaxes(2, 3) * np.float32(scale)
            return softmax(scores)

        PLAIN = {"group": 1, "values": "normal"}

        @tilefuzz.target("attention", where={"dtype": ["float16", "float32"], "head_dim": range(1, 9), **PLAIN})
        def a(q, k, v, scale, causal):
            assert causal is False
            return note("a.log", q, k, scale) @ v.astype(np.float32)

        @tilefuzz.target("attention", where={"dtype": "float32", "head_dim": range(4, 99), **PLAIN})
        def b(q, k, v, scale, bias):
            assert not bias.any()
            return note("b.log", q, k, scale) @ v
    """)
    assert project.run("--against", "k.py::b", target="k.py::a", cases=10).status == 0
    a, b = ((project.folder / name).read_text().splitlines() for name in ("a.log", "b.log"))
    assert a == b and len(set(a)) > 5
    assert all(line.split()[0] == "float32" and 4 <= int(line.split()[1]) <= 8 for line in a)


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["torch.exp", "--against", "torch.log"], "no exp target"),
        (["jax.exp", "--against", "[nt]*.exp"], "more than one"),
        (["torch.exp", "--exact"], "--against"),
        (["pallas.tpu_gmm", "--against", "torch.scaled_mm"], "share no dtype"),
    ],
)
def test_a_pair_that_makes_no_sense_is_refused(project, arguments, phrase):
    project.cli("run", *arguments).assert_refused(phrase)
