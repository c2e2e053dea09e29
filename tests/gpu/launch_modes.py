"""Trials of two checks that tilefuzz does not ship, since they have never run: CUDA graphs and other streams.

Each wraps a kernel, so that the ordinary oracle judges what the kernel does when it is launched in that way.
"""

import torch
from device_faults import WHERE, triton_add

import tilefuzz


def replayed(kernel):
    """Captures a call on other contents, and replays it on the case's."""

    def call(x, y, out):
        static = torch.ones_like(x), torch.ones_like(y)
        kernel(*static, out)  # a capture cannot compile
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            kernel(*static, out)
        static[0].copy_(x), static[1].copy_(y)
        graph.replay()
        torch.cuda.synchronize()

    return call


def behind_a_producer(kernel):
    """Calls a kernel on a stream on which its inputs are not yet written."""

    def call(x, y, out):
        late = torch.zeros_like(x), torch.zeros_like(y)
        kernel(*late, out)  # or compiling would outlast the producer
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            late[0].copy_(x), late[1].copy_(y)
            kernel(*late, out)
        torch.cuda.synchronize()

    return call


def on_the_default_stream(x, y, out):
    with torch.cuda.stream(torch.cuda.default_stream()):
        triton_add(x, y, out)


def with_a_value_from_the_host(x, y, out):
    if not torch.cuda.is_current_stream_capturing():
        with_a_value_from_the_host.first = float(x[0, 0] + y[0, 0])
    triton_add(x, y, out)
    out[0, 0].fill_(with_a_value_from_the_host.first)


for mode, faulty in ((replayed, with_a_value_from_the_host), (behind_a_producer, on_the_default_stream)):
    for label, kernel in (("sound", triton_add), ("faulty", faulty)):
        where = WHERE | {"strides": "contiguous"}
        tilefuzz.target("add", name=f"{mode.__name__}_{label}", framework="triton", where=where)(mode(kernel))
