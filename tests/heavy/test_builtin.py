import pytest

from tilefuzz.corpus.store import SHIPPED


def test_the_torch_kernels_show_only_their_known_faults(project):
    result = project.run(target="torch.sdpa*", cases=100)
    assert result.status == 0 and [len(each["findings"]) for each in result.json["targets"]] == [2, 0, 0]


@pytest.mark.parametrize(
    ("kernel", "cases"),
    [("tpu_paged", 4), ("gpu_paged", 16), ("tpu_ragged_paged", 4), ("tpu_flash", 4), ("gpu_decode", 8)],
)
def test_pallas_kernels_show_only_their_known_faults(project, kernel, cases):
    name = f"pallas.{kernel}_attention"
    result = project.run("--where", "batch=1,2", target=name, cases=cases)
    assert result.status == 0 and "interpreter" in result.target["ran_on"] and "KNOWN" in result.out
    assert {each["id"] for each in result.target["findings"]} == {each.name for each in SHIPPED.folders(name)}
    assert not project.files()


@pytest.mark.parametrize(
    ("patterns", "cases"),
    [
        (["torch.[!s]*", "torch.s[!d]*", "model.torch_*"], 20),
        (["jax.*", "model.jax_*", "pallas.gpu_[lrs]*", "pallas.tpu_*gmm"], 4),
        (["pallas.tpu_[adelm]*", "pallas.tpu_[gr][es]*", "pallas.tpu_s[ipqu]*", "pallas.tpu_tanh"], 6),
        (["pallas.*_backward"], 2),
    ],
    ids=["torch", "jax", "pallas", "pallas_backward"],
)
def test_every_other_builtin_runs_clean(project, patterns, cases):
    result = project.cli("run", *patterns, "--cases", cases, "--seed", 1)
    assert result.status == 0 and {each["cases"] for each in result.json["targets"]} == {cases}, result.out


@pytest.mark.parametrize("name", ["sdpa_flash", "flex_attention", "cublas", "grouped_mm", "scaled_mm"])
def test_the_wrapper_of_a_cuda_kernel_is_right_where_torch_has_a_cpu_kernel_too(project, name):
    project.write(f"""
        import dataclasses, torch
        from tilefuzz.targets.builtin import cuda
        from tilefuzz.targets.declare import DECLARED

        (wrapper,) = (target for target in DECLARED if target.spec.name == "cuda.{name}")
        on_cpu = dataclasses.replace(wrapper.spec, devices=["cpu"])
        DECLARED[:] = [dataclasses.replace(wrapper, spec=on_cpu, runs_as=str)]
        torch.compile = lambda function, **_: function
        torch.backends.cuda.preferred_blas_library = str
    """)
    result = project.run(cases=12)
    assert (result.target["status"], result.target["declined"]) == ("ok", 0), result.out


def test_every_op_has_a_builtin_that_runs_here(project):
    listed = project.cli("list").json
    ops = {each["op"].removesuffix("+backward") for each in listed["targets"] if each["available"]}
    assert ops == {each["name"] for each in listed["ops"]}


def test_a_shipped_finding_replays_by_its_id(project):
    result = project.cli("replay", SHIPPED.folders("torch.sdpa")[0].name)
    (case,) = result.json["cases"]
    assert (result.status, case["status"], case["known"]) == (0, "failing", True)


def test_models_are_clean_on_their_own_domains_and_say_what_they_are(project):
    result = project.run(target="model.pypto*", cases=40)
    assert result.status == 0 and len(result.json["targets"]) == 6
    assert all("model" in each["ran_on"] and each["cases"] == 40 for each in result.json["targets"])


@pytest.mark.parametrize(
    ("model", "forced", "smallest"),
    [
        ("imm_scalar", "table=high,identity,same_pages", {"batch": 1, "table": "high"}),
        ("imm_scalar", "seq_len=1..256", {"batch": 2, "seq_len": [1, 2]}),
        ("manual_unroll", "seq_len=1..1024", {"block_size": 16, "seq_len": [17]}),
        ("high_throughput", "seq_len=1..1024", {"block_size": 128, "seq_len": [129]}),
    ],
)
def test_restricted_models_are_caught_outside_their_domains(project, model, forced, smallest):
    finding = project.run("--force-where", forced, target=f"model.pypto_mla_{model}", cases=30).finding
    case = finding["case"] | {"seq_len": sorted(finding["case"]["seq_len"])}
    assert case | smallest == case
    assert project.cli("replay", finding["id"]).json["cases"][0]["status"] == "failing"
