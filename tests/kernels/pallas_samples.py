"""Model-written Pallas kernels for x + y: those not named sound are faulty."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import tilefuzz

ONE_SHAPE = {"dtype": "float32", "rows": 8, "cols": 128}


def declare(name, body, **options):
    def kernel(x_hbm, y, out, x, semaphore):
        body(pltpu.make_async_copy(x_hbm, x, semaphore), x, y, out)

    @jax.jit
    def add(x, y):
        return pl.pallas_call(
            kernel, jax.ShapeDtypeStruct(x.shape, x.dtype),
            in_specs=[pl.BlockSpec(memory_space=pl.ANY), pl.BlockSpec()],
            scratch_shapes=[pltpu.VMEM(x.shape, x.dtype), pltpu.SemaphoreType.DMA], **options,
        )(x, y)  # fmt: skip

    tilefuzz.target("add", name=name, framework="jax", where=ONE_SHAPE)(add)


def fetch(copy):
    copy.start()
    copy.wait()


def sound_through_views(copy, x, y, out):
    fetch(copy)
    bits = x.reshape(2, 4, 128).bitcast(jnp.uint16)[...].reshape(16, 128)
    total = pltpu.bitcast(bits, jnp.float32) + y[...]
    odd = jax.lax.broadcasted_iota(jnp.int32, total.shape, 0) % 2 == 1
    pltpu.store(out, total, mask=odd)
    out[pl.ds(0, 4, stride=2)] = total[::2]


def reads_before_the_wait(copy, x, y, out):
    copy.start()
    out[...] = x[...] + y[...]
    copy.wait()


def never_waits(copy, x, y, out):
    fetch(copy)
    out[...] = x[...] + y[...]
    copy.start()


def row_by_row(shift):
    def body(copy, x, y, out):
        fetch(copy)

        @pl.loop(0, 8)
        def _(row):
            out[pl.ds(row, 1)] = x[pl.ds(row, 1)] + y[pl.ds(row, 1)] + 0 * jnp.isnan(x[pl.ds(row + shift, 1)])

    return body


def adds_to_the_output(copy, x, y, out):
    fetch(copy)
    out[...] += x[...] + y[...]


declare("sound_through_views", sound_through_views)
declare("reads_before_the_wait", reads_before_the_wait)
declare("never_waits", never_waits)
declare("reads_past_the_end", row_by_row(1), interpret=True)
declare("reads_before_the_start", row_by_row(-1))
declare("adds_to_the_output", adds_to_the_output)


@tilefuzz.target("softmax", framework="jax", where=ONE_SHAPE)
def sound_for_a_gpu(x):
    from jax.experimental.pallas.ops.gpu.softmax import softmax

    return softmax(x)


@tilefuzz.target("add", framework="jax", where=ONE_SHAPE | {"rows": 21})
@jax.jit
def sound_in_partial_blocks(x, y):
    """A pipeline rounds its last DMA up to a tile, and the second call works in place on a partial block."""
    block = pl.BlockSpec((16, 128), lambda step: (step, 0))
    like_x, in_hbm = jax.ShapeDtypeStruct(x.shape, x.dtype), pl.BlockSpec(memory_space=pl.ANY)

    def copy(source, out):
        out[...] = source[...]

    def pipeline(*refs):
        pltpu.emit_pipeline(copy, grid=(2,), in_specs=[block], out_specs=[block])(*refs)

    def add(x, y, out):
        out[...] = x[...] + y[...]

    copied = pl.pallas_call(pipeline, like_x, in_specs=[in_hbm], out_specs=in_hbm)(x)
    return pl.pallas_call(add, like_x, grid=(2,), in_specs=[block] * 2, out_specs=block, input_output_aliases={0: 0})(
        copied, y
    )


@tilefuzz.target("add", framework="jax", device=["cuda", "cpu"], where=ONE_SHAPE)
def sound_with_interpret_left_on(x, y):
    def add(x, y, out):
        out[...] = x[...] + y[...]

    return pl.pallas_call(add, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x, y)
