import numpy as np
from ops import segment_sum

import tilefuzz


@tilefuzz.target(segment_sum)
def with_reduceat(x, ends):
    """The bug: for an empty segment, reduceat gives a row of x, not zeros."""
    padded = np.vstack([x.astype(np.float32), np.zeros_like(x[:1], np.float32)])
    return np.add.reduceat(padded, [0, *ends])[:-1]
