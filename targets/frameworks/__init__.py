"""How each framework's kernels are called. A framework is imported only in the process that hosts them."""

from tilefuzz.targets.frameworks.base import Framework, Program
from tilefuzz.targets.frameworks.jax import Jax
from tilefuzz.targets.frameworks.pypto import PyPto
from tilefuzz.targets.frameworks.torch import Torch
from tilefuzz.targets.frameworks.triton import Triton

FRAMEWORKS: dict[str, type[Framework]] = {
    "numpy": Framework, "torch": Torch, "jax": Jax, "triton": Triton, "pypto": PyPto, "program": Program,
}  # fmt: skip
# The extra that installs each optional module.
EXTRAS = {"torch": "torch", "jax": "jax", "triton": "triton", "torch_npu": "npu", "pypto": "pypto", "libtpu": "libtpu"}
_DISTRIBUTIONS = {"torch_npu": "torch-npu", "liger_kernel": "liger-kernel", "fla": "fla-core"}


def install_hint(module: str) -> str:
    if module == "libtpu":  # the extra picks the version that goes with jax
        return "libtpu is not installed. Install tilefuzz's [libtpu] extra."
    extra = f", or tilefuzz's [{EXTRAS[module]}] extra" if module in EXTRAS else ""
    return f"{module} is not installed. Install it with `pip install {_DISTRIBUTIONS.get(module, module)}`{extra}."
