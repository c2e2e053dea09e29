"""Liger's fused linear JSD leaves out of the student's normaliser the words whose teacher probability underflows."""

import torch
import triton.language as tl
from liger_kernel.transformers.functional import liger_fused_linear_jsd
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

# The stock interpreter gives a comparison its operands' dtype, and then cannot broadcast a scalar one.
binary_op = InterpreterBuilder.binary_op


def typed_binary_op(*arguments):
    result = binary_op(*arguments)
    return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


InterpreterBuilder.binary_op = typed_binary_op
one, student, teacher = torch.ones(1, 1), torch.tensor([[0.0], [0.0]]), torch.tensor([[0.0], [-110.0]])
# With a beta of 0 the loss is KL(teacher || student), which is log 2 for a certain teacher and an even student.
loss = liger_fused_linear_jsd(one, student, one, teacher, jsd_beta=0.0).item()
assert abs(loss - 0.6931) < 1e-3, f"the loss is {loss:.4f}, not 0.6931"
