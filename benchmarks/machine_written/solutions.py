"""Finds the machine-written Triton solutions in three checkouts, and loads each with its reference and one example.

The variables KERNELBENCH_SOLUTIONS, KERNELBENCHX and FLAGGEMS name the checkouts. Every solution that has a Triton
kernel, a reference and valid syntax is taken, so none is chosen by what it holds. None is edited.
"""

import ast
import contextlib
import inspect
import json
import os
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

# An example is cut down to this many elements, which the interpreter takes in under a second.
MOST_ELEMENTS = 2**15
# KernelBenchX puts a line of these between a function and its test.
RULE = "#" * 40


@dataclass(frozen=True)
class Solution:
    source: str
    name: str
    code: str
    beside: Path  # the problem, the reference with its test, or the test

    @property
    def key(self) -> str:
        return f"{self.source}.{self.name}"


def every_solution() -> list[Solution]:
    found = []
    if folder := os.environ.get("KERNELBENCH_SOLUTIONS"):
        for path in sorted(Path(folder).glob("finalProject_*/solutions/level*/*.py")):
            number = int(path.name.partition("_")[0])
            (problem,) = Path(folder).glob(f"KernelBench/{path.parent.name}/{number}_*.py")
            found.append(Solution("KernelBench", f"{path.parent.name}_{path.stem}", path.read_text(), problem))
    if folder := os.environ.get("KERNELBENCHX"):
        passing = {}  # the last solution of each task that passed its test
        for record in map(json.loads, Path(folder, "data/kbx_corpus/all_records.jsonl").read_text().splitlines()):
            for version in ("before", "after"):
                if record[version]["exe_ok"]:
                    passing[record["task_id"]] = record[f"{version}_code"]
        for task, code in sorted(passing.items()):
            reference = Path(folder, "data/kernelbenchx", task)
            found.append(Solution("KernelBenchX", reference.stem, code.partition(RULE)[0], reference))
    if folder := os.environ.get("FLAGGEMS"):
        for path in sorted(Path(folder).glob("src/flag_gems/experimental_ops/*.py")):
            test = Path(folder, f"experimental_tests/unit/{path.stem}_test.py")
            found.append(Solution("FlagGems", path.stem, path.read_text(), test))
    return [one for one in found if "triton.jit" in one.code and one.beside.exists() and _parses(one.code)]


def _parses(code: str) -> bool:
    with contextlib.suppress(SyntaxError):
        return bool(ast.parse(code))
    return False


def named(key: str) -> Solution:
    return next(solution for solution in every_solution() if solution.key == key)


def example_of(solution: Solution, seed: int = 0) -> tuple:
    """Returns the kernel, the reference, and the arguments and keywords of a call that the solution's own test makes.

    The solution must have been saved in the current folder, as solution.py.
    """
    import solution as module
    import torch

    torch.manual_seed(seed)
    kernel, reference, calls = (_flaggems if solution.source == "FlagGems" else _kernelbenchx)(solution, module)
    for arguments, keywords in calls:
        arguments, keywords = _cut_down(arguments, keywords)
        with contextlib.suppress(Exception):
            reference(*map(_cloned, arguments), **keywords)
            return kernel, reference, arguments, keywords
    raise RuntimeError("its test makes no call that the reference takes at a small size")


def _cloned(value):
    return value.detach().clone() if hasattr(value, "clone") else value


def _cut_down(arguments, keywords):
    """Halves the longest axes of all tensors together, so that equal sizes stay equal."""
    tensors = [value for value in (*arguments, *keywords.values()) if hasattr(value, "numel")]
    longest = max((size for tensor in tensors for size in tensor.shape), default=1)

    def cut(value):
        return value[(slice(longest),) * value.ndim].contiguous() if hasattr(value, "numel") else value

    while longest > 4 and max(cut(tensor).numel() for tensor in tensors) > MOST_ELEMENTS:
        longest //= 2
    return tuple(map(cut, arguments)), {name: cut(value) for name, value in keywords.items()}


def _recording(function, calls):
    def record(*arguments, **keywords):
        calls.append((tuple(map(_cloned, arguments)), {name: _cloned(value) for name, value in keywords.items()}))
        return function(*arguments, **keywords)

    return record


def _kernelbenchx(solution, module):
    """Returns the test's calls from the last to the first, since its random inputs come last."""
    definition, _, test = solution.beside.read_text().partition(RULE)
    names, calls = {"__file__": str(solution.beside)}, []
    exec(definition, names)
    name = next(name for name in reversed(names) if inspect.isfunction(names[name]) and f"{name}(" in test)
    reference = names[name]
    with contextlib.suppress(Exception):  # a later call may need what the CPU lacks
        exec(test.lstrip("#"), names | {name: _recording(reference, calls)})
    return getattr(module, name), reference, [call for call in reversed(calls) if call[1].get("out") is None]


def _flaggems(solution, module):
    """Returns the calls of the first test, with the middle value of each parameter and then with the first."""
    import torch

    name, calls = solution.name, []
    if name == "rmsnorm":
        reference = lambda x, weight, eps: torch.nn.functional.rms_norm(x, x.shape[-1:], weight, eps)  # noqa: E731
    else:
        reference = lambda *arguments, **keywords: getattr(torch.ops.aten, name)(*arguments, **keywords)  # noqa: E731
    function = name if hasattr(module, name) else f"{name}_Tensor"  # some have a function for each overload
    recording = types.SimpleNamespace(**vars(module) | {function: _recording(reference, calls)})
    package = mock.MagicMock(device="cpu", **{f"experimental_ops.{function}": getattr(recording, function)})
    helpers = mock.MagicMock(TO_CPU=False, FLOAT_DTYPES=[torch.float16], to_reference=lambda x, *_: x)
    stand_ins = {"flag_gems": package, f"flag_gems.experimental_ops.{name}": recording, "tests.accuracy_utils": helpers}
    names = {"__file__": str(solution.beside)}
    sys.modules.update(stand_ins)
    exec(solution.beside.read_text(), names)
    test = next(value for key, value in names.items() if key.startswith("test_"))
    for position in (1, 0):
        parameters = {}
        for mark in (mark for mark in test.pytestmark if mark.name == "parametrize"):
            keys = mark.args[0].replace(",", " ").split() if isinstance(mark.args[0], str) else mark.args[0]
            value = list(mark.args[1])[min(position, len(mark.args[1]) - 1)]
            parameters |= dict(zip(keys, value if len(keys) > 1 else [value], strict=True))
        with contextlib.suppress(BaseException):
            test(**parameters)
    return getattr(module, function), reference, calls
