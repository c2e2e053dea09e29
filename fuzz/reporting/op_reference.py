"""An op's signature as text, for `tilefuzz list OP`. Run as a module, it prints docs/reference.md."""

from collections.abc import Iterator
from itertools import groupby

from tilefuzz.core.op import Op
from tilefuzz.core.ops import FAMILIES

Rows = list[tuple[str, ...]]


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
    more: Rows = [("constraint", constraint.text) for constraint in op.constraints]
    more += [("convention", f"{name}: {', '.join(values)}") for name, values in op.conventions.items()]
    if op.presets:
        more.append(("presets", ", ".join(op.presets)))
    return {
        ("Argument", "Axes", "Notes"): tensors,
        ("Field", "Meaning", "Default", "Opt-in"): fields,
        ("Also", ""): more,
    }


def _markdown() -> Iterator[str]:
    def row(cells: tuple[str, ...]) -> str:
        return "| " + " | ".join(cell.replace("|", " or ") for cell in cells) + " |"

    yield "# Reference\n"
    yield "Generated from the op signatures by `make docs`. [Ops](ops.md) explains the terms. Ranges include both ends,"
    yield "and a convention's default comes first."
    for family, ops in FAMILIES.items():
        yield f"\n## {family}"
        for described, group in groupby(ops, tables):
            alike = list(group)
            yield f"\n### {', '.join(op.name for op in alike)}\n"
            yield from (f"- `{op.name}`: {op.about}" if len(alike) > 1 else op.about for op in alike)
            for headings, rows in described.items():
                if rows:
                    yield from ("", row(headings), "|---" * len(headings) + "|", *map(row, rows))


if __name__ == "__main__":
    print("\n".join(_markdown()))
