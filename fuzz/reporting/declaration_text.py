"""What was inferred from an example, as a declaration to paste."""

import json
import textwrap

from tilefuzz.core.declaration import Described
from tilefuzz.core.domain import Domain
from tilefuzz.core.op import Op
from tilefuzz.core.tensor import Tensor

_WIDTH = 100


def inferred_text(op: Op) -> str:
    """Returns the decorator that declares an op, or "" if it was not inferred from an example."""
    declaration = op.declaration
    if declaration is None or declaration.example is None:
        return ""
    arguments = [f'"{name}": {_argument_text(argument)}' for name, argument in declaration.arguments.items()]
    where = [f'"{name}": {domain_text(domain)}' for name, domain in declaration.where.items()]
    parts = [_braced(arguments), *([f"where={_braced(where)}"] if where else [])]
    if declaration.limits:
        parts.append(f"limits={list(declaration.limits)}".replace("'", '"').replace(" ", "\0"))
    wrapped = textwrap.fill(
        f"@tilefuzz.op({', '.join(parts)})",
        _WIDTH,
        subsequent_indent=" " * 4,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return wrapped.replace("\0", " ")


def _braced(entries: list[str]) -> str:
    """Returns a dict's text, with NUL for each space at which a line must not break."""
    return "{" + ", ".join(entry.replace(" ", "\0") for entry in entries) + "}"


def _argument_text(argument: Described) -> str:
    if isinstance(argument, Domain):
        return domain_text(argument)
    return f'"{argument.axes}"' if type(argument) is Tensor and not argument.options else f"tilefuzz.{argument!r}"


def domain_text(domain: Domain) -> str:
    if isinstance(domain.numbers, range) and not domain.named:
        return repr(domain.numbers)
    return f"[{', '.join(json.dumps(value) if isinstance(value, str) else repr(value) for value in domain)}]"
