"""Model-written faults in a backward pass, each with a sound twin. Every forward pass is correct."""

from functools import partial, wraps

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import tilefuzz

TILE = 64
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
RNG = torch.Generator().manual_seed(0)


class Kernel(torch.autograd.Function):
    """Run a body that returns (result, backward function) in float32, and cast what it returns."""

    @staticmethod
    def forward(ctx, body, *args):
        ctx.dtypes = [a.dtype if torch.is_tensor(a) and a.is_floating_point() else None for a in args]
        out, ctx.gradients = body(*(a.detach().float() if t else a for a, t in zip(args, ctx.dtypes, strict=True)))
        return out.to(ctx.dtypes[0], copy=True)

    @staticmethod
    def backward(ctx, dy):
        return None, *(g.to(t) if t else None for g, t in zip(ctx.gradients(dy.float()), ctx.dtypes, strict=True))


def differentiable(body):
    @wraps(body)
    def kernel(*args, bug):
        return Kernel.apply(partial(body, bug=bug), *args)

    return kernel


def flash(q, k, v, causal, fault):
    assert k.shape == v.shape and q.shape[::3] == k.shape[::3] and q.shape[1] % k.shape[1] == 0 and k.numel()
    group, keys, scale = q.shape[1] // k.shape[1], k.shape[2], q.shape[3] ** -0.5
    k, v = (F.pad(t.repeat_interleave(group, 1), (0, 0, 0, -keys % TILE)) for t in (k, v))
    row, col = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
    future = (col > row) & causal
    scores = (q * scale) @ k.mT
    live = scores.masked_fill(future | (col >= keys), -torch.inf)
    top = live.amax(-1, keepdim=True)
    log_sum = (live - top).exp().sum(-1, keepdim=True).log()  # The lse is saved in two parts, to stay accurate.
    out = (live - top - log_sum).exp() @ v

    def backward(do):
        hidden = ((col % TILE > row) | (col // TILE > row // TILE)) if fault == "diagonal" else future
        if fault != "padding":
            hidden = hidden | (col >= keys)
        p = (scores - top - log_sum).masked_fill(hidden, -torch.inf).exp()
        ds = p * (do @ v.mT - (do * out).sum(-1, keepdim=True)) * scale
        dk, dv = (t[:, :, :keys].unflatten(1, (-1, group)) for t in (ds.mT @ q, p.mT @ do))
        return ds @ k, *(t[:, :, -1] if fault == "heads" else t.sum(2) for t in (dk, dv))

    return out, backward


@differentiable
def attention_diagonal(q, k, v, bug):
    """The causal mask takes the key's index within its tile, so later diagonal tiles see the future."""
    return flash(q, k, v, True, bug and "diagonal")


@differentiable
def attention_gqa(q, k, v, bug):
    """The query heads of a group overwrite each other's dk and dv."""
    return flash(q, k, v, False, bug and "heads")


@differentiable
def attention_padding(q, k, v, bug):
    """Padded keys score 0, so exp(-lse) overflows on a row of very negative scores."""
    return flash(q, k, v, False, bug and "padding")


def norm(x, w, eps, centre, fault):
    assert x.ndim == 2 and w.shape == x.shape[1:] and len(w)
    x = x - x[:, :1] if centre else x
    x = x - x.mean(1, keepdim=True) if centre else x
    unit = x.abs().amax(1, keepdim=True).clamp(min=1)
    square = (x / unit).square().mean(1, keepdim=True)
    rstd = (square + eps / unit / unit).rsqrt() / unit
    normed = x * rstd

    def backward(dy):
        g = dy * w
        dx = g - normed * (g * normed).mean(1, keepdim=True)
        if centre:
            dx -= g.sum(1, keepdim=True) / (triton.next_power_of_2(len(w)) if fault == "width" else len(w))
        rows = max(len(x) // TILE, 1) * TILE if fault == "tail" else len(x)
        return dx * (square.rsqrt() / unit if fault == "eps" else rstd), (dy * normed)[:rows].sum(0), None

    return normed * w, backward


@differentiable
def rms_norm_tail(x, w, eps, bug):
    """The weight gradient drops the rows after the last full tile."""
    return norm(x, w, eps, False, bug and "tail")


@differentiable
def rms_norm_eps(x, w, eps, bug):
    """The backward pass recomputes the inverse RMS without epsilon."""
    return norm(x, w, eps, False, bug and "eps")


@differentiable
def layer_norm_width(x, w, eps, bug):
    """The mean of the cotangent is divided by the width rounded up to a power of two."""
    return norm(x, w, eps, True, bug and "width")


@differentiable
def linear_accumulator(x, w, bug):
    """The weight gradient is accumulated in bfloat16, one tile of 16 rows at a time."""

    def backward(dy):
        dw = torch.zeros_like(w, dtype=BF16 if bug else F32)
        for start in range(0, len(x), 16):
            dw += dy[start : start + 16].T @ x[start : start + 16]
        return dy @ w, dw

    return x @ w.T, backward


@differentiable
def quadratic_form(x, a, bug):
    """The gradient of x A x is taken as 2 x A, which holds only for a symmetric A."""
    assert a.shape == (x.shape[1], x.shape[1])
    return (x @ a * x).sum(1), lambda dy: (dy[:, None] * (x @ (a + (a if bug else a.T))), x.T @ (dy[:, None] * x))


def cross_entropy(logits, labels, fault):
    live = labels != -100
    assert labels.shape == logits.shape[:1] and live.any()
    log_p, safe = logits.log_softmax(1), labels * live

    def backward(dy):
        d = (log_p.exp() - F.one_hot(safe, logits.shape[1])) * live[:, None]
        return d * (1 if fault == "cotangent" else dy) / (len(labels) if fault == "count" else live.sum()), None

    return -(log_p.gather(1, safe[:, None])[live] / live.sum()).sum(), backward


@differentiable
def cross_entropy_count(logits, labels, bug):
    """The gradient's denominator counts the ignored labels."""
    return cross_entropy(logits, labels, bug and "count")


@differentiable
def cross_entropy_cotangent(logits, labels, bug):
    """The cotangent of the loss is assumed to be 1."""
    return cross_entropy(logits, labels, bug and "cotangent")


@differentiable
def swiglu_overflow(gate, up, bug):
    """The sigmoid is recomputed as exp(x) / (1 + exp(x)), which is NaN above 88.7."""
    assert gate.shape == up.shape
    s = gate.exp() / (1 + gate.exp()) if bug else gate.sigmoid()
    return F.silu(gate) * up, lambda dy: (s * (1 + gate * (-gate).sigmoid()) * dy * up, gate * s * dy)


@differentiable
def embedding_duplicates(table, ids, bug):
    """Rows of the table's gradient are stored instead of added, so a repeated index counts once."""
    return table[ids], lambda dy: (torch.zeros_like(table).index_put_((ids,), dy, accumulate=not bug), None)


def rotate(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), -1)


@differentiable
def rope_halves(x, cos, sin, bug):
    """The cotangent is rotated before it meets the sine, which holds only if the table's halves are equal."""
    assert cos.shape == sin.shape == x.shape[1:] and x.shape[2] % 2 == 0

    def backward(dy):
        return dy * cos - (rotate(dy) * sin if bug else rotate(dy * sin)), (dy * x).sum(0), (dy * rotate(x)).sum(0)

    return x * cos + rotate(x) * sin, backward


@triton.jit
def softmax_backward(y_ptr, dy_ptr, dx_ptr, n, row_stride, col_stride, BLOCK: tl.constexpr):
    row, col = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK).to(tl.int64)
    y = tl.load(y_ptr + row * n + col, mask=col < n, other=0.0)
    dy = tl.load(dy_ptr + row * row_stride + col * col_stride, mask=col < n, other=0.0)
    tl.store(dx_ptr + row * n + col, y * (dy - tl.sum(y * dy, 0)), mask=col < n)


@differentiable
def triton_softmax_stride(x, bug):
    """The cotangent is read as if it were contiguous."""
    assert x.ndim == 2 and 0 < x.shape[1] <= 2**20
    y, n = x.softmax(1).contiguous(), x.shape[1]

    def backward(dy):
        dx, strides = torch.empty_like(y), (n, 1) if bug else dy.stride()
        softmax_backward[(len(y),)](y, dy, dx, n, *strides, BLOCK=triton.next_power_of_2(n))
        return (dx,)

    return y, backward


@triton.jit
def gelu_backward(x_ptr, dy_ptr, dx_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x, dy = tl.load(x_ptr + i, mask=i < n, other=0.0), tl.load(dy_ptr + i, mask=i < n, other=0.0)
    slope = 0.5 * (1 + tl.erf(x * 0.7071067811865476)) + x * tl.exp(-0.5 * x * x) * 0.3989422804014327
    tl.store(dx_ptr + i, dy * slope, mask=i < n)


@differentiable
def triton_gelu_grid(x, bug):
    """The grid is rounded down, so the elements after the last full block get no gradient."""

    def backward(dy):
        dx, n = x.new_zeros(x.shape), x.numel()
        blocks = max(n // 1024 if bug else triton.cdiv(n, 1024), 1)
        gelu_backward[(blocks,)](x.contiguous(), dy.contiguous(), dx, n, BLOCK=1024)
        return (dx,)

    return x * (0.5 * torch.erfc(-x * 0.5**0.5)), backward


def attention_reference(q, k, v, causal=False):
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for t in (k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


def randn(dtype, *shapes):
    return tuple(torch.randn(shape, generator=RNG).to(dtype) for shape in shapes)


QKV, ROWS = [(2, 4, 64, 32)] * 3, [(128, 256), (256,)]
X, A, ANGLES = randn(F32, (16, 32), (32, 32), (16, 16))
IDS, ANGLES = torch.randperm(128, generator=RNG)[:32], ANGLES.repeat(1, 2)
LABELS = IDS.masked_fill(torch.arange(32) % 8 == 7, -100)

for kernel, reference, example in [
    (attention_diagonal, partial(attention_reference, causal=True), randn(F16, *QKV)),
    (attention_gqa, attention_reference, randn(BF16, *QKV)),
    (attention_padding, attention_reference, randn(F32, *QKV)),
    (rms_norm_tail, lambda x, w, eps: F.rms_norm(x, w.shape, w, eps), (*randn(BF16, *ROWS), 1e-6)),
    (rms_norm_eps, lambda x, w, eps: F.rms_norm(x, w.shape, w, eps), (*randn(F32, *ROWS), 1e-6)),
    (layer_norm_width, lambda x, w, eps: F.layer_norm(x, w.shape, w, None, eps), (*randn(F16, *ROWS), 1e-5)),
    (linear_accumulator, lambda x, w: x @ w.T, randn(BF16, (16, 64), (32, 64))),
    (quadratic_form, lambda x, a: (x @ a * x).sum(1), (X, A + A.T)),
    (cross_entropy_count, lambda x, labels: F.cross_entropy(x, labels), (*randn(F32, (32, 128)), IDS)),
    (cross_entropy_cotangent, lambda x, labels: F.cross_entropy(x, labels), (*randn(BF16, (32, 128)), LABELS)),
    (swiglu_overflow, lambda gate, up: F.silu(gate) * up, randn(F16, (16, 128), (16, 128))),
    (embedding_duplicates, lambda table, ids: F.embedding(ids, table), (*randn(BF16, (128, 64)), IDS)),
    (rope_halves, lambda x, c, s: x * c + rotate(x) * s, (*randn(F32, (4, 16, 32)), ANGLES.cos(), ANGLES.sin())),
    (triton_softmax_stride, lambda x: x.softmax(-1), randn(F32, (8, 64))),
    (triton_gelu_grid, lambda x: F.gelu(x), randn(F16, (16, 128))),
]:
    for bug in (True, False):
        name = ("bad_" if bug else "good_") + kernel.__name__
        tilefuzz.from_example(partial(kernel, bug=bug), reference, example, backward=True, name=name)
