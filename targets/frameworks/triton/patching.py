"""Replaces functions of Triton's."""

from collections.abc import Callable
from functools import wraps
from typing import Any


def wrap(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Replaces a function of `owner`, if it exists. `replacement` gets the original as its first argument."""
    if original := getattr(owner, name, None):
        setattr(owner, name, wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs)))
