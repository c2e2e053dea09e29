"""Judges one solution by KernelBench's checks, and reruns tilefuzz's findings on it against plain torch in float64.

    python other_checks.py KEY

It runs in the solution's folder, and prints JSON. Of tilefuzz it uses the loaders and the repaired interpreter, and no
oracle.
"""

import json
import math
import sys
from functools import partial
from pathlib import Path

import torch
from solutions import MOST_ELEMENTS, example_of, named

from tilefuzz.core.field import TRITON_CONFIG
from tilefuzz.corpus.store import Entry
from tilefuzz.fuzz.execute.prepared import RECIPES
from tilefuzz.fuzz.user_ops.problems.kernelbench import Problem
from tilefuzz.oracles.tracing.frontends import front_end
from tilefuzz.targets.adapters import Example, flattened
from tilefuzz.targets.devices import Device
from tilefuzz.targets.frameworks.autotuning import with_chosen_config
from tilefuzz.targets.frameworks.triton import Triton
from tilefuzz.targets.worker.loader import import_file

TRIALS, VERIFIED_FACTORS, PERTURBATIONS = 5, (1, 3, 0.01, -1), 16
solution = named(sys.argv[1])
torch.set_grad_enabled(False)
Triton(Device("cpu"), ["cpu"])
sys.path.insert(0, "")


def from_problem():
    """Returns both calls, and a function that draws inputs at the shipped sizes, halved until they are affordable."""
    problem = Problem(solution.beside)
    shipped = {name: value for name, value in problem.file.namespace({}).items() if not name.startswith("__")}
    problem.solution = import_file(Path("solution.py").resolve(), shipped).ModelNew
    sizes = {name: problem.file.constants[name] for name in problem._axes.sizes}

    def elements(sizes):
        shapes = problem._shapes(problem._constants(sizes))
        return max(sum(map(math.prod, shapes.inputs)), sum(map(math.prod, shapes.weights)) // 4)

    # A convolution's programs do much more for each element.
    while elements(sizes) > MOST_ELEMENTS // (16 if "conv" in solution.name else 1):
        halved = (sizes | {name: sizes[name] // 2} for name in sorted(sizes, key=sizes.get, reverse=True))
        if not (smaller := next((one for one in halved if problem._runs(problem._axes.values(**one))), None)):
            break
        sizes = smaller

    def draw(seed):
        torch.manual_seed(seed)
        inputs = problem.file.namespace(problem._constants(sizes))["get_inputs"]()
        return dict(zip(problem._given, inputs, strict=True)) | sizes | {"weights": "as_built"}

    return problem.call_solution, problem.call_reference, draw


def from_test():
    call = Example(*example_of(solution))
    return (
        lambda **values: call._call(1, values),
        call.call_reference,
        lambda seed: Example(*example_of(solution, seed)).leaves,
    )


kernel, reference, draw = from_problem() if solution.source == "KernelBench" else from_test()


def changed(values, change):
    """Returns copies of the values, with a change to each floating tensor."""
    copies = {name: value.clone() if torch.is_tensor(value) else value for name, value in values.items()}
    return copies | {name: change(x) for name, x in copies.items() if torch.is_tensor(x) and x.is_floating_point()}


def results(function, values):
    return [torch.as_tensor(result).double() for result in flattened(function(**changed(values, torch.clone)))]


def with_arguments(function):
    """Returns the function with its tensor arguments as further results, since some are written in place."""
    return lambda **values: [*flattened(function(**values)), *filter(torch.is_tensor, values.values())]


def is_close(values, float32_tolerance):
    is_narrow = any(getattr(value, "dtype", None) in (torch.float16, torch.bfloat16) for value in values.values())
    tolerance, wanted = 1e-2 if is_narrow else float32_tolerance, results(reference, values)
    try:
        pairs = list(zip(wanted, results(kernel, values), strict=True))
    except Exception:
        return False
    # KernelBench fails every NaN. Its problems make none, but these other references do, so NaN may equal NaN.
    return all(a.shape == b.shape and torch.isclose(a, b, tolerance, tolerance, True).all() for a, b in pairs)


def sensitivities(tensors, exact, eps):
    """Returns how far each exact result moves when the inputs move by a rounding, which any order of a sum may cost."""
    furthest = [torch.zeros_like(true) for true in exact]
    for _ in range(PERTURBATIONS):
        nearby = changed(tensors, lambda x: x.double() * (1 + eps * (2 * torch.rand(x.shape) - 1).double()))
        for so_far, true, moved in zip(furthest, exact, results(with_arguments(reference), nearby), strict=True):
            so_far.copy_(so_far.maximum((moved - true).abs().nan_to_num(0.0)))
    return furthest


def confirmation(folder):
    """Returns what plain torch says of a finding's inputs, or None if it sees nothing wrong."""
    entry, tensors = Entry.read(folder), {}
    front_end("torch").run(lambda **values: tensors.update(values), entry.inputs(RECIPES))
    exact, own = (results(with_arguments(reference), one) for one in (changed(tensors, torch.Tensor.double), tensors))
    kernel_in_its_config = partial(with_chosen_config(kernel), **{TRITON_CONFIG: entry.finding.case[TRITON_CONFIG]})
    try:
        got = results(with_arguments(kernel_in_its_config), tensors)
    except Exception as error:
        return f"raises {error!r:.200}"
    for_kernel, for_reference = changed(tensors, torch.clone), changed(tensors, torch.clone)
    kernel(**for_kernel), reference(**for_reference)
    for name, value in tensors.items():
        if torch.is_tensor(value) and value.equal(for_reference[name]) and not value.equal(for_kernel[name]):
            return f"changes {name}, which torch does not"
    floats = [value.dtype for value in tensors.values() if torch.is_tensor(value) and value.is_floating_point()]
    limits = torch.finfo(floats[0] if floats else torch.float32)
    for true, torchs, kernels, moved in zip(exact, own, got, sensitivities(tensors, exact, limits.eps), strict=False):
        if kernels.shape != true.shape:
            return f"has shape {list(kernels.shape)}, not {list(true.shape)}"
        allowed = 8 * ((torchs - true).abs() + limits.eps * true.abs() + moved) + limits.tiny
        like_torch = (kernels == torchs) | (kernels.isnan() & torchs.isnan())
        is_wrong = ~like_torch & ~((kernels - true).abs() <= allowed) & ~(kernels == true)
        if is_wrong.any():
            excess = ((kernels - true).abs() / allowed).nan_to_num(math.inf).where(is_wrong, 0.0)
            at = torch.unravel_index(excess.argmax(), excess.shape) if excess.ndim else ()
            return f"gives {kernels[at]:.8g}, torch {torchs[at]:.8g}, and float64 {true[at]:.8g}"
    return None


trials = [draw(seed) for seed in range(TRIALS)]
scaled = [changed(trials[0], lambda x, factor=factor: x * factor) for factor in VERIFIED_FACTORS]
record = {
    "KernelBench": all(is_close(values, 1e-4) for values in trials),
    "KernelBench-Verified": all(is_close(values, 1e-3) for values in scaled),
    "confirmed": {},
}
torch.use_deterministic_algorithms(True, warn_only=True)  # fills torch.empty with NaN
if folders := sorted(Path("tilefuzz-corpus").glob("*/*/case.json")):
    record["confirmed"] = {path.parent.name: confirmation(path.parent) for path in folders}
print(json.dumps(record))
