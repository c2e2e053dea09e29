"""flash-linear-attention's addmm is declared to take floats for alpha and beta, but loads from them as pointers."""

import torch
from fla.ops.utils.matmul import addmm, matmul_kernel
from triton.runtime.errors import InterpreterError

matmul_kernel.fn.configs[1:] = []  # autotuning needs a GPU
ones = torch.ones(16, 16)
assert addmm(ones, ones, ones, torch.tensor(0.5), torch.tensor(2.0))[0, 0] == 10, "it is wrong even with tensors"
try:
    addmm(ones, ones, ones, 0.5, 2.0)
except InterpreterError as error:
    raise AssertionError(f"with floats it raises {error}") from None
