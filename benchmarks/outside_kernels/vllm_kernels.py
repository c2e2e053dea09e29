"""vLLM's Triton kernels against plain references. VLLM names the folder that its wheel was unpacked in.

The package is never imported. Each kernel's file is loaded alone, and gets stand-ins for what it imports from vLLM.
"""

import importlib.abc
import importlib.machinery
import os
import sys
from unittest.mock import MagicMock

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from tilefuzz import from_example


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, *_):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.split(".")[0] == "vllm" else None

    def create_module(self, spec):
        platform = MagicMock(**{f"is_{name}.return_value": False for name in ("rocm", "xpu")})
        platform.fp8_dtype.return_value = torch.float8_e4m3fn
        return MagicMock(
            triton=triton, tl=tl, current_platform=platform, is_quantized_kv_cache=lambda _: False,
            use_tensor_descriptor=lambda *_: False, get_fp8_min_max=lambda: (-448.0, 448.0), __path__=[],
        )  # fmt: skip

    def exec_module(self, module):
        pass


def load(path, name):
    spec = importlib.util.spec_from_file_location(name, f"{os.environ['VLLM']}/vllm/{path}.py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, name)


sys.meta_path.insert(0, StandIns())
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
