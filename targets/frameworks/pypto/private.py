"""PRIVATE API: sends each call of a `pypto.frontend.jit` kernel to PyPTO's verification interpreter.

Without an NPU, PyPTO gives a kernel to a timing model, which leaves its outputs as they were. The interpreter does
compute, but only to compare with golden data, and it leaves its results in files.
"""

import os
import shutil
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pypto
import torch
from pypto import pypto_impl
from pypto.frontend.parser.entry import JitCallableWrapper

from tilefuzz.core.errors import Unsupported, UsageError
from tilefuzz.targets.devices import SCRATCH, Unavailable
from tilefuzz.targets.frameworks.pypto import calculator

KNOWN_VERSIONS = ("0.2.",)


def on_launch(callback: Callable[[], None]) -> None:
    """Calls a function before each call of a kernel."""
    launch = JitCallableWrapper.__call__

    def noted(*arguments: Any, **named: Any) -> Any:
        callback()
        return launch(*arguments, **named)

    JitCallableWrapper.__call__ = noted


def refuse_launches() -> None:
    """Makes every call of a kernel raise UsageError. It is for a target of another framework, on a CPU."""

    def refuse() -> None:
        raise UsageError('it launches a PyPTO kernel, which computes nothing here. Declare it with framework="pypto".')

    on_launch(refuse)


def install() -> None:
    """Patches PyPTO. Raises Unavailable on a version that is not known, since nothing would compute there."""
    if not version("pypto").startswith(KNOWN_VERSIONS):
        raise Unavailable(f"only PyPTO {KNOWN_VERSIONS[0]}* runs without an NPU, and this is {version('pypto')}.")
    calculator.load()
    folder = Path(os.environ[SCRATCH], f"pypto-{os.getpid()}")
    os.environ["TILE_FWK_OUTPUT_DIR"] = str(folder)

    def execute(kernel: Any, tensors: list[torch.Tensor], declarations: list[Any]) -> None:
        try:
            _interpret(kernel, tensors, declarations, folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    JitCallableWrapper._execute_kernel = execute
    JitCallableWrapper._setup_verify_data = staticmethod(lambda tensors: None)  # it copies from an NPU
    JitCallableWrapper._set_config_option = _set_options


def _set_options(kernel: Any) -> None:
    """Stands in for a kernel's own options, which concern passes that come after the interpreter."""
    pypto.set_options(runtime_options={"run_mode": pypto.RunMode.SIM.value})
    pypto.set_host_options(compile_stage=pypto.CompStage.TENSOR_GRAPH)
    pypto.set_verify_options(enable_pass_verify=True, pass_verify_pass_filter=[])


def _interpret(kernel: Any, tensors: list[torch.Tensor], declarations: list[Any], folder: Path) -> None:
    if not all(tensor.numel() for tensor in tensors):
        raise Unsupported("PyPTO's interpreter takes no empty tensor")
    memories = [tensor.view(-1).view(torch.uint8) if tensor.is_contiguous() else tensor for tensor in tensors]
    before = [memory.clone() for memory in memories]
    arguments = kernel._convert_tensors_with_metadata(tensors, declarations)
    with pypto.options("jit_scope"):
        _set_options(kernel)
        pypto_impl.DeviceInit()
        # It saves only the tensors that have golden data. Its verdict on them is not used.
        pypto.set_verify_golden_data(in_out_tensors=arguments, goldens=arguments)
        kernel.compile(arguments)
    for position, memory in enumerate(memories):
        files = sorted(folder.glob(f"**/tensor_graph~{position}~[0-9]*.data"))
        if not files or files[-1].stat().st_size != len(memory):
            name = declarations[position].name
            raise Unsupported(f"PyPTO's interpreter gave no value for {name} in its dtype. Check its annotation")
        after = torch.frombuffer(bytearray(files[-1].read_bytes()), dtype=torch.uint8)
        # Another argument may share this memory, and have been written.
        memory.copy_(after.where(after != before[position], memory))
