"""References in PyTorch, which are followed through the ATen calls that they make."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tilefuzz.core.arrays import to_torch
from tilefuzz.core.case import Inputs
from tilefuzz.oracles.tracing.frontends import Typed, map_results
from tilefuzz.oracles.tracing.frontends.torch.tracer import Tracer
from tilefuzz.oracles.tracing.frontends.torch.tracked import Tracked
from tilefuzz.oracles.tracing.graph import Graph

_VIEW_TRACKING = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)


def trace(
    graph: Graph, reference: Callable[..., Any], inputs: Inputs, tensors: Mapping[str, Typed]
) -> tuple[Any, Mapping[str, Typed]]:
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # which is one opaque call for a whole layer
    try:
        # Without the guard, a view of a module's parameter would have to be an ordinary tensor.
        with torch.inference_mode(), torch._C._ExcludeDispatchKeyGuard(_VIEW_TRACKING):
            tracked = {name: Tracked.of(traced, getattr(torch, dtype)) for name, (traced, dtype) in tensors.items()}
            tracer = Tracer(graph)
            with tracer:
                returned = reference(**inputs | tracked)

            def typed(result: Any) -> Any:
                return tracer.tracked(result).typed if isinstance(result, torch.Tensor) else result

            return map_results(typed, returned), map_results(typed, tracked)
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)


def run(reference: Callable[..., Any], inputs: Inputs) -> tuple[Any, Inputs]:
    # The fused attention kernel does not check its operands' shapes.
    with torch.inference_mode(), sdpa_kernel(SDPBackend.MATH):
        arguments = {
            name: to_torch(value) if isinstance(value, np.ndarray) else value for name, value in inputs.items()
        }
        return reference(**arguments), arguments
