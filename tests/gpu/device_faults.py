"""Model-written additions with faults that only a GPU shows. Every loop in them ends by itself."""

from functools import cache

import torch
import triton
import triton.language as tl

import tilefuzz

WHERE = {"dtype": "float32", "rows": range(1, 65), "cols": range(1, 2049), "values": "normal"}
# Each thread adds an element that another thread has loaded. The macros switch the faults on.
THROUGH_SHARED_MEMORY = """
extern "C" __global__ void add(const float* x, const float* y, float* out, const float* scratch, int count) {
    __shared__ float tile[1024];
    int own = blockIdx.x * 1024 + threadIdx.x, mirrored = blockIdx.x * 1024 + 1023 - threadIdx.x;
    float value = own < count + READS_PAST ? x[own] : 0.0f;
    if (threadIdx.x >= 512) for (int turn = 0; turn < 50; turn++) __nanosleep(100);
    tile[threadIdx.x] = value;
    if (HAS_BARRIER) __syncthreads();
    if (READS_SCRATCH) tile[threadIdx.x] = ((volatile const float*) scratch)[0] * 0.0f == 1.0f ? 0.0f : value;
    if (mirrored < count) out[mirrored] = tile[1023 - threadIdx.x] + y[mirrored];
}
"""


def cuda_source(has_barrier=1, reads_past=0, reads_scratch=0):
    macros = {"HAS_BARRIER": has_barrier, "READS_PAST": reads_past, "READS_SCRATCH": reads_scratch}
    return "".join(f"#define {name} {value}\n" for name, value in macros.items()) + THROUGH_SHARED_MEMORY


@cache
def cuda_kernel(**faults):
    return torch.cuda._compile_kernel(cuda_source(**faults), "add")


def cuda_add(x, y, out, **faults):
    grid, arguments = (triton.cdiv(x.numel(), 1024), 1, 1), [x, y, out, x.new_empty(1), x.numel()]
    cuda_kernel(**faults)(grid=grid, block=(1024, 1, 1), args=arguments)


@triton.jit
def add(x, y, out, count, stored, shift, WIDE: tl.constexpr):
    at = (tl.program_id(0).to(tl.int64) if WIDE else tl.program_id(0)) * 1024 + tl.arange(0, 1024)
    tl.store(out + shift + at, tl.load(x + at, at < count) + tl.load(y + at, at < count), at < stored)


def triton_add(x, y, out, *, extra=0, shift=0, wide=True):
    add[(triton.cdiv(x.numel() + extra, 1024),)](x, y, out, x.numel(), x.numel() + extra, shift, wide)


def target(**where):
    return tilefuzz.target("add", framework="triton", where=WHERE | where)


@target(strides=["contiguous", "past_int32"])
def sound(x, y, out):
    triton_add(x, y, out)


@target()
def illegal_address(x, y, out):
    triton_add(x, y, out, shift=2**44 * (x.shape[1] > 4))


@target()
def overrun(x, y, out):
    triton_add(x, y, out, extra=1)


@target(strides="past_int32")
def int32_offset(x, y, out):
    triton_add(x, y, out, wide=False)


@tilefuzz.target("add", framework="torch", device="cuda", where=WHERE | {"strides": "contiguous"})
def with_barrier(x, y, out):
    cuda_add(x, y, out)


@tilefuzz.target("add", framework="torch", device="cuda", where=WHERE | {"strides": "contiguous"})
def without_barrier(x, y, out):
    cuda_add(x, y, out, has_barrier=0)
