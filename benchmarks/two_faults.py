"""Paged attention kernels with two faults each. A seeded draw chooses the pairs, so none was picked to suit a rule."""

import importlib
import itertools
import random

import common  # noqa: F401  (it puts the sample kernels on the path)

faulty = importlib.import_module("kernels.faulty")

# The faults that fail on every call, and that a short run finds.
FAULTS = [
    "tail_v_times_zero", "additive_mask", "merges_two_empty_splits", "padding_scores_zero", "no_max_subtraction",
    "max_starts_at_zero", "drops_lone_tail", "head_tail_dropped", "accumulator_not_rescaled", "stores_whole_vectors",
    "gqa_interleaved", "v_scale_only_for_e4m3", "softcap_before_scale", "window_one_too_wide", "lse_in_base_2",
    "assumes_consecutive_pages", "scales_q_in_place", "table_read_in_pairs",
]  # fmt: skip
NAMES = []
for pair in random.Random(0).sample(list(itertools.combinations(FAULTS, 2)), 30):
    if pair not in faulty.PAIRS and pair[::-1] not in faulty.PAIRS:
        NAMES.append("+".join(pair))
        faulty.paged_target(NAMES[-1], pair, ["window", "softcap", "k_scale", "v_scale", "lse", "splits"])
