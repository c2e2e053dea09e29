"""An op's signature as text, for `tilefuzz list OP`. Run as a module, it prints docs/reference.md."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from tilefuzz.core.op import Op
from tilefuzz.core.ops import FAMILIES

Rows = list[tuple[str, ...]]
_FIELD = ("Field", "Meaning", "Default", "Opt-in")
_FEWEST_USES = 2


def tables(op: Op) -> dict[tuple[str, ...], Rows]:
    """Returns the rows that describe an op, by the column headings of their tables."""

    def axes(written: str) -> str:
        return " or ".join(f"[{form}]" for form in written.split(" / ")) if written else "scalar"

    def notes(*parts: str) -> str:
        return "; ".join(filter(None, parts))

    tensors: Rows = []
    for argument in op.arguments:
        about = notes("optional", argument.about) if argument.optional else argument.about
        tensors.append((argument.name, axes(argument.axes), about))
    for output in op.outputs:
        if output.optional:
            about = notes(f"optional {output.dtype} buffer to fill", output.about)
            tensors.append((output.name, axes(output.axes), about))
        else:
            label = f"result {output.name}" if len(op.results) > 1 else "result"
            tensors.append((label, axes(output.axes), output.about))
    fields: Rows = []
    for field in op.fields:
        about = notes(field.about, f"needs the argument {field.needs}" if field.needs else "")
        fields.append((field.name, about, str(field.default), ", ".join(map(str, field.opt_in))))
    more: Rows = [("constraint", constraint.text) for constraint in op.constraints if constraint.text]
    more += [("convention", f"{name}: {', '.join(values)}") for name, values in op.conventions.items()]
    if op.presets:
        more.append(("presets", ", ".join(op.presets)))
    return {
        ("Argument", "Axes", "Notes"): tensors,
        _FIELD: fields,
        ("Also", ""): more,
    }


def _shared_fields() -> Rows:
    """Returns the most usual row of each field, if several ops have just that row."""
    distinct = [described for ops in FAMILIES.values() for described, _ in groupby(ops, tables)]
    usual: dict[str, tuple[str, ...]] = {}
    for row, uses in Counter(row for described in distinct for row in described[_FIELD]).most_common():
        if uses >= _FEWEST_USES:
            usual.setdefault(row[0], row)
    return sorted(usual.values())


def _table(headings: tuple[str, ...], rows: Rows) -> list[str]:
    def line(cells: tuple[str, ...]) -> str:
        return "| " + " | ".join(cell.replace("|", " or ") for cell in cells) + " |"

    return ["", line(headings), "|---" * len(headings) + "|", *map(line, rows)] if rows else []


def _markdown() -> Iterator[str]:
    shared = _shared_fields()
    yield "# Reference\n"
    yield "Generated from the op signatures by `make docs`. [Ops](ops.md) explains the terms. Ranges include both ends,"
    yield "and a convention's default comes first.\n"
    for family, ops in FAMILIES.items():
        yield f"- [{family}](#{family.lower().replace(' ', '-')}): {', '.join(f'`{op.name}`' for op in ops)}"
    yield "\n## Shared fields"
    yield from _table(_FIELD, shared)
    for family, ops in FAMILIES.items():
        yield f"\n## {family}"
        for described, group in groupby(ops, tables):
            alike = list(group)
            yield f"\n### {', '.join(op.name for op in alike)}\n"
            yield from (f"- `{op.name}`: {op.about}" if len(alike) > 1 else op.about for op in alike)
            for headings, rows in described.items():
                yield from _table(headings, [row for row in rows if row not in shared])
                if names := [f"`{row[0]}`" for row in rows if row in shared]:
                    yield f"\nIt also has the [shared fields](#shared-fields) {', '.join(names)}."


if __name__ == "__main__":
    print("\n".join(_markdown()))
