"""Guesses the framework that a function is written in, from the modules that its code mentions."""

import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from tilefuzz.oracles.tracing.frontends import FRONT_ENDS
from tilefuzz.targets.devices import installed


def likely_frameworks(reference: Callable[..., Any]) -> list[str]:
    """Returns the installed frameworks to try a reference in, the likeliest first.

    numpy comes last of those mentioned, since the others use it for constants.
    """
    mentioned = modules_used_by(reference)
    likely = [name for name in ("jax", "torch", "numpy") if name in mentioned]
    return [name for name in dict.fromkeys([*likely, *FRONT_ENDS]) if installed(name)]


def modules_used_by(function: Any) -> set[str]:
    """Returns the packages that a function mentions, and those that the functions of its own file do."""
    packages: set[str] = set()
    seen, waiting = set(), [function]
    while waiting:
        if not inspect.isfunction(current := inspect.unwrap(waiting.pop())) or current in seen:
            continue
        seen.add(current)
        names = set(_names_in(current.__code__))
        packages |= {name.partition(".")[0] for name in names}  # for an import inside it
        cells = [cell.cell_contents for cell in current.__closure__ or () if repr(cell).count("empty") == 0]
        for value in (*cells, *(current.__globals__[name] for name in names & current.__globals__.keys())):
            home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
            packages.add(str(home).partition(".")[0])
            waiting += [value] if home == current.__module__ else []
    return packages


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
