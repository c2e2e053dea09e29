"""Model-written models of public bug reports, written without sight of tilefuzz's strategies.

Padding, reductions and a loss.
"""

import numpy as np
import torch.nn.functional as F
from numpy.lib.stride_tricks import as_strided

import tilefuzz

from .labels import twins

ANY_STRIDES = ["contiguous", "misaligned", "padded_rows", "every_other", "transposed", "padded_outer", "broadcast"]


@tilefuzz.op({"x": "plane row col", "border": range(9)}, results="plane row+2*border col+2*border")
def zero_pad(x, border):
    return F.pad(x, (border,) * 4)


@twins(zero_pad, where={"dtype": "float32"})
def pad_unmasked_load(x, border, bug):
    """The border is loaded without a mask and only then replaced by zeros, so the kernel reads outside its input.

    https://github.com/tinygrad/tinygrad/pull/512
    """
    planes, rows, cols = x.shape
    shape = planes, rows + 2 * border, cols + 2 * border
    inside = np.zeros(shape[1:], bool)
    inside[border : border + rows, border : border + cols] = True
    if bug:
        corner = as_strided(x, (2,), (-border * (cols + 1) * x.itemsize,))[1:]
        loaded = as_strided(corner, shape, (rows * cols * x.itemsize, cols * x.itemsize, x.itemsize)).copy()
    else:
        loaded = np.zeros(shape, x.dtype)
        loaded[:, inside] = x.reshape(planes, -1)
    return np.where(inside, loaded, np.float32(0))


@tilefuzz.op({"x": "row col"})
def column_sum(x):
    return x.sum(0)


@twins(column_sum, where={"dtype": "float32", "row": range(1, 2**31)}, atomics=True)
def column_sum_atomics(x, bug):
    """Each block of 32 rows adds its sum to one float32 total, which rounds those sums away once it is large.

    https://github.com/NVIDIA/raft/issues/2205
    """
    blocks = np.add.reduceat(x, np.arange(0, len(x), 32))
    if bug:
        return blocks.cumsum(0)[-1].copy()
    return np.ascontiguousarray(blocks.T).sum(-1)  # pairwise


@tilefuzz.op(
    {
        "hidden": "token dim",
        "classifier": "vocab dim",
        "bias": "vocab",
        "labels": tilefuzz.Tensor("token", below="vocab"),
    }
)
def negative_label_logit(hidden, classifier, bias, labels):
    return -((hidden * classifier[labels.long()]).sum(-1) + bias[labels.long()])


@twins(negative_label_logit, atomics=True)
def label_logit_repeated_bias(hidden, classifier, bias, labels, bug):
    """The dot product is split into blocks of 256 features, and every block adds the bias to its part.

    https://github.com/apple/ml-cross-entropy/pull/53
    """
    products = hidden.astype(np.float32) * classifier[labels].astype(np.float32)
    parts = np.add.reduceat(products, np.arange(0, hidden.shape[1], 256), axis=1)
    parts[:, : None if bug else 1] += bias[labels].astype(np.float32)[:, None]
    return -parts.sum(-1)


@tilefuzz.op({"x": tilefuzz.Tensor("n", dtype="int32", low=-(2**31), high=2**31 - 1)})
def vector_max(x):
    return x.amax(0, keepdim=True)


DESIGNS = {}  # the accumulator of each compiled design, of which there is one for each length


@twins(vector_max)
def max_stale_accumulator(x, bug):
    """The accumulator is seeded when the design is configured, so each later run starts from the earlier maximum.

    https://github.com/Xilinx/mlir-aie/pull/3602
    """
    lowest = np.iinfo(np.int32).min
    best = DESIGNS.setdefault((bug, len(x)), np.full(1, lowest, np.int32))
    if not bug:
        best[0] = lowest
    best[0] = max(best[0], x.max())
    return best.copy()


@tilefuzz.op({"x": "row col"})
def flat_argmax(x):
    return x.argmax()


@twins(flat_argmax, where={"strides": ANY_STRIDES})
def argmax_inner_index(x, bug):
    """Where strides keep the two loops of the reduction from merging, only the inner loop's index is recorded.

    https://github.com/pytorch/pytorch/pull/113168
    """
    rows, cols = x.shape
    merged = rows == 1 or cols == 1 or x.strides[0] == cols * x.strides[1]
    inner_size = x.size if merged else cols
    outer, inner = divmod(int(x.astype(np.float32).argmax()), inner_size)
    return np.array(inner if bug else outer * inner_size + inner, np.int64)
