"""More of vLLM's kernels as targets, beside those in examples/vllm_triton. They check the references of built-in ops.

VLLM=FOLDER tilefuzz run benchmarks/vllm_ops.py
"""

import runpy
from pathlib import Path
from unittest import mock

import torch

import tilefuzz

load = runpy.run_path(str(Path(__file__).parents[1] / "examples/vllm_triton/vllm_files.py"))["load"]
merge_attn_states = load("v1/attention/ops/triton_merge_attn_states", "merge_attn_states")
awq_gemm = load("model_executor/layers/quantization/awq_triton", "awq_gemm_triton")
group_quant = load("model_executor/layers/quantization/utils/fp8_utils", "per_token_group_quant_fp8")
state_update = load("model_executor/layers/mamba/ops/mamba_ssm", "selective_state_update")
conv1d = load("model_executor/layers/mamba/ops/causal_conv1d", "causal_conv1d_fn")
sparse_attention = load("v1/attention/ops/xpu_mla_sparse", "triton_bf16_mla_sparse_interface")
nvfp4_quant = load("model_executor/layers/quantization/utils/nvfp4_emulation_utils", "ref_nvfp4_quant")
nvfp4_values = load("model_executor/layers/quantization/utils/nvfp4_emulation_utils", "dequantize_to_dtype")
with mock.patch("torch.compile", lambda **_: lambda function: function):
    grouped_topk = load("model_executor/layers/fused_moe/router/grouped_topk_router", "grouped_topk")


@tilefuzz.target(
    "merge_attention_states", framework="triton", layout=dict.fromkeys(("lse_a", "lse_b", "lse"), "head token")
)
def merge(out_a, lse_a, out_b, lse_b, out, lse):
    merge_attn_states(out, out_a, lse_a, out_b, lse_b, lse)


# It keeps its sum in the dtype of its result.
@tilefuzz.target(
    "int4_matmul", framework="triton",
    where={"dtype": "float16", "group_size": [32, 64, 128], "k": range(128, 4097, 128)},
    precision=tilefuzz.Precision(partials="input"),
)  # fmt: skip
def awq(x, qweight, scales, zeros, group_size):
    return awq_gemm(x, qweight, scales, zeros, 1)


@tilefuzz.target(
    "quantize", framework="triton", where={"scheme": "per_group", "to": "e4m3", "cols": range(128, 8193, 128)}
)
def quantize(x, scheme, to, group_size):
    return group_quant(x, group_size, use_ue8m0=False)


@tilefuzz.target("selective_state_update", framework="triton", inplace="state")
def mamba_step(state, x, dt, A, B, C, D, z, dt_bias, dt_softplus, out):
    state_update(state, x, dt, A, B, C, D, dt_bias, z, dt_softplus, out=out)


# It multiplies in the input dtype.
@tilefuzz.target(
    "causal_conv1d",
    precision=tilefuzz.Precision(operands="input"),
    framework="triton",
    inplace="states",
    layout={"x": "token dim", "states": "slot width-1 dim"},
)
def conv(x, weight, states, cu_seqlens, state_indices, has_initial_state, bias, silu):
    activation = "silu" if silu else None
    return conv1d(x.T, weight, bias, states.mT, cu_seqlens, state_indices, has_initial_state, activation)


# With a bias it takes the best two of each group.
@tilefuzz.target("moe_route", framework="torch", requires=lambda case: case["experts"] >= 2 * case["groups"])
def route(logits, top_k, renormalize, scoring, bias, groups, top_groups):
    return grouped_topk(logits, logits.to(torch.float32), top_k, renormalize, groups, top_groups, scoring, 1.0, bias)


@tilefuzz.target(
    "sparse_mla", framework="triton",
    where={"dtype": "bfloat16", "head_dim": 512, "rope_dim": 64, "top_k": range(16, 129, 16), "tokens": range(1, 5)},
)  # fmt: skip
def sparse_mla(q_nope, q_rope, k_nope_cache, k_rope_cache, indices, scale):
    cache = torch.cat([k_nope_cache, k_rope_cache], -1).flatten(0, 1)[:, None]
    return sparse_attention(torch.cat([q_nope, q_rope], -1), cache, indices[:, None], scale)[0]


# The next two are vLLM's references for its CUDA kernels, in plain torch.
@tilefuzz.target(
    "fp4_matmul", framework="torch", where={"dtype": "e4m3", "k": range(64, 4097, 64)},
    layout={"a_scale": "swizzled", "b_scale": "swizzled"},
)  # fmt: skip
def nvfp4_matmul(a, b, a_scale, b_scale, alpha):
    return alpha * (nvfp4_values(a, a_scale, 1.0, torch.float32) @ nvfp4_values(b, b_scale, 1.0, torch.float32).T)


@tilefuzz.target("quantize_fp4", framework="torch", where={"scheme": "nvfp4", "cols": range(16, 4097, 16)})
def nvfp4_quantize(x, global_scale):
    values, scales = nvfp4_quant(x, torch.tensor(global_scale), 16)
    codes = torch.bucketize(values.abs(), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])) + 8 * values.signbit()
    return (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8), scales.to(torch.float8_e4m3fn)
