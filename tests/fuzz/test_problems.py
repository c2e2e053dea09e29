"""`--reference`, with problems and solutions written in KernelBench's and flashinfer-bench's formats."""

import json
import subprocess
import sys

import pytest

from helpers import ENVIRONMENT

# Its shipped input would take 4 TiB.
PROBLEM = """
import torch
import torch.nn as nn

class Model(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)

    def forward(self, x):
        return torch.relu(self.linear(x))

batch_size = 2**30
in_features, out_features = 1024, 512

def get_inputs():
    return [torch.rand(batch_size, in_features)]

def get_init_inputs():
    return [in_features, out_features]
"""
SOLUTION = """
import torch, triton, triton.language as tl

@triton.jit
def relu_kernel(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.maximum(tl.load(x + at, mask=at < n), 0.0), mask=at < n)

def relu(x):
    assert x.is_cuda
    out = torch.zeros_like(x)
    relu_kernel[(BLOCKS,)](x, out, x.numel(), BLOCK=16384)
    return out

class ModelNew(torch.nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        torch.rand(3)
        self.fc = torch.nn.Linear(in_features, out_features).cuda()

    def forward(self, x):
        return relu(self.fc(x.cuda()))
"""
SOUND = SOLUTION.replace("BLOCKS", "triton.cdiv(x.numel(), 16384)")
REFERENCE = """
import torch

@torch.no_grad()
def run(x, weight, indptr, scale):
    assert indptr[-1].item() == len(x)
    out = torch.zeros(len(indptr) - 1, 16, dtype=torch.bfloat16, device=x.device)
    for at in range(len(indptr) - 1):
        out[at] = (x[int(indptr[at].item()) : int(indptr[at + 1].item())].float() * weight.float()).sum(0) * scale
    return out
"""
DEFINITION = {
    "name": "ragged_sum_h16",
    "op_type": "sum",
    "axes": {
        "batch_size": {"type": "var"}, "len_indptr": {"type": "var"}, "total": {"type": "var"},
        "hidden_size": {"type": "const", "value": 16},
    },
    "constraints": ["len_indptr == batch_size + 1", "total == indptr[-1].item()"],
    "inputs": {
        "x": {"shape": ["total", "hidden_size"], "dtype": "bfloat16"},
        "weight": {"shape": ["hidden_size"], "dtype": "bfloat16"},
        "indptr": {"shape": ["len_indptr"], "dtype": "int32"},
        "scale": {"shape": None, "dtype": "float32"},
    },
    "outputs": {"output": {"shape": ["batch_size", "hidden_size"], "dtype": "bfloat16"}},
    "reference": REFERENCE,
}  # fmt: skip
FILLS = """
def run(x, weight, indptr, scale, output):
    for at, (start, end) in enumerate(zip(indptr.tolist(), indptr[1:].tolist())):
        output[at] = (x[start:end][:LIMIT].float() * weight.float()).sum(0) * scale
"""


def write(project, **files):
    for name, content in files.items():
        text = content if isinstance(content, str) else json.dumps(content)
        (project.folder / ".".join(name.rsplit("_", 1))).write_text(text)


def solution(source, language="python", path="main.py"):
    spec = {"language": language, "entry_point": f"{path}::run", "target_hardware": ["B200"]}
    return {"name": "mine", "spec": spec, "sources": [{"path": path, "content": source}]}


def run(project, target, reference, cases=20):
    return project.run("--reference", reference, target=target, cases=cases)


def test_a_sound_solution_passes_on_varied_sizes_with_the_problems_weights(project):
    write(project, problem_py=PROBLEM, mine_py=SOUND)
    result = run(project, "mine.py", "problem.py")
    assert (result.target["name"], result.target["status"], result.target["cases"]) == ("mine", "ok", 20), result.out
    assert "interpreter" in result.target["ran_on"] and "batch_size in_features" in result.target["inferred"]


def test_a_solution_that_launches_nothing_is_reported(project):
    write(project, problem_py=PROBLEM, mine_py=SOUND.replace("return relu(", "return torch.relu("))
    result = run(project, "mine.py", "problem.py")
    assert result.target["status"] == "inconclusive" and "launch" in result.out


@pytest.mark.parametrize(
    ("reference", "target", "faulty", "fixed"),
    [
        ("problem.py", "mine.py", SOUND.replace("0.0)", "0.0) * (n < 100)"), SOUND),
        (
            "problem.json", "mine.json",
            solution(FILLS.replace("LIMIT", "32")), solution(FILLS.replace("LIMIT", "None")),
        ),
    ],
    ids=["KernelBench", "flashinfer-bench"],
)  # fmt: skip
def test_a_fault_is_found_replayed_shrunk_and_exported(project, reference, target, faulty, fixed):
    write(project, problem_py=PROBLEM, problem_json=DEFINITION, **{target.replace(".", "_"): faulty})
    result, given = run(project, target, reference), ("--target", target, "--reference", reference)
    assert result.finding["kind"] == "wrong-value", result.out
    assert project.cli("shrink", result.finding["id"], *given).status in (0, 1)
    exported = project.cli("export", result.finding["id"], *given, "--out", "report")
    assert exported.status == 0 and (project.folder / "report/manifest.json").exists(), exported.err

    def statuses():
        command = [sys.executable, "report/repro.py", target, reference]
        script = subprocess.run(command, cwd=project.folder, env=ENVIRONMENT, capture_output=True)
        return script.returncode, b"FAIL" in script.stderr, project.cli("replay", *given).status

    assert statuses() == (1, True, 1)
    write(project, **{target.replace(".", "_"): fixed})
    assert statuses() == (0, False, 0)


def test_a_definition_as_flashinfer_writes_it(project):
    """It has no imports, no function `run`, an unknown dtype, and an output that its reference leaves out."""
    definition = DEFINITION | {
        "reference": REFERENCE.replace("import torch", "").replace("def run", "def _sum_reference"),
        "inputs": DEFINITION["inputs"] | {"indptr": {"shape": ["len_indptr"], "dtype": "unknown"}},
        "outputs": DEFINITION["outputs"] | {"weight": DEFINITION["inputs"]["weight"]},
    }
    write(project, problem_json=definition, mine_py=REFERENCE.replace("return out", "return out, weight.zero_()"))
    target = run(project, "mine.py", "problem.json", cases=10).target
    assert (target["status"], [output["name"] for output in target["outputs"]]) == ("ok", ["output"])


@pytest.mark.parametrize(
    ("files", "target", "reference", "phrase"),
    [
        ({"problem_py": "x = 1"}, "mine.py", "problem.py", "Model"),
        ({"mine_py": "x = 1"}, "mine.py", "problem.py", "lacks ModelNew"),
        ({}, "mine.py", "missing.py", "missing.py"),
        ({"problem_json": "{"}, "mine.json", "problem.json", "is not JSON"),
        ({"problem_json": DEFINITION | {"axes": {"total": 3}}}, "mine.json", "problem.json", "format"),
        ({"mine_json": solution("", "cuda")}, "mine.json", "problem.json", "which tilefuzz does not build"),
        ({"mine_json": solution("", path="../up.py")}, "mine.json", "problem.json", "outside the solution"),
    ],
)
def test_a_bad_file_is_explained(project, files, target, reference, phrase):
    usual = {"problem_py": PROBLEM, "mine_py": SOUND, "problem_json": DEFINITION, "mine_json": solution(FILLS)}
    write(project, **usual | files)
    run(project, target, reference).assert_refused(phrase)
