"""The bound that is derived from a plain PyTorch reference, through `assert_correct`."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tilefuzz
from tilefuzz import Tensor, oracles, strategies
from tilefuzz.oracles.tracing.reference import Reference, Trace
from traced import some_inputs

X, XY, NORM = {"x": "m n"}, {"x": "m n", "y": "m n"}, {"x": "m n", "w": "n"}
QKV = {"q": "h s d", "k": "h t d", "v": "h t d"}


def interleaved_rope(x):
    half = x.shape[-1] // 2
    angles = torch.outer(torch.arange(len(x), dtype=torch.float32), 10000 ** (-torch.arange(half) / half))
    out = torch.empty_like(x)
    out[:, ::2] = x[:, ::2] * angles.cos() - x[:, 1::2] * angles.sin()
    out[:, 1::2] = x[:, 1::2] * angles.cos() + x[:, ::2] * angles.sin()
    return out


def manual_attention(q, k, v):
    scores = torch.einsum("hsd,htd->hst", q, k) / math.sqrt(q.shape[-1])
    scores.masked_fill_(torch.ones(scores.shape[1:], dtype=torch.bool).triu(1), -math.inf)
    weights = (scores - scores.max(-1, keepdim=True).values).exp()
    return weights @ v / weights.sum(-1, keepdim=True)


def scan(x, y):
    state, steps = torch.zeros_like(x[0]), []
    for row, gate in zip(x[:40], y, strict=False):
        state = state * gate.sigmoid() + row
        steps.append(state)
    return torch.stack(steps)


def quantise(x):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-6) / 127
    return (x / scale).round().clamp(-127, 127).to(torch.int8), scale


def add_then_norm(x, y):
    x = x + y
    return {"normed": F.rms_norm(x, x.shape[1:], eps=1e-5), "residual": x}


def experts(x, w, to):
    out = torch.zeros_like(x)
    for number, weight in enumerate(w):
        (rows,) = torch.where(to == number)
        out.index_add_(0, rows, x[rows] @ weight, alpha=0.5)
    return out


def lengths_masked(x, lengths):
    return torch.where(torch.arange(x.shape[1]) < lengths[:, None], x, -math.inf).softmax(-1)


REFERENCES = {
    **{
        each.__name__: (X, lambda x, each=each: each(x))
        for each in (
            F.gelu, F.silu, F.mish, F.softplus, F.elu, F.relu, F.leaky_relu, F.hardswish, F.hardtanh, F.logsigmoid,
            F.softsign, F.normalize, torch.tanh, torch.erf, torch.sin, torch.cos, torch.floor, torch.square, torch.tan,
        )
    },
    **{
        each.__name__: ({"x": Tensor("m n", positive=True)}, lambda x, each=each: each(x))
        for each in (torch.log, torch.log2, torch.log1p, torch.sqrt, torch.rsqrt, torch.reciprocal)
    },
    **{
        name: (X, lambda x, name=name: getattr(torch, name)(x, -1))
        for name in ("softmax", "log_softmax", "logsumexp", "sum", "mean", "cumsum", "logcumsumexp", "amax")
    },
    "gelu_tanh": (X, lambda x: F.gelu(x, approximate="tanh")),
    "std": ({"x": "m n+1"}, lambda x: x.std(-1)),
    "l2": (X, lambda x: x.norm(dim=0)),
    "power": ({"x": Tensor("m n", low=0.5, high=4), "p": [2, 3, -1, 0.5, 1.7]}, lambda x, p: x**p),
    "powers": (X, lambda x: x ** (torch.arange(x.shape[1]) % 4)),
    "decay": ({"x": Tensor("m n", low=0.9, high=1.1)}, lambda x: x.cumprod(-1)),
    **{
        name: ({"x": Tensor("m n", low=low, high=high)}, lambda x, name=name: getattr(x, name)())
        for name, low, high in (
            ("asin", -1, 1), ("acos", -1, 1), ("atanh", -1, 1), ("erfinv", -1, 1), ("acosh", 1, 99), ("i0", -9, 9),
        )
    },
    "ifftshift": ({"x": "m n"}, lambda x: torch.fft.ifftshift(x)),
    "sinh": ({"x": Tensor("m n", low=-9, high=9)}, lambda x: x.sinh()),
    "fake_quantise": (X, lambda x: x.clamp(-400, 400).to(torch.float8_e4m3fn).float()),
    "experts": ({"x": "m k", "w": "3 k k", "to": Tensor("m", low=0, high=1, dtype="int64")}, experts),
    "top_values": (X, lambda x: x.topk(min(3, x.shape[1])).values),
    "copysign": (XY, lambda x, y: x.copysign(y)),
    "lerp": (XY, lambda x, y: torch.lerp(x, y, 0.3)),
    "threshold": (XY, lambda x, y: torch.where(x * y > 0.3, x, y)),
    "loss": (XY, lambda x, y: F.mse_loss(x, y)),
    "layer_norm": (NORM | {"b": "n"}, lambda x, w, b: F.layer_norm(x, w.shape, w, b)),
    "group_norm": ({"x": "m 4 n"}, lambda x: F.group_norm(x, 2)),
    "gated_norm": (XY | NORM, lambda x, y, w: F.rms_norm(x * F.silu(y), w.shape, w, 1e-6)),
    "linear": ({"x": "b m k", "w": "n k", "bias": "n"}, lambda x, w, bias: F.linear(x, w, bias)),
    "vector": ({"x": "k", "w": "k n"}, lambda x, w: x @ w),
    "convolution": ({"x": "b c n", "w": "c 1 3"}, lambda x, w: F.conv1d(F.pad(x, (2, 0)), w, groups=len(w))),
    "max_pool": ({"x": "b c n+1"}, lambda x: F.max_pool1d(x, 2, 1)),
    "average_pool": ({"x": "b c h w"}, lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)),
    "transposed_convolution": ({"x": "b c n", "w": "c o 3"}, lambda x, w: F.conv_transpose1d(x, w, stride=2)),
    "batch_norm": ({"x": "b+1 c n"}, lambda x: F.batch_norm(x, None, None, training=True)),
    "indices_in_numpy": (
        X | {"rows": Tensor("k", below="m")}, lambda x, rows: x[torch.from_numpy(rows.cpu().numpy()).long()],
    ),
    "shaped_like_a_result": (X, lambda x: F.normalize(x.tanh()).flatten().view_as(x.exp())),
    "scalar_argument": (X | {"scale": ""}, lambda x, scale: x * scale),
    "sdpa": (QKV, lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True)),
    "manual_attention": (QKV, manual_attention),
    "rope": ({"x": "s 2*half"}, interleaved_rope),
    "scan": (XY, scan),
    "quantise": (X, quantise),
    "add_then_norm": (XY, add_then_norm),
    "embedding": ({"table": "v n", "ids": Tensor("m", below="v")}, lambda table, ids: F.embedding(ids, table)),
    "cross_entropy": (
        X | {"labels": Tensor("m", below="n", dtype="int64")}, lambda x, labels: F.cross_entropy(x, labels),
    ),
    "scatter": (
        X | {"to": Tensor("m", below="m", dtype="int64")}, lambda x, to: torch.zeros_like(x).index_add_(0, to, x),
    ),
    "lengths": (X | {"lengths": Tensor("m", low=1, high="n")}, lengths_masked),
    "mask": (X | {"keep": Tensor("m n", dtype="bool")}, lambda x, keep: x * keep),
    "dequantise": (
        {"x": "m k", "w": Tensor("k n", dtype="int8"), "scale": Tensor("n", dtype="float32", positive=True)},
        lambda x, w, scale: x.float() @ (w.float() * scale),
    ),
}  # fmt: skip


def in_float32(reference, inputs):
    def widened(array):
        return torch.from_numpy(array.astype(np.float32) if array.dtype.kind not in "ib" else array.copy())

    return reference(**{name: widened(each) if isinstance(each, np.ndarray) else each for name, each in inputs.items()})


def changed(result, change):
    if isinstance(result, dict):
        return {name: change(each) for name, each in result.items()}
    return tuple(map(change, result)) if isinstance(result, tuple) else change(result)


@pytest.mark.parametrize("name", REFERENCES)
def test_torch_in_float32_passes_and_an_error_of_five_percent_does_not(name, count=24):
    arguments, reference = REFERENCES[name]
    op, caught = tilefuzz.op(arguments)(reference), 0
    for inputs in some_inputs(op, count):
        dtype = getattr(torch, next(iter(inputs.values())).dtype.name)
        result = in_float32(reference, inputs)
        oracles.assert_correct(op, inputs, changed(result, lambda x: x if name == "quantise" else x.to(dtype)))  # noqa: B023
        try:
            oracles.assert_correct(op, inputs, changed(result, lambda x: (x * 1.05).to(x.dtype)))
        except AssertionError:
            caught += 1
    assert caught >= count - 4  # on a few inputs the result is all zeros, or too small for its dtype to show 5%


def test_the_truth_is_in_float64_and_a_cast_in_the_reference_is_a_permitted_rounding():
    @tilefuzz.op(XY)
    def plain(x, y):
        return x.float() * y.float() - 1

    @tilefuzz.op(XY)
    def cast(x, y):
        return (x.float() * y.float()).to(x.dtype) - 1

    x = torch.tensor([[1 + 2.0**-7]]).bfloat16()
    inputs = {"x": x, "y": 2 - x}
    exact, rounded = torch.tensor([[-(2.0**-14)]]), torch.zeros(1, 1)
    for op, result in [(plain, exact), (cast, exact), (cast, rounded)]:
        oracles.assert_correct(op, inputs, result)
    with pytest.raises(AssertionError, match=r"expected -6.104e-05"):
        oracles.assert_correct(plain, inputs, rounded)
    oracles.assert_correct(plain, inputs, rounded, precision=tilefuzz.Precision(operands="input"))


def test_an_index_that_the_reference_uses_must_not_be_a_tie():
    op = tilefuzz.op(XY)(lambda x, y: y.gather(1, x.topk(1).indices))
    y = torch.tensor([[5.0, 7.0]])
    oracles.assert_correct(op, {"x": torch.tensor([[1.0, 2.0]]), "y": y}, y[:, 1:])
    with pytest.raises(tilefuzz.UsageError, match="a tie or rounding decides an index"):
        oracles.assert_correct(op, {"x": torch.tensor([[2.0, 2.0]]), "y": y}, y[:, 1:])


def test_copysign_may_read_the_sign_of_zero():
    op = tilefuzz.op(XY)(lambda x, y: x.copysign(y))
    inputs = {"x": torch.tensor([[2.0, 2.0]]), "y": torch.tensor([[-0.0, 0.0]])}
    oracles.assert_correct(op, inputs, torch.tensor([[-2.0, 2.0]]))
    with pytest.raises(AssertionError):
        oracles.assert_correct(op, inputs | {"y": torch.tensor([[-1.0, 1.0]])}, torch.tensor([[2.0, 2.0]]))


def test_a_range_without_an_integer_is_refused():
    with pytest.raises(tilefuzz.UsageError, match="no value fits"):
        Tensor("n", dtype="int32", low=7.2, high=7.5)


def cast_then_norm(x, y):
    total = x.float() + y.float()
    return F.rms_norm(total, x.shape[1:], eps=1e-5).to(x.dtype), total.to(x.dtype)


@pytest.mark.parametrize(
    ("arguments", "reference", "kernel"),
    [
        (XY, add_then_norm, lambda x, y: (F.rms_norm(x + y, (4,), eps=1e-5), x + y)),
        (XY, cast_then_norm, lambda x, y: (F.rms_norm(x + y, (4,), eps=1e-5), x + y)),
        ({"x": "m 4", "y": "m 4"}, lambda x, y: F.silu(x[:, :2]) * x[:, 2:], lambda x, y: F.silu(x[:, :2]) * x[:, 2:]),
        (X | {"y": Tensor("m n", dtype="float32")}, lambda x, y: x.tanh() * y, lambda x, y: (x.tanh() * y).bfloat16()),
    ],
)
def test_the_roundings_of_mainstream_kernels_pass(arguments, reference, kernel):
    x, y = torch.randn(2, 256, 4, generator=torch.Generator().manual_seed(0)).bfloat16()
    oracles.assert_correct(tilefuzz.op(arguments)(reference), {"x": x, "y": y}, kernel(x, y))


@pytest.mark.parametrize(
    ("reference", "kernel"),
    [
        (lambda x: x.to(torch.float8_e4m3fn).to(x.dtype), lambda x: x),
        (quantise, lambda x: (quantise(x.float())[0], quantise(x.float())[1].bfloat16())),
        (lambda x: F.scaled_dot_product_attention(x, x, x, x[:, :1] > 9), lambda x: x * math.nan),
        (lambda x: (x * 0 - 128).round().to(torch.int8), lambda x: (x * 0 - 127).to(torch.int8)),
    ],
    ids=["not quantised", "a float32 result in 16 bits", "NaN for a query without keys", "-127"],
)
def test_what_the_reference_pins_down_is_required(reference, kernel):
    x = torch.randn(8, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    with pytest.raises(AssertionError):
        oracles.assert_correct(tilefuzz.op(X)(reference), {"x": x}, kernel(x))


@pytest.mark.parametrize(
    ("reference", "phrase"),
    [
        (lambda x: torch.fft.fft(x).real, "cannot bound aten.fft_fft"),
        (lambda x: torch.linalg.svdvals(x), "cannot bound aten.linalg_svdvals"),
        (lambda x: x.lgamma(), "cannot bound aten.lgamma"),
        (lambda x: x + torch.rand_like(x), "aten.rand_like.*random"),
        (lambda x: F.dropout(x, 0.5), "aten.dropout.*random"),
        (lambda x: x / x.sum().item(), "Tensor.item"),
        (lambda x: torch.from_numpy(np.exp(x.numpy())), "Tensor.numpy"),
        (lambda x: None, "must return a tensor"),
        (lambda x: x.view(7, 11, 13), "the reference raised RuntimeError.*where"),
    ],
)
def test_what_cannot_be_bounded_is_named(reference, phrase):
    with pytest.raises(tilefuzz.UsageError, match=phrase):
        strategies.cases(tilefuzz.op(X)(reference))


@pytest.mark.parametrize(
    ("arguments", "options", "phrase"),
    [
        ({"y": "m n"}, {}, "unknown parameter of the function 'y'"),
        ({}, {}, "x is not described"),
        ({"x": "m n^2"}, {}, "up to 8 axes"),
        ({"x": []}, {}, "x has no values"),
        ({"x": [1.0]}, {}, "at least one tensor"),
        ({"x": "m seed"}, {}, "field named seed"),
        (X, {"where": {"nn": 3}}, "Did you mean 'n'"),
        (X, {"results": {"a": "m", "b": "m"}}, "the reference returns 1"),
        (X, {"results": "m"}, r"it has \[m n\]"),
        (X, {"results": "n m"}, r"it has \[m n\]"),
        (X, {"recipes": ["a"]}, "`inputs` function"),
        (X, {"inputs": lambda case, rng: {"x": np.ones(3)}}, r"shape \(3,\), but \[m n\]"),
    ],
)
def test_a_bad_declaration_is_explained(arguments, options, phrase):
    with pytest.raises(tilefuzz.UsageError, match=phrase):
        strategies.cases(tilefuzz.op(arguments, **options)(lambda x: x + 1))


@pytest.mark.parametrize("sizes", [[1], [2, 3], [5000]])
def test_an_axis_may_have_only_tiny_or_only_large_sizes(sizes):
    op = tilefuzz.op(X, where={"n": sizes})(lambda x: x.sum(0))
    assert {inputs["x"].shape[1] for inputs in some_inputs(op, 20)} == set(sizes)


def test_restricted_inputs_stay_in_range_and_reach_its_ends():
    arguments = {
        "p": Tensor("m n", low=0.1, high=0.9), "s": Tensor("n", positive=True), "ids": Tensor("m", below="n"),
        "counts": Tensor("m", low=-3, high=4, dtype="int64"), "k": range(-2, 50),
    }  # fmt: skip
    seen = list(some_inputs(tilefuzz.op(arguments)(lambda p, s, ids, counts, k: p * s), 300))
    for inputs in seen:
        p, s = (inputs[name].astype(float) for name in "ps")
        assert 0.1 <= p.min() <= p.max() <= 0.9 and 0 < s.min() <= s.max() < np.inf and -2 <= inputs["k"] < 50
        assert 0 <= inputs["ids"].min() <= inputs["ids"].max() < len(s)
    assert {int(each) for inputs in seen for each in inputs["counts"]} == set(range(-3, 5))
    assert any(inputs["ids"].max() == len(inputs["s"]) - 1 > 20 for inputs in seen)


def test_a_sum_of_products_may_start_from_its_bias():
    @tilefuzz.op({"x": "m k", "w": "k n", "bias": "n"})
    def linear_from_bias(x, w, bias):
        return torch.addmm(bias, x, w)

    # Each product is just under half a unit in the bias's last place, so an accumulator that holds the bias loses it.
    x, w, bias = np.full((1, 64), 0.99 * 2.0**-24, np.float32), np.ones((64, 1), np.float32), np.ones(1, np.float32)
    total = bias[None]
    for term in x[0]:
        total = total + term
    assert total == 1
    tilefuzz.oracles.assert_correct(linear_from_bias, {"x": x, "w": w, "bias": bias}, total)
    with pytest.raises(AssertionError):
        tilefuzz.oracles.assert_correct(linear_from_bias, {"x": x, "w": w, "bias": bias}, total * np.float32(1.0001))


def test_a_scalar_may_be_rounded_to_float32_before_it_is_taken_from_one():
    @tilefuzz.op({"x": "n", "beta": [0.999]})
    def moment(x, beta):
        return x * (1 - beta)

    inputs = {"x": np.arange(1, 9, dtype=np.float32), "beta": 0.999}
    for share in (np.float32(1 - 0.999), 1 - np.float32(0.999)):
        tilefuzz.oracles.assert_correct(moment, inputs, inputs["x"] * share)
    with pytest.raises(AssertionError):
        tilefuzz.oracles.assert_correct(moment, inputs, inputs["x"] * np.float32(0.00100005))


def test_the_last_decay_of_a_recurrence_is_live_though_the_state_is_dropped():
    def recurrence(x, decay, spare):
        state, rows = 0, []
        for row, row_decay in zip(x, decay, strict=True):
            rows.append(state + row)
            state = rows[-1] * row_decay.exp()
        return torch.stack(rows) + spare.exp()[0]

    trace = Trace(
        Reference(recurrence, "torch"), {name: np.ones((3, 2), np.float32) for name in ("x", "decay", "spare")}
    )
    dead = trace.dead_memory([result for _, result in trace.returned])
    assert {name: mask.all(1).tolist() for name, mask in dead.items()} == {"spare": [False, True, True]}
