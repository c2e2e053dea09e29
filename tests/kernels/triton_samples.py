"""Model-written Triton kernels: sound ones that lean on what the interpreter gets wrong, and faulty ones."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda.libdevice import exp as cuda_exp

import tilefuzz

SMALL = {"rows": range(1, 4), "cols": range(1, 100)}
FLOAT8S = ["float8_e4m3fn", "float8_e5m2"]


def target(op, where=None, **options):
    return tilefuzz.target(op, framework="triton", where=SMALL | (where or {}), **options)


@triton.autotune([triton.Config({"TILE": 64}), triton.Config({"TILE": 32})], key=["n"])
@triton.jit
def pointwise(x, y, out, n, OP: tl.constexpr, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    a, b = tl.load(x + at, mask=at < n), tl.load(y + at, mask=at < n)
    if OP == "multiply":
        a = a * b
    elif OP == "maximum":
        a = tl.where(a > b, a, tl.maximum(a, b))
    elif OP == "tanh":
        a = libdevice.tanh(a.to(tl.float32))
    elif OP == "exp":
        a = cuda_exp(a.to(tl.float32))
    elif OP == "crossed":
        even = at % 2 == 0
        a = tl.load(tl.where(even, x + at, y + at), mask=at < n) * tl.where(even, b, a)
    elif OP == "atomic":
        tl.store(out + at, a, mask=at < n)
        tl.atomic_add(out + at, b, mask=at < n)
        a = tl.load(out + at, mask=at < n)
    elif OP == "assembly":
        a = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [a], tl.float32, True, 1)
    tl.store(out + at, a.to(out.dtype.element_ty), mask=at < n)


def launch(op, x, y, dtype=None):
    out = torch.empty_like(x, dtype=dtype)
    pointwise[lambda meta: (triton.cdiv(x.numel(), meta["TILE"]),)](x, y, out, x.numel(), op)
    return out


@target("multiply")
def sound_multiply(x, y):
    return launch("multiply", x, y)


@target("maximum")
def sound_maximum(x, y):
    return launch("maximum", x, y)


@target("tanh")
def sound_tanh(x):
    return launch("tanh", x, x)


@target("cast", {"dtype": ["float32", "float16", "bfloat16"], "to": ["bfloat16", "float32", *FLOAT8S]})
def sound_cast(x, to):
    return launch("cast", x, x, getattr(torch, to))


@target("exp")
def sound_with_cudas_libdevice(x):
    return launch("exp", x, x)


@target("multiply")
def sound_with_pointers_into_two_tensors(x, y):
    return launch("crossed", x, y)


@target("add")
def sound_atomic_add(x, y):
    return launch("atomic", x, y)


@target("exp")
def takes_a_gpu_for_granted(x):
    assert x.is_cuda and triton.runtime.driver.active.get_current_device() == 0
    with torch.cuda.device(x.device):
        return x.float().exp()


@target("exp")
def needs_a_cuda_stream(x):
    return torch.cuda.default_stream()


@target("exp")
def needs_assembly(x):
    return launch("assembly", x, x)


@triton.jit
def softmax(pointers, out, cols, FAULT: tl.constexpr, TILE: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, TILE)
    x = tl.load(pointers).to(tl.pointer_type(out.dtype.element_ty)) if FAULT == "table" else pointers
    values = tl.load(x + row * cols + at, mask=at < cols + (FAULT == "load"), other=float("-inf"))
    values = tl.where(at < cols, values, float("-inf")).to(tl.float32)
    weights = tl.exp(values - tl.max(values))
    tl.store(out + row * cols + at, weights / tl.sum(weights), mask=at < cols + (FAULT == "store"))


def rows(x, fault):
    out = torch.empty_like(x)
    given = torch.tensor([x.data_ptr()]) if fault == "table" else x
    softmax[(len(x),)](given, out, x.shape[1], fault, max(16, triton.next_power_of_2(x.shape[1])))
    return out


@target("softmax")
def sound_softmax(x):
    return rows(x, "")


@target("softmax")
def sound_through_a_pointer_table(x):
    return rows(x, "table")


@target("softmax")
def loads_one_too_many(x):
    """The stray value is masked afterwards, so no guard could show it."""
    return rows(x, "load")


@target("softmax")
def stores_one_too_many(x):
    """Into a tensor of its own, which has no guard."""
    return rows(x, "store")


@tilefuzz.target("softmax", framework="torch")
def declared_as_torch(x):
    return rows(x, "")
