"""More of vLLM's Triton kernels against plain references. VLLM names the folder that its wheel was unpacked in."""

import runpy
from pathlib import Path

import torch
import torch.nn.functional as F

import tilefuzz
from tilefuzz import from_example

load = runpy.run_path(str(Path(__file__).parents[2] / "examples/vllm_triton/vllm_files.py"))["load"]
x, z, weight = (torch.randn(shape, dtype=torch.float16) for shape in ((6, 64), (6, 64), 64))
INVARIANT = "model_executor/determinism/batch_invariant"


def embed_norm(ids, table, w, eps):
    return table[ids], F.rms_norm(table[ids], w.shape, w, eps)


def pre_norms(x, z, x_weight, z_weight, eps):
    halves = (F.rms_norm(half.float(), w.shape, 1 + w.float(), eps) for half, w in ((x, x_weight), (z, z_weight)))
    return torch.cat(list(halves), -1).to(x.dtype)


def logprobs(logits, ids):
    return logits.float().log_softmax(-1).gather(1, ids)


def weighted_sum(inputs, weights):
    return (inputs.float() * weights[..., None]).sum(1).to(inputs.dtype)


def grouped_norm(x, w, bias, z, eps, group_size, norm_before_gate):
    gated = (x.float() * F.silu(z.float())).unflatten(-1, (-1, group_size))
    return (F.rms_norm(gated, [group_size], eps=eps).flatten(-2) * w + bias).to(x.dtype)


from_example(load(INVARIANT, "log_softmax"), lambda x: x.log_softmax(-1), (x,))
from_example(load(INVARIANT, "mean_dim"), lambda x, dim: x.mean(dim), (torch.randn(3, 40, 5).half(), 1))
from_example(load(INVARIANT, "rms_norm_batch_invariant"), lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), (x, weight))
from_example(
    load("model_executor/layers/fused_embed_norm", "fused_embed_norm"), embed_norm,
    (torch.tensor([5, 0, 2]), x, weight, 1e-6),
)  # fmt: skip
from_example(
    load("kernels/triton/fused_pre_fc_norms", "fused_pre_fc_norms"),
    pre_norms,
    (x, z, weight, weight, 1e-6),
    where={"z_1": "x_1"},
)
from_example(load("v1/worker/gpu/sample/logprob", "compute_token_logprobs"), logprobs, (x, torch.randint(64, (6, 3))))
from_example(
    load("v1/worker/gpu/sample/greedy_argmax", "greedy_argmax"), lambda logits: logits.argmax(-1),
    (torch.randn(2, 5000),), where={"logits_1": range(4096, 200_000)},
)  # fmt: skip
from_example(
    load("model_executor/layers/fused_moe/moe_fused_mul_sum", "moe_fused_mul_sum"), weighted_sum,
    (torch.randn(5, 3, 64).half(), torch.rand(5, 3)),
)  # fmt: skip
from_example(
    load("model_executor/layers/mamba/ops/layernorm_gated", "rms_norm_gated"), grouped_norm,
    (x, weight, weight, z, 1e-6, 16, False),
)  # fmt: skip
prefill = load("v1/attention/ops/triton_prefill_attention", "context_attention_fwd")
int8_quant = load("model_executor/layers/quantization/utils/int8_utils", "per_token_quant_int8")


@tilefuzz.target(
    "varlen_attention", framework="triton", where={"head_dim": range(16, 129)},
    requires=lambda case: case["q_len"] == case["seq_len"],
)  # fmt: skip
def prefill_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, scale, causal, out):
    lengths = cu_seqlens_q.diff()
    prefill(q, k, v, out, cu_seqlens_q[:-1], lengths, int(lengths.max()), causal, scale)


@tilefuzz.target("quantize", framework="triton", where={"scheme": "per_token", "to": "int8"})
def quantize_int8(x, scheme, to, group_size):
    return int8_quant(x)
