"""Liger's poly_norm takes any bias of one element, but its backward pass works only for a bias without axes."""

import torch
import triton.language as tl
from liger_kernel.ops import poly_norm
from liger_kernel.transformers.functional import liger_poly_norm

poly_norm.rsqrt = lambda x: tl.rsqrt(x)  # the stock interpreter has no libdevice
x, w, bias = (torch.ones(shape, requires_grad=True) for shape in ((2, 8), 3, 1))
try:
    liger_poly_norm(x, w, bias).backward(torch.ones(2, 8))
except RuntimeError as error:
    raise AssertionError(error) from None
