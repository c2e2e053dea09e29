"""vLLM's Triton kernels as targets of built-in ops. They have run only in the interpreter.

pip download --no-deps vllm && unzip -q vllm-*.whl -d wheel
VLLM=wheel tilefuzz run kernels.py
"""

import torch
import torch.nn.functional as F
import triton.language as tl
from vllm_files import load

import tilefuzz

unified_attention = load("v1/attention/ops/triton_unified_attention", "unified_attention")
reshape_and_cache = load("v1/attention/ops/triton_reshape_and_cache_flash", "triton_reshape_and_cache_flash")
block_scaled_mm = load("model_executor/layers/quantization/utils/fp8_utils", "w8a8_triton_block_scaled_mm")
invoke_fused_moe = load("model_executor/layers/fused_moe/fused_moe", "invoke_fused_moe_triton_kernel")


@tilefuzz.target("paged_attention", framework="triton", where={"head_dim": range(16, 257), "poison": "noise"})
def attention(q, k_cache, v_cache, block_table, seq_lens, q_lens, scale, window, softcap, sinks, alibi_slopes, out):
    block_table = F.pad(block_table, (0, 32))  # it reads a whole tile of entries, and vLLM's own tables are wide
    unified_attention(
        q, k_cache, v_cache, out, F.pad(q_lens.cumsum(0), (1, 0)).int(), int(q_lens.max()), seq_lens,
        int(seq_lens.max()), scale, True, ((window or 0) - 1, 0), block_table, softcap or 0, None, None, None,
        alibi_slopes=alibi_slopes, sinks=sinks,
    )  # fmt: skip


@tilefuzz.target("kv_cache_write", framework="triton", inplace=["k_cache", "v_cache"])
def cache_write(key, value, k_cache, v_cache, slot_mapping):
    one = key.new_ones((), dtype=torch.float32)
    reshape_and_cache(key, value, k_cache, v_cache, slot_mapping, "auto", one, one)


# A block is also its tile, which tl.dot wants to be at least 32 wide for float8.
@tilefuzz.target(
    "block_scaled_matmul", framework="triton", layout={"b": "n k", "b_scale": "n_block k_block"},
    where={"block_k": [32, 64, 128], "block_n": [32, 64, 128]},
)  # fmt: skip
def block_scaled_matmul(a, b, a_scale, b_scale, block_k, block_n):
    return block_scaled_mm(a, b, a_scale, b_scale, [block_n, block_k], torch.bfloat16)


def sorted_by_expert(ids, tile):
    """Returns the rows of each expert, padded to whole tiles, and each tile's expert. vLLM does this in CUDA."""
    rows = {expert: (ids.flatten() == expert).nonzero()[:, 0] for expert in ids.unique().tolist()}
    rows = {expert: F.pad(own, (0, -len(own) % tile), value=ids.numel()) for expert, own in rows.items()}
    experts = [expert for expert, own in rows.items() for _ in range(len(own) // tile)]
    return torch.cat(list(rows.values())).int(), ids.new_tensor(experts), ids.new_tensor([len(experts) * tile])


@tilefuzz.target("fused_moe", framework="triton", knobs={"tile": [16, 64]})
def fused_moe(x, w1, w2, topk_weights, topk_ids, expert_map, tile):
    order = sorted_by_expert(expert_map[topk_ids], tile)
    config = {"BLOCK_SIZE_M": tile, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 8}

    def product(rows, w, is_weighted, top_k):
        out, dtype = x.new_empty(*topk_ids.shape, w.shape[1]), getattr(tl, str(x.dtype).removeprefix("torch."))
        invoke_fused_moe(
            rows, w, out, None, None, topk_weights, *order, is_weighted, top_k, config, dtype, *[False] * 5
        )
        return out

    gate, up = product(x, w1, False, topk_ids.shape[1]).flatten(0, 1).chunk(2, -1)
    return product(F.silu(gate) * up, w2, True, 1).sum(1)
