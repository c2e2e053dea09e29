"""What really ran a kernel."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RanOn:
    """Logic reads `device` and `is_interpreted`. The texts are for people, or compared whole.

    Attributes:
        label: the device, with a note if an interpreter or a model stood in for the kernel on its hardware.
        version: the frameworks and their versions.
        device: "cpu", "cuda", "npu" or "tpu", or "program" for a program that chooses its own.
        is_interpreted: whether Triton's interpreter or the Pallas TPU interpreter ran it.
    """

    label: str = ""
    version: str = ""
    device: str = "cpu"
    is_interpreted: bool = False

    def __str__(self) -> str:
        return f"{self.label}, {self.version}" if self.label else ""
