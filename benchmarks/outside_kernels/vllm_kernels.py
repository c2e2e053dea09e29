"""vLLM's Triton kernels against plain references. VLLM names the folder that its wheel was unpacked in."""

import runpy
from pathlib import Path

import torch
import torch.nn.functional as F

from tilefuzz import from_example

load = runpy.run_path(str(Path(__file__).parents[2] / "examples/vllm_triton/vllm_files.py"))["load"]
x, z, weight = (torch.randn(shape, dtype=torch.float16) for shape in ((6, 64), (6, 64), 64))

gate = load("kernels/triton/fused_sigmoid_gate_mul", "fused_sigmoid_gate_mul")
from_example(gate, lambda x, gate: x * torch.sigmoid(gate), (x, z))

gated_norm = load("model_executor/layers/mamba/ops/layernorm_gated", "rms_norm_gated")
from_example(gated_norm, lambda x, w, bias, z: F.rms_norm(x, w.shape, w, 1e-6) * F.silu(z), (x, weight, None, z))


def scaled_mm(a, b, a_scale, b_scale, dtype):
    return (a_scale * (a.float() @ b.float()) * b_scale.T).to(dtype)


a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((20, 48), (48, 24)))
kernel = load("model_executor/layers/quantization/compressed_tensors/triton_scaled_mm", "triton_scaled_mm")
# Its int32 sums can overflow from k = 2**17 on, which is a finding without this limit.
from_example(
    kernel, scaled_mm, (a, b, torch.rand(20, 1), torch.rand(24, 1), torch.bfloat16), where={"a_1": range(1, 2**17)}
)


def awq_dequantize(qweight, scales, zeros):
    def unpacked(packed):
        return ((packed[..., None] >> (4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7]))) & 15).flatten(1)

    return (unpacked(qweight) - unpacked(zeros).repeat_interleave(32, 0)) * scales.repeat_interleave(32, 0)


qweight, zeros = (torch.randint(-(2**31), 2**31, (rows, 5), dtype=torch.int32) for rows in (96, 3))
kernel = load("model_executor/layers/quantization/awq_triton", "awq_dequantize_triton")
from_example(kernel, awq_dequantize, (qweight, torch.rand(3, 40).half(), zeros))


def merge(output, prefix, prefix_lse, suffix, suffix_lse):
    weights = torch.stack([prefix_lse, suffix_lse]).softmax(0).mT[..., None]
    output.copy_(weights[0] * prefix + weights[1] * suffix)


parts, lse = torch.randn(3, 7, 4, 24).half(), torch.randn(4, 7)
kernel = load("v1/attention/ops/triton_merge_attn_states", "merge_attn_states")
from_example(kernel, merge, (parts[0], parts[1], lse, parts[2], lse))


def write_cache(key, value, key_cache, value_cache, slot_mapping, *_):
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache.flatten(0, 1)[slot_mapping[slot_mapping >= 0]] = new[slot_mapping >= 0]


caches, slots, one = torch.randn(2, 5, 16, 4, 24).half(), torch.tensor([3, 79, -1, 20, 21, 40, 9]), torch.ones(())
kernel = load("v1/attention/ops/triton_reshape_and_cache_flash", "triton_reshape_and_cache_flash")
from_example(kernel, write_cache, (parts[0], parts[1], *caches, slots, "auto", one, one))
