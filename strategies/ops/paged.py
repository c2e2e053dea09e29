"""Block tables, and inputs for the paged ops."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.formats import Array
from tilefuzz.core.op import Op
from tilefuzz.core.ops.paged import pages_needed, pool_size, table_width
from tilefuzz.strategies.values.logits import Tokens
from tilefuzz.strategies.values.noise import Noise
from tilefuzz.strategies.values.qkv import Problem, queries_and_keys, sinks_and_slopes, values


def _shared_columns(case: Mapping[str, Any]) -> tuple[int, Array]:
    """Returns the longest sequence, and how many of its leading pages each other sequence uses too."""
    lengths = np.array(case["seq_len"])
    owner = int(lengths.argmax())
    shared = np.zeros_like(lengths)
    if case["table"] == "same_pages":
        shared = np.array(pages_needed(case))
    elif case["table"] == "shared_prefix":
        full = lengths // case["block_size"]
        shared = Noise(case["seed"]).option("prefix", (full, (full + 1) // 2))
    shared[owner] = 0
    return owner, shared


def block_table(case: Mapping[str, Any]) -> Array:
    noise, kind, pool = Noise(case["seed"]), case["table"], pool_size(case)
    columns = np.arange(table_width(case))
    used = columns < np.array(pages_needed(case))[:, None]
    owner, shared_count = _shared_columns(case)
    shared = columns < shared_count[:, None]
    own = used & ~shared
    count = int(own.sum())
    pages = np.arange(pool)
    if kind == "high":
        pages = np.roll(pages, count)
    elif kind == "reversed":
        pages = pages[::-1]
    elif kind in ("shuffled", "shared_prefix"):
        pages = np.argsort(noise.bits("pages", pool), kind="stable")
    table = np.zeros(used.shape, np.int32)
    table[own] = pages[:count]
    table = np.where(shared, table[owner], table)
    if case["padding"] == "dead_page":
        table[~used] = np.resize(pages[count:], (~used).sum())
    else:
        table[~used] = -1 if case["padding"] == "minus_one" else noise.option("past", (pool, 2**30))
    return table


def _problem(case: Case, kv_heads: int, group: int, key_dim: int) -> Problem:
    queries = Tokens.of(case.get("q_len") or [1] * case["batch"])
    return Problem(case, queries, Tokens.of(case["seq_len"]), kv_heads, group, key_dim, case["head_dim"])


def _paged(problem: Problem, contents: dict[str, Array]) -> Inputs:
    """Scatters per-token arrays into caches, and adds the arguments that address them."""
    case, keys = problem.case, problem.keys
    table = block_table(case)
    column, slot = np.divmod(keys.position, case["block_size"])
    own = column >= _shared_columns(case)[1][keys.seq]
    inputs: Inputs = {}
    for name, content in contents.items():
        inputs[name] = np.zeros((pool_size(case), case["block_size"], *content.shape[1:]), content.dtype)
        inputs[name][table[keys.seq, column][own], slot[own]] = content[own]
    inputs |= {"block_table": table, "seq_lens": keys.lengths.astype(np.int32), "scale": problem.scale}
    if "q_lens" in case.optional:
        inputs["q_lens"] = problem.queries.lengths.astype(np.int32)
    return inputs


def paged_attention_inputs(case: Case) -> Inputs:
    problem = _problem(case, case["kv_heads"], case["group"], case["head_dim"])
    q, k = queries_and_keys(problem)
    caches = {
        "k_cache": problem.store(k, case.get("k_scale", 1.0)),
        "v_cache": problem.store(values(problem), case.get("v_scale", 1.0)),
    }
    return {"q": problem.store_queries(q), **_paged(problem, caches), **sinks_and_slopes(case)}


def paged_mla_inputs(case: Case) -> Inputs:
    dim = case["head_dim"]
    problem = _problem(case, 1, case["heads"], dim + case["rope_dim"])
    q, k = queries_and_keys(problem)
    v = values(problem)
    if "v_cache" not in case.optional and not q.any():
        # The latent cache is also V. When the scores ignore it, it is free to follow the recipe for V.
        k[..., :dim] = v
    q, k = problem.store_queries(q), problem.store(k)[:, 0]
    caches = {"k_nope_cache": k[:, :dim], "k_rope_cache": k[:, dim:]}
    if "v_cache" in case.optional:
        caches["v_cache"] = problem.store(v)[:, 0]
    return {"q_nope": q[..., :dim].copy(), "q_rope": q[..., dim:].copy(), **_paged(problem, caches)}


def inputs_for(op: Op, case: Case) -> Inputs:
    return {"paged_attention": paged_attention_inputs, "paged_mla": paged_mla_inputs}[op.name](case)
