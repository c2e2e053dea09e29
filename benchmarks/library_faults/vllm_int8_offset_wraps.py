"""vLLM's per-token int8 quantiser computes a row's offset in int32, so rows past 2**31 elements read other memory."""

import mmap

import torch
import triton
import triton.language as tl
from vllm_files import load

kernel = load("model_executor/layers/quantization/utils/int8_utils", "_per_token_quant_int8")


@triton.jit
def round_int8(x):  # the stock interpreter has no libdevice
    return tl.floor(x + 0.5).to(tl.int8)


kernel.fn.__globals__["round_int8"] = round_int8
# Three rows that are far apart stand for the millions of a large tensor. The zeros before them are never written.
STRIDE = 2**30
memory = torch.frombuffer(mmap.mmap(-1, 2 * (4 * STRIDE + 16)), dtype=torch.float16)
x = memory[2 * STRIDE :].as_strided((3, 16), (STRIDE, 1)).fill_(127)
scales = torch.empty(3)
kernel[(3,)](x, torch.empty(3, 16, dtype=torch.int8), scales, STRIDE, 16, 16, BLOCK=16)
assert scales.tolist() == [1, 1, 1], f"equal rows get the scales {scales.tolist()}"
