"""Prints docs/api.md, from the signatures and docstrings of the public names."""

import importlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

_MODULES = ("tilefuzz", "tilefuzz.strategies", "tilefuzz.oracles", "tilefuzz.pallas")
_SECTION = re.compile(r"^(Args|Attributes):\n((?:    .*\n?)+)", re.MULTILINE)


def _signature(name: str, value: Any) -> str:
    """Returns a call without annotations, which the types of a user's editor show better."""
    signature = inspect.signature(value)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return f"{name}{signature.replace(parameters=parameters, return_annotation=signature.empty)}"


def _as_table(section: re.Match[str]) -> str:
    entries = re.findall(r"^    (\S[^:]*): (.*(?:\n        .*)*)", section[2], re.MULTILINE)
    cells = {name: " ".join(about.split()).replace("|", r"\|") for name, about in entries}
    rows = [f"| `{name}` | {about} |" for name, about in cells.items()]
    return "\n".join([f"| {'Argument' if section[1] == 'Args' else 'Attribute'} | Meaning |", "|---|---|", *rows, ""])


def _markdown() -> Iterator[str]:
    yield "# Python API\n"
    yield "`make docs` generates this page from the docstrings. These names are public, and all others may change."
    for module in map(importlib.import_module, _MODULES):
        yield f"\n## {module.__name__}"
        for name in sorted(module.__all__, key=str.lower):
            if inspect.ismodule(value := getattr(module, name)):
                continue
            yield f"\n### {name}\n"
            if not (inspect.isclass(value) and issubclass(value, Exception)):
                yield f"`{_signature(f'{module.__name__}.{name}', value)}`\n"
            yield _SECTION.sub(_as_table, inspect.getdoc(value) or "").rstrip()


if __name__ == "__main__":
    print("\n".join(_markdown()))
