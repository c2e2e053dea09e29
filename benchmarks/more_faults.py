"""Further kernels for `ablation.py`, with faults of sorts that the samples lack. Model-written."""

import importlib
import itertools
import random

import common  # noqa: F401  (it puts the sample kernels on the path)

import tilefuzz

faulty, in_process = map(importlib.import_module, ("kernels.faulty", "in_process"))

# The faults that fail on every call, and that a short run finds.
FAULTS = [
    "tail_v_times_zero", "additive_mask", "merges_two_empty_splits", "padding_scores_zero", "no_max_subtraction",
    "max_starts_at_zero", "drops_lone_tail", "head_tail_dropped", "accumulator_not_rescaled", "stores_whole_vectors",
    "gqa_interleaved", "v_scale_only_for_e4m3", "softcap_before_scale", "window_one_too_wide", "lse_in_base_2",
    "assumes_consecutive_pages", "scales_q_in_place", "table_read_in_pairs",
]  # fmt: skip
SOFTMAX_FAULTS = {
    "limit_on_elements": "if rows * cols > 300: y[-1] = 0",
    "limit_on_tiles": "if rows * -(-cols // 32) > 24: y[-1] = 0",
    "loop_stops_early": "y = np.pad(softmax(x[:, :-1]), ((0, 0), (0, 1)))",
}
NAMES = list(SOFTMAX_FAULTS)
for name, body in SOFTMAX_FAULTS.items():
    tilefuzz.target("softmax", name=name, where=in_process.SMALL)(in_process.faulty_softmax(body))
# A seeded draw chooses the pairs, so none was picked to suit a rule.
for pair in random.Random(0).sample(list(itertools.combinations(FAULTS, 2)), 30):
    if pair not in faulty.PAIRS and pair[::-1] not in faulty.PAIRS:
        NAMES.append("+".join(pair))
        faulty.paged_target(NAMES[-1], pair, ["window", "softcap", "k_scale", "v_scale", "lse", "splits"])
