"""An op with inputs and an oracle of its own, as a package would ship it. It needs only numpy."""

import numpy as np

import tilefuzz


def sorted_ends(case, rng):
    """No range can say that ends are sorted. `x` is left to tilefuzz."""
    rows, segments = case["rows"], case["segments"]
    if case["values"] == "one_long_segment":
        return {"ends": np.full(segments, rows)}
    return {"ends": np.sort(rng.integers(0, rows + 1, segments))}


@tilefuzz.custom_op(
    {"x": "rows cols", "ends": tilefuzz.Tensor("segments", dtype="int32")},
    results="segments cols",
    where={"segments": range(1, 65)},
    inputs=sorted_ends,
    recipes=["one_long_segment"],
)
def segment_sum(x, ends):
    """Sums the rows of x from one end to the next."""
    parts = np.split(x, ends)[:-1]
    exact = np.stack([part.sum(0) for part in parts])
    # In any order, a float32 sum of n terms is off by at most n roundings of their magnitudes' sum.
    bound = np.stack([len(part) * 2.0**-24 * np.abs(part).sum(0) for part in parts])
    return exact, bound
