"""What the Ascend targets share, and the elementwise ones. No Ascend target has run on an NPU."""

from collections.abc import Callable
from typing import Any

from tilefuzz.core.ops.elementwise import BINARY, UNARY
from tilefuzz.targets.builtin.torch_rows import eager_kernel
from tilefuzz.targets.declare import Kernel, target
from tilefuzz.targets.devices import Unavailable

# How each chip's name starts. One that is named just "Ascend910B" is of the generation before A2.
_CHIPS = {"A2": tuple(f"Ascend910B{number}" for number in "1234"), "A3": ("Ascend910_93",), "950": ("Ascend950",)}
HALVES = ["float16", "bfloat16"]


def npu_target(op: str, name: str, chips: str, **options: Any) -> Callable[[Kernel], Kernel]:
    def check_chip() -> None:
        import torch

        driver = torch.get_device_module("npu")
        chip = driver.get_device_name(driver.current_device())
        if not any(chip.startswith(_CHIPS[generation]) for generation in chips.split()):
            raise Unavailable(f"it is documented for {' and '.join(chips.split())} chips, and this is an {chip}.")

    def declare(function: Kernel) -> Kernel:
        function.__doc__ = f"{function.__doc__} ({', '.join(chips.split())}; never run on an NPU)"
        return target(op, name=f"npu.{name}", framework="torch", device="npu", runs_as=check_chip, **options)(function)

    return declare


# Older chips have neither infinities nor NaN.
for _name in (*BINARY, *UNARY):
    if _name != "gelu":
        npu_target(_name, _name, "A2 A3 950")(eager_kernel(_name))


# Before the 950, torch's own gelu takes the tanh form on an NPU, whatever it is asked for.
@npu_target("gelu", "gelu", "A2 A3 950")
def gelu(x: Any) -> Any:
    """torch_npu.npu_gelu"""
    import torch_npu

    return torch_npu.npu_gelu(x, approximate="none")
