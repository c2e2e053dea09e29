"""vLLM's fused Triton kernels against their docstrings. VLLM names the folder that its wheel was unpacked in."""

import runpy
from pathlib import Path

import torch
import torch.nn.functional as F

from tilefuzz import from_example

load = runpy.run_path(str(Path(__file__).parents[2] / "examples/vllm_triton/vllm_files.py"))["load"]
finalize = load("model_executor/layers/fused_moe/post_expert_norm", "fused_post_expert_finalize")
packed_qk_rope = load("model_executor/layers/rotary_embedding/packed_qk_rope", "packed_qk_rope_")
norm_rope_gate = load("model_executor/layers/fused_qk_norm_rope", "fused_qk_rmsnorm_rope_gate")
gather_states = load("model_executor/layers/mamba/ops/gather_initial_states", "gather_initial_states")


def post_expert_norm(routed, w, route_weights):
    return finalize(routed, w, route_weights, 1e-6, 1.0, False, torch.empty_like(routed[:, 0]).contiguous())


def post_expert_reference(routed, w, route_weights):
    normed = F.rms_norm(routed.float(), w.shape, 1 + w.float(), 1e-6)
    return (normed * route_weights[..., None]).sum(1).to(routed.dtype)


def packed_rope(qkv, rotations):
    packed_qk_rope(qkv, torch.view_as_complex(rotations))


def packed_rope_reference(qkv, rotations):
    (even, odd), (cos, sin) = qkv[:, :2].float().unflatten(-1, (-1, 2)).unbind(-1), rotations[:, None, None].unbind(-1)
    qkv[:, :2] = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


def norm_rope(q_gate, k, q_weight, k_weight, cos_sin, positions):
    sizes = q_gate.shape[1], k.shape[1], k.shape[2], cos_sin.shape[1]
    return norm_rope_gate(q_gate.flatten(1), k.flatten(1), q_weight, k_weight, cos_sin, positions, 1e-6, *sizes)


def norm_rope_reference(q_gate, k, q_weight, k_weight, cos_sin, positions):
    (q, gate), (cos, sin) = q_gate.unbind(2), cos_sin[positions, None].float().unflatten(-1, (2, -1)).unbind(-2)

    def rotated(x, w):
        normed = F.rms_norm(x.float(), w.shape, w.float(), 1e-6).to(x.dtype).float()
        first, second, rest = normed.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).flatten(1).to(x.dtype)

    return rotated(q, q_weight), rotated(k, k_weight), gate.flatten(1)


def gather_reference(state, indices, has_state):
    return torch.where(has_state[:, None, None], state[indices], 0)


def half(*shape):
    return torch.randn(shape, dtype=torch.float16)


from_example(post_expert_norm, post_expert_reference, (half(5, 3, 48), half(48), torch.rand(5, 3)))
from_example(packed_rope, packed_rope_reference, (half(7, 3, 5, 24), torch.randn(7, 12, 2)), where={"qkv_1": [3]})
from_example(
    norm_rope, norm_rope_reference,
    (half(5, 4, 2, 24), half(5, 3, 24), half(24), half(24), half(9, 16), torch.tensor([0, 8, 3, 3, 1])),
    where={"k_2": "q_gate_3"},
)  # fmt: skip
from_example(
    gather_states, gather_reference, (half(9, 4, 24), torch.tensor([8, 0, 3]), torch.tensor([True, False, True]))
)
