"""`export` and `check`, with this test as the other program: it reads and writes the files by itself."""

import json

import ml_dtypes
import numpy as np
import pytest

BF16 = ml_dtypes.bfloat16
SOFTMAX = "export", "softmax", "--set", "rows=3", "--set", "cols=37", "--out", "g"


def read(project, name, dtype, *shape):
    return np.fromfile(project.folder / "g" / f"{name}.bin", dtype).reshape(shape).astype(float)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def test_check_judges_what_another_program_wrote(project):
    assert project.cli(*SOFTMAX, "--nz").status == 0
    out, y = project.folder / "g" / "out.bin", softmax(read(project, "x", "f2", 3, 37))
    assert np.allclose(read(project, "out_exact", "f8", 3, 37), y, rtol=1e-12)
    assert (np.abs(read(project, "out_expected", "f2", 3, 37) - y) <= read(project, "out_bound", "f8", 3, 37)).all()
    project.cli("check", "g").assert_refused("out.bin", "float16[3, 37]")
    y.astype("f2").tofile(out)
    assert project.cli("check", "g").status == 0

    y[1, 36] = 0
    y.astype("f4").tofile(out)
    project.cli("check", "g").assert_refused("out.bin has 444 bytes", "takes 222", "--dtype float32")
    result = project.cli("check", "g", "--dtype", "float32", "--json", "result.json")
    (verdict,) = result.json["outputs"]
    assert (result.status, verdict["kind"]) == (1, "wrong-value") and "out[row=1, col=36]" in result.out
    assert verdict["metrics"]["MARE"] == pytest.approx(1, 1e-3)
    assert verdict["metrics"]["MERE"] == pytest.approx(1 / 111, 1e-3)

    out.unlink()
    (project.folder / "g" / "out_expected_nz.bin").rename(project.folder / "g" / "out_nz.bin")
    assert project.cli("check", "g").status == 0


def test_damaged_or_foreign_folders_are_refused_and_left_alone(project):
    project.cli(*SOFTMAX)
    manifest, x = project.folder / "g" / "manifest.json", project.folder / "g" / "x.bin"
    record, data = json.loads(manifest.read_text()), x.read_bytes()
    project.cli(*SOFTMAX, "--set", "seed=1").assert_refused("not empty")
    assert x.read_bytes() == data
    x.write_bytes(data[::-1])
    project.cli("check", "g").assert_refused("x.bin is not what was exported")
    manifest.write_text(json.dumps(record | {"format": 2}))
    project.cli("check", "g").assert_refused("newer release")
    record["inputs"]["x"]["file"] = "../x.bin"
    manifest.write_text(json.dumps(record))
    project.cli("check", "g").assert_refused("plain file name")


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("nsa --preset 5k", "Valid: 1k1, 4k, 4k1"),
        ("topk --set k=9 --set cols=3", "k may not exceed cols"),
        ("softmax --names pypto", "no test for softmax"),
        ("nsa --names pypto --set q_len=2", "cannot take q_lens"),
        ("nsa --names pypto --set kv_heads=2", "one KV head"),
        ("nsa --names pypto --set scale=0.3", "fixes the scale"),
        ("nsa --names pypto --set k_inner=4", "k_inner, v_inner and rope_dim"),
        ("nsa --names pypto --set seq_len=3,4", "of one length"),
        ("nsa --names pypto --set compress_block=4", "at least compress_block keys"),
        ("softmax --precision score=bf16", "Did you mean 'scores'"),
        ("softmx --set cols=3", "Did you mean 'softmax'"),
    ],
)
def test_bad_choices_get_one_clear_message(project, arguments, phrase):
    project.cli("export", *arguments.split()).assert_refused(phrase)
    assert not list(project.folder.iterdir())


def test_a_finding_is_exported_with_its_targets_precision(project):
    project.softmax("if cols > 9: y[:, -1] = 0", "precision=tilefuzz.Precision(ulps=64)")
    finding = project.run(cases=20).finding
    assert project.cli("export", finding["id"], "--out", "g").status == 0
    manifest = json.loads((project.folder / "g" / "manifest.json").read_text())
    assert (manifest["case"], manifest["precision"]["ulps"]) == (finding["case"], 64)
    assert read(project, "x", "f2", 10).tolist() == [1] * 10


def test_pypto_paged_files_describe_the_same_problem(project):
    fields = "seq_len=17,40", "block_size=16", "heads=4", "head_dim=32", "rope_dim=16", "dtype=bf16", "table=same_pages"
    options = [word for field in fields for word in ("--set", field)]
    assert project.cli("export", "paged_mla", *options, "--names", "pypto", "--out", "g").status == 0
    assert read(project, "input_param", "i4", 8).tolist() == [2, 1, 4, 1, 32, 16, 16, 4]
    table = read(project, "block_table", "i4", 2, 3).astype(int)
    assert table[0, 2] == -1 and sorted(table.ravel()) == [-1, 0, 1, 2, 3, 4]
    q = np.concatenate([read(project, name, BF16, 2, 4, -1) for name in ("q_nope", "q_rope")], -1)
    k = np.concatenate([read(project, f"k_cache_{name}", BF16, 5, 16, -1) for name in ("nope", "rope")], -1)
    v = read(project, "v_cache_nz", BF16, 5, 2, 16, 16).swapaxes(1, 2).reshape(5, 16, 32)
    for seq, length in enumerate(read(project, "actual_seq_len", "i4", 2).astype(int)):
        keys, values = (each[table[seq]].reshape(48, -1)[:length] for each in (k, v))
        wanted = softmax(q[seq] @ keys.T / 48**0.5) @ values
        assert np.allclose(read(project, "atten_out", "f4", 2, 4, 32)[seq], wanted, atol=1e-6)


def test_pypto_selection_files_agree_with_each_other(project):
    assert project.cli("export", "nsa_block_scores", "--preset", "4k1", "--names", "pypto", "--out", "g").status == 0
    probs, scores = read(project, "p_cmp", "f2", 128, 511), read(project, "reduce1", "f2", 128)
    padded = np.pad(probs, ((0, 0), (0, 2)))
    by_head = (padded[:, :-1] + padded[:, 1:]).reshape(128, 128, 4).sum(-1)
    assert np.array_equal(read(project, "trans0", "f2", 511, 128), probs.T)
    assert np.allclose(read(project, "trans1", "f2", 128, 128), by_head, rtol=1e-3)
    assert np.allclose(read(project, "reduce0", "f2", 128, 128), by_head.T, rtol=1e-3)
    assert np.allclose(scores, by_head.sum(0), rtol=1e-3)
    chosen = read(project, "topk_indices", "f4", 13).astype(int)
    assert sorted(set(chosen)) == list(chosen) and sorted(scores[chosen]) == sorted(scores[1:62])[-13:]


@pytest.mark.parametrize(("preset", "blocks"), [("1k1", 16), ("4k", 64), ("6k1", 96)])
def test_pypto_selects_among_the_blocks_that_its_kernel_counts(project, preset, blocks):
    assert project.cli("export", "nsa_block_scores", "--preset", preset, "--names", "pypto", "--out", "g").status == 0
    scores, chosen = read(project, "reduce1", "f2", -1), read(project, "topk_indices", "f4", 13).astype(int)
    assert chosen.max() < blocks - 2 and sorted(scores[chosen]) == sorted(scores[1 : blocks - 2])[-13:]


def test_pyptos_own_rule_accepts_a_bfloat16_gate_that_rounds_its_inner_layer(project):
    assert project.cli("export", "nsa_gate", "--preset", "mini_mtp_bf16", "--names", "pypto", "--out", "g").status == 0
    inner = 1 / (1 + np.exp(-read(project, "x", BF16, -1, 128) @ read(project, "gate_w1", BF16, 128, 512)))
    gates = (inner.astype(BF16).astype("f4") @ read(project, "gate_w2", BF16, 512, 384).astype("f4")).astype(BF16)
    golden = read(project, "gating_score", BF16, -1, 128, 3).mT.reshape(gates.shape)
    error = np.abs(gates.astype(float) - golden)
    assert np.sum((error > 1e-3) & (error > 1e-3 * np.abs(golden))) <= 16


def test_pypto_gate_files(project):
    assert project.cli("export", "nsa_gate", "--preset", "mini", "--names", "pypto", "--out", "g").status == 0
    w1 = read(project, "gate_w1_nz", "f2", 32, 128, 16).swapaxes(0, 1).reshape(128, 512)
    inner = 1 / (1 + np.exp(-read(project, "x", "f2", 32, 128) @ w1))
    columns = inner.astype("f2").astype(float) @ read(project, "gate_w2", "f2", 512, 384)
    assert np.allclose(read(project, "gating_score_fp32", "f4", 32, 128, 3), columns.reshape(32, 3, 128).mT, atol=1e-6)


@pytest.mark.parametrize("mlp", ["", "k_inner=5 v_inner=3 rope_dim=4"], ids=["mean", "mlp"])
def test_pypto_files_of_the_whole_nsa_agree_with_each_other(project, mlp):
    fields = "batch=2 seq_len=41 spare_keys=3 group=3 head_dim=8 value_dim=6 hidden=4 inner=7 dtype=float32 window=9"
    fields += f" compress_block=4 compress_stride=2 select_block=8 top_k=3 first_blocks=1 last_blocks=1 {mlp}"
    options = [word for field in fields.split() for word in ("--set", field)]
    assert project.cli("export", "nsa", *options, "--names", "pypto", "--out", "g").status == 0

    def file(name, *shape):
        return read(project, name, "f4", *shape)

    def agrees(name, wanted):
        return np.allclose(file(name, *wanted.shape), wanted, atol=1e-5)

    q, k, v = file("q", 2, 3, 8), file("k", 2, 41, 8), file("v", 2, 41, 6)
    positions = read(project, "pos_ids", "i4", 2, 1, 4).astype(int)
    cos, sin = (file(name, 4, -1)[positions] for name in ("cos", "sin"))
    for name, x in (("k", k), ("v", v)):
        blocks, dim = x[:, np.arange(0, 38, 2)[:, None] + np.arange(4)], x.shape[2]
        if mlp and name == "k":
            blocks[..., 4:] = blocks[..., [4, 6, 5, 7]] * cos + blocks[..., [5, 7, 4, 6]] * [-1, -1, 1, 1] * sin
        inner = 1 / (1 + np.exp(-blocks.reshape(2, 19, -1) @ file(f"mlp_w{name}1", 4 * dim, -1)))
        mean = blocks.mean(2) * file(f"avg_w{name}", dim)
        assert agrees(f"{name}_cmp", inner @ file(f"mlp_w{name}2", -1, dim) if mlp else mean)
    probs = softmax(q @ file("k_cmp", 2, 19, 8).mT / 8**0.5)
    assert agrees("p_cmp", probs) and agrees("cmp_attn", probs @ file("v_cmp", 2, 19, 6))
    assert agrees("win_attn", softmax(q @ k[:, -9:].mT / 8**0.5) @ v[:, -9:])
    padded = np.pad(probs.sum(1), ((0, 0), (0, 2)))
    best = 1 + (padded[:, :-1] + padded[:, 1:]).reshape(2, 5, 4).sum(-1)[:, 1:].argmax(-1)
    seen = np.array([np.isin(np.arange(41) // 8, (0, block, 5)) for block in best])
    assert agrees("slc_attn", softmax(np.where(seen[:, None], q @ k.mT / 8**0.5, -np.inf)) @ v)
    gates = (1 / (1 + np.exp(-file("x", 2, 4) @ file("gate_w1", 4, 7))) @ file("gate_w2", 7, 9)).reshape(2, 3, 3).mT
    out = sum(gates[..., at, None] * file(f"{name}_attn", 2, 3, 6) for at, name in enumerate(("cmp", "slc", "win")))
    assert agrees("gating_score", gates) and agrees("out_expected", out)
    out.astype("f4").tofile(project.folder / "g" / "out.bin")
    assert project.cli("check", "g").status == 0


def test_a_case_that_decides_little_says_so(project):
    assert "decides little" in project.cli("export", "nsa_compress", "--set", "compress_block=32").out
