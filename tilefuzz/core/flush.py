"""Tensors that lie flush against an unmapped page, so that reading past them crashes even if it changes no result."""

from enum import StrEnum
from typing import NamedTuple


class End(StrEnum):
    LAST = "past the end"
    FIRST = "before the start"


class Flush(NamedTuple):
    """How the tensors of one call are placed.

    Attributes:
        unmapped: the tensors whose page is really unmapped, if not all. The others lie in the same way.
        slack: bytes that stay readable, beyond those that the target declares.
        alignment: of the tensors' addresses. Only with 1 is every end exactly flush.
    """

    end: End
    unmapped: tuple[str, ...] | None = None
    slack: int = 0
    alignment: int = 1
