"""PyPTO kernels: on an Ascend NPU, or else in PyPTO's verification interpreter. Only the interpreter has run."""

import os
import re
from collections.abc import Sequence

from tilefuzz.core.errors import DeviceLost
from tilefuzz.core.failure import Kind
from tilefuzz.targets.devices import Device, Unavailable
from tilefuzz.targets.frameworks.base import Fault, first_line
from tilefuzz.targets.frameworks.launching import Launching

_ERROR_CODE = re.compile(r"Errcode: (F[0-9A-F]{5})!\s*(.*)")
# The interpreter's codes start with FB. These are for its set-up, its control flow, a dtype or an op that it lacks,
# and its files.
_INTERPRETER_LIMITS = ("FB0", "FB1", "FB2002", "FB200A", "FB200D", "FB3", "FB4", "FB5")


class PyPto(Launching):
    modules = ("pypto", "torch")
    kinds = ("npu", "cpu")
    compiles = True

    def __init__(self, device: Device, allowed: Sequence[str]) -> None:
        super().__init__(device, allowed)
        from tilefuzz.targets.frameworks.pypto import private

        if self.is_interpreted:
            self.compiles = False  # every call traces its kernel again
            private.install()
        elif not os.environ.get("ASCEND_HOME_PATH"):  # without it a kernel goes to a model that computes nothing
            raise Unavailable("PyPTO finds no CANN. Source its set_env.sh, or use --device cpu.")
        private.on_launch(self._count_launch)

    @property
    def is_interpreted(self) -> bool:
        return self.kind == "cpu"

    def explain(self, error: BaseException) -> BaseException:
        from pypto.frontend.parser.error import RenderedParserError

        if not isinstance(error, RenderedParserError):
            return super().explain(error)
        # PyPTO's tracer keeps the state in which it stopped, so each of these takes a new worker.
        if not (code := _ERROR_CODE.search(str(error))):
            return Fault(Kind.COMPILE_ERROR, "parser", f"PyPTO says {first_line(error)}", fatal=True)
        # The message goes on with a dump of the graph and a backtrace of the C++.
        message = f"PyPTO says {code[1]}: {code[2].partition('/*')[0][:300]}"
        if code[1].startswith(_INTERPRETER_LIMITS):
            return DeviceLost(f"PyPTO's interpreter cannot run it. {message}")
        return Fault(Kind.EXCEPTION if code[1].startswith("FB") else Kind.COMPILE_ERROR, code[1], message, fatal=True)

    def _prepare_pypto(self) -> None:
        """Leaves PyPTO's launches alone, which torch's own framework refuses."""

    @property
    def _interpreter_label(self) -> str:
        return "PyPTO's verification interpreter" if self.is_interpreted else ""
