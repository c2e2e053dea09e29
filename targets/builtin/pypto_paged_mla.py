"""Paged MLA in PyPTO's Python API: an online softmax over one page at a time. It has never run on an NPU."""

# mypy: ignore-errors
# PyPTO reads the annotations, and wants a call in each.

import pypto


@pypto.frontend.jit
def paged_mla(
    q_nope: pypto.Tensor(), q_rope: pypto.Tensor(), k_nope_cache: pypto.Tensor(), k_rope_cache: pypto.Tensor(),
    block_table: pypto.Tensor(), seq_lens: pypto.Tensor(), out: pypto.Tensor(), block_size: int, scale: float,
    head_tile: int,
):  # fmt: skip
    """Queries and `out` are [batch·head dim], and caches are [page·slot dim]. The latent keys are the values too."""
    batch, dim, rope_dim = block_table.shape[0], q_nope.shape[1], q_rope.shape[1]
    heads = q_nope.shape[0] // batch
    for seq in pypto.loop(batch, name="sequences", idx_name="seq"):
        length = seq_lens[seq]
        pages = (length + block_size - 1) // block_size
        for tile in pypto.loop(heads // head_tile, name="head_tiles", idx_name="tile"):
            row = seq * heads + tile * head_tile
            running_out = pypto.tensor([head_tile, dim], pypto.DT_FP32, "running_out")
            running_sum = pypto.tensor([head_tile, 1], pypto.DT_FP32, "running_sum")
            running_max = pypto.tensor([head_tile, 1], pypto.DT_FP32, "running_max")
            for page in pypto.loop(pages, name="pages", idx_name="page"):
                pypto.set_vec_tile_shapes(16, 128)
                pypto.set_cube_tile_shapes([16, 16], [64, 64], [64, 64])
                start, valid = block_table[seq, page] * block_size, (length - page * block_size).min(block_size)
                latent = pypto.view(k_nope_cache, [block_size, dim], [start, 0], valid_shape=[valid, dim])
                rope = pypto.view(k_rope_cache, [block_size, rope_dim], [start, 0], valid_shape=[valid, rope_dim])
                latent_query = pypto.view(q_nope, [head_tile, dim], [row, 0])
                rope_query = pypto.view(q_rope, [head_tile, rope_dim], [row, 0])
                latent_scores = pypto.matmul(latent_query, latent, pypto.DT_FP32, b_trans=True)
                scores = (latent_scores + pypto.matmul(rope_query, rope, pypto.DT_FP32, b_trans=True)) * scale
                page_max = pypto.amax(scores, dim=-1, keepdim=True)
                weights = pypto.exp(scores - page_max)
                page_sum = pypto.sum(weights, dim=-1, keepdim=True)
                page_out = pypto.matmul(pypto.cast(weights, q_nope.dtype), latent, pypto.DT_FP32)
                if pypto.is_loop_begin(page):
                    running_out[:] = page_out
                    running_sum[:] = page_sum
                    running_max[:] = page_max
                else:
                    new_max = pypto.maximum(running_max, page_max)
                    old_factor, page_factor = pypto.exp(running_max - new_max), pypto.exp(page_max - new_max)
                    running_out[:] = running_out * old_factor + page_out * page_factor
                    running_sum[:] = running_sum * old_factor + page_sum * page_factor
                    running_max[:] = new_max
                if pypto.is_loop_end(page):
                    pypto.assemble(running_out / running_sum, [row, 0], out)
