"""The tensors that a reference computes with: they have a case's dtypes outside, and float64 and an error inside."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from tilefuzz.core.errors import UsageError
from tilefuzz.core.formats import FLOAT32, FORMATS, Format, dtype_name
from tilefuzz.oracles.bounds.interval import Bounded, Lineage


class CannotBound(UsageError):
    def __init__(self, what: str, why: str = "tilefuzz has no rule for its error") -> None:
        super().__init__(
            f"cannot bound {what}: {why}. Write that step with other operations, or give the bound yourself with "
            "tilefuzz.custom_op."
        )


@dataclass(eq=False)
class Storage:
    """What a tensor shares with its views."""

    lineage: Lineage = field(default_factory=Lineage)
    # The reference cast it to this. The rounding counts once it is used, since that of a result is allowed anyway.
    kept_in: Format = FLOAT32
    is_used: bool = False  # for more than a cast
    ambiguous: str = ""  # the operation whose indices it holds
    cast_from: "Storage | None" = None

    def with_sources(self) -> list["Storage"]:
        return [self, *(self.cast_from.with_sources() if self.cast_from else ())]

    def keep_in(self, format: Format) -> None:
        self.kept_in = min(self.kept_in, format, key=lambda candidate: candidate.bits)


class Tracked(torch.Tensor):
    """A tensor with an exact value and an error.

    `value` and `error` have the same strides, so that a view of one is a view of the other.
    """

    value: torch.Tensor
    error: torch.Tensor
    shared: Storage

    @staticmethod
    def __new__(cls, value: torch.Tensor, error: torch.Tensor, dtype: torch.dtype, shared: Storage) -> "Tracked":
        self = torch.Tensor._make_wrapper_subclass(
            cls, value.shape, value.stride(), value.storage_offset(), dtype=dtype
        )
        self.value, self.error, self.shared = value, error, shared
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise UsageError("a tensor that the reference made was kept, as by a cache, and then used outside it.")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tracked({self.value.numpy()}, dtype={self.dtype})"

    @staticmethod
    def of(bounded: Bounded, dtype: torch.dtype) -> "Tracked":
        held = np.float64 if dtype.is_floating_point else dtype_name(dtype)
        value, error = np.array(bounded.value, held, order="C"), np.empty(bounded.value.shape)
        error[...] = bounded.error
        return Tracked(torch.from_numpy(value), torch.from_numpy(error), dtype, Storage(bounded.lineage))

    @property
    def is_exact(self) -> bool:
        return not self.error.numpy().any()

    def read(self) -> Bounded:
        self.refuse_if_ambiguous()
        lineage, offset = self.shared.lineage, int(self.value.storage_offset())
        if offset and len(lineage.inputs) == 1 and not lineage.is_computed:
            # The halves of a packed tensor, such as a gate and what it gates, count as two inputs.
            lineage = replace(lineage, inputs=frozenset((name, start + offset) for name, start in lineage.inputs))
        return Bounded(self.value.numpy().astype(np.float64, copy=False), self.error.numpy(), lineage)

    def refuse_if_ambiguous(self) -> None:
        if self.shared.ambiguous:
            raise CannotBound(f"the indices of {self.shared.ambiguous}", "where values tie, several are right")

    def tolist(self) -> Any:
        return self.item() if not self.ndim else [row.tolist() for row in self]

    def numpy(self, *, force: bool = False) -> Any:
        raise CannotBound("Tensor.numpy", "what numpy does with the values cannot be followed")


def format_for(dtype: torch.dtype) -> Format:
    """Returns the format that a cast to this dtype rounds a float to."""
    return FORMATS.get(dtype_name(dtype), FLOAT32) if dtype.is_floating_point else FLOAT32
