"""What Triton and PyPTO share: both take torch tensors, and launch kernels on a device or in an interpreter."""

from abc import ABC, abstractmethod

from tilefuzz.targets.frameworks.torch import Torch


class Launching(Torch, ABC):
    """Counts the kernels that a call launches, and names the interpreter once one has run in it."""

    @property
    @abstractmethod
    def _interpreter_label(self) -> str:
        """What a run says that its kernels ran in, or "" on a device."""

    def _count_launch(self) -> None:
        self.launches += 1
        self.mode = self._interpreter_label

    def forget_calls(self, *, expects_launch: bool) -> None:
        self.mode = self._interpreter_label if expects_launch else ""
