"""An op's signature as text, for `tilefuzz list OP`. Run as a module, it prints docs/reference.md."""

from collections.abc import Iterator
from itertools import groupby

from tilefuzz.core.op import Op
from tilefuzz.core.ops import FAMILIES

Rows = list[tuple[str, ...]]


def tables(op: Op) -> dict[tuple[str, ...], Rows]:
    """By their column headings."""

    def axes(written: str) -> str:
        return " or ".join(f"[{form}]" for form in written.split(" / ")) if written else "scalar"

    def notes(*parts: str) -> str:
        return "; ".join(filter(None, parts))

    tensors: Rows = [
        (each.name, axes(each.axes), notes("optional" * each.optional, each.about)) for each in op.arguments
    ]
    results, buffers = op.outputs[: len(op.results)], op.outputs[len(op.results) :]
    tensors += [("result" + f" {each.name}" * (len(results) > 1), axes(each.axes), each.about) for each in results]
    tensors += [(each.name, axes(each.axes), notes("optional float32 buffer to fill", each.about)) for each in buffers]
    fields: Rows = [
        (
            each.name, notes(each.about, f"needs the argument {each.needs}" if each.needs else ""), str(each.default),
            ", ".join(map(str, each.opt_in)),
        )
        for each in op.fields
    ]  # fmt: skip
    more: Rows = [("rule", rule.text) for rule in op.constraints]
    more += [("convention", f"{name}: {', '.join(values)}") for name, values in op.conventions.items()]
    more += [("presets", ", ".join(op.presets))] * bool(op.presets)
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
