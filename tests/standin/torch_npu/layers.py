"""The small ops between a transformer's products. Each computes in float64 and rounds once."""

import torch

from .limits import FLOATS, HALVES, require, require_between, require_in, require_nonempty, require_tensor


def add_rms_norm(x1, x2, gamma, epsilon):
    """The wheel does not document this op, so the limits are those of npu_add_rms_norm_cast."""
    rows, cols = require_tensor("x1", x1, HALVES, ["rows", "cols"])
    require_tensor("x2", x2, [x1.dtype], [rows, cols])
    require_tensor("gamma", gamma, [x1.dtype], [cols])
    require_nonempty(x1=x1)
    total = x1.double() + x2.double()
    rstd = (total.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (total * rstd * gamma.double()).to(x1.dtype), rstd.float(), total.to(x1.dtype)


def swiglu(self, dim):
    require_between("the number of axes of self", self.dim(), 1, 8)
    require_tensor("self", self, FLOATS, self.shape)
    require_between("dim", dim, -self.dim(), self.dim() - 1)
    require(self.shape[dim] % 2 == 0, f"axis {dim} of self must be even, got {self.shape[dim]}")
    gate, up = self.double().chunk(2, dim)
    return (gate * gate.sigmoid() * up).to(self.dtype)


def rotary_mul(self, r1, r2, rotary_mode):
    require_in("rotary_mode", rotary_mode, ("half", "interleave"))
    *outer, d = require_tensor("self", self, FLOATS, ["B or S", "B, N or S", "N or S", "D"])
    require(d < 896 and d % 2 == 0, f"D must be even and below 896, got {d}")
    require_tensor("r1", r1, [self.dtype], ["B or S", "B, N or S", "N or S", d])
    require_tensor("r2", r2, [self.dtype], r1.shape)
    # The op is not told the layout, so a call is in order if it is under any of them.
    require(
        any(_rotary_fits(axes, outer, r1.shape[:3], rotary_mode) for axes in ("BNS", "BSN", "SBN")),
        f"no layout allows self of shape {tuple(self.shape)} with r1 of {tuple(r1.shape)} in {rotary_mode} mode",
    )
    require((r1.abs() <= 1).all() and (r2.abs() <= 1).all(), "r1 and r2 must lie in [-1, 1]")
    x = self.double()
    if rotary_mode == "half":
        turned = torch.cat([-x[..., d // 2 :], x[..., : d // 2]], -1)
    else:
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return (r1.double() * x + r2.double() * turned).to(self.dtype)


def _rotary_fits(axes, sizes, table_sizes, mode):
    x, table = dict(zip(axes, sizes, strict=True)), dict(zip(axes, table_sizes, strict=True))
    if mode == "half":
        small, allowed = max(x["B"], x["N"]) < 1000, [(1, 1), (x["B"], 1), (x["B"], x["N"])]
    else:
        small, allowed = x["B"] * x["N"] < 1000, [(1, 1)]
    return small and table["S"] == x["S"] and (table["B"], table["N"]) in allowed


def moe_gating_top_k_softmax(x, k):
    rows, experts = require_tensor("x", x, FLOATS, ["rows", "experts"])
    require_between("k", k, 1, min(experts, 1024))
    weights, ids = x.double().softmax(-1).topk(k)
    # The documentation does not say how row_idx is numbered, and no target reads it.
    return weights.to(x.dtype), ids.int(), torch.full((rows, k), -1, dtype=torch.int32)


def gelu(self, approximate):
    require_in("approximate", approximate, ("none", "tanh"))
    return torch.nn.functional.gelu(self, approximate=approximate)
