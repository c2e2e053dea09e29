"""An op with inputs and an oracle of its own, as a package would ship it. It needs only numpy."""

import numpy as np

import tilefuzz


def ragged(case, rng):
    """Ends must be sorted, which no range can say. `x` is left to tilefuzz, except in one recipe."""
    rows, segments = case["rows"], case["segments"]
    ends = np.sort(rng.integers(0, rows + 1, segments))
    if case["values"] == "even":
        ends = np.arange(1, segments + 1) * rows // segments
    if case["values"] == "same_sign":
        return {"ends": ends, "x": rng.uniform(1, 2, (rows, case["cols"]))}
    return {"ends": ends}


@tilefuzz.custom_op(
    {"x": "rows cols", "ends": tilefuzz.Tensor("segments", dtype="int32")},
    results="segments cols",
    where={"segments": range(1, 65)},
    inputs=ragged,
    recipes=["even", "ragged", "same_sign"],
)
def segment_sum(x, ends):
    """Sums the rows of x from one end to the next."""
    parts = np.split(x, ends)[:-1]
    exact = np.stack([part.sum(0) for part in parts])
    # In any order, a float32 sum of n terms is off by at most n roundings of their magnitudes' sum.
    bound = np.stack([len(part) * 2.0**-24 * np.abs(part).sum(0) for part in parts])
    return exact, bound
