"""Runs a KernelBench problem's file with other values for the whole numbers in it."""

import ast
import operator
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tilefuzz.core.errors import UsageError
from tilefuzz.core.ops.declared import COMMON_FIELDS

_FUNCTIONS = ("get_inputs", "get_init_inputs")
_OPERATORS: dict[type, Any] = {
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Add: operator.add,
    ast.Pow: operator.pow,
}
_VALUES = "__tilefuzz_constants__"


class ProblemFile:
    """A problem, whose constants are the integers that it assigns at its top level or writes in `get_inputs`.

    Attributes:
        constants: their shipped values, by name.
    """

    def __init__(self, path: Path) -> None:
        self.constants: dict[str, int] = {}
        tree = _Folder().visit(ast.parse(path.read_bytes(), str(path)))
        for statement in tree.body:
            for name, owner in _holders(statement):
                literals = [
                    node for node in ast.walk(owner) if isinstance(node, ast.Constant) and type(node.value) is int
                ]
                for number, literal in enumerate(sorted(literals, key=lambda node: (node.lineno, node.col_offset))):
                    label = name if len(literals) == 1 else f"{name}_{number}"
                    while label in self.constants or label in COMMON_FIELDS:
                        label += "_"
                    self.constants[label], literal.kind = literal.value, label  # type: ignore[assignment]
        self._code = compile(ast.fix_missing_locations(_Replacer().visit(tree)), str(path), "exec")
        self._name = path.stem
        if missing := [name for name in ("Model", *_FUNCTIONS) if name not in self.namespace({})]:
            raise UsageError(f"{path} is no KernelBench problem, since it lacks {' and '.join(missing)}.")

    def namespace(self, changes: Mapping[str, int]) -> dict[str, Any]:
        """Runs the file with some constants changed, and returns what it defines."""
        names = {"__name__": self._name, _VALUES: self.constants | dict(changes)}
        exec(self._code, names)
        return names


def _holders(statement: ast.stmt) -> Iterator[tuple[str, ast.AST]]:
    """Yields each part of a statement that may hold constants, with the name for them."""
    if isinstance(statement, ast.FunctionDef) and statement.name in _FUNCTIONS:
        for inner in statement.body:
            is_plain = isinstance(inner, ast.Assign) and isinstance(inner.value, ast.Constant | ast.Tuple)
            yield from _holders(inner) if is_plain else [("size" if statement.name == "get_inputs" else "init", inner)]
    elif isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
        first = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
        if isinstance(first, ast.Tuple) and isinstance(statement.value, ast.Tuple):
            pairs = zip(first.elts, statement.value.elts, strict=False)
        else:
            pairs = zip([first], [statement.value], strict=False)
        for name, value in pairs:
            yield getattr(name, "id", "size"), value


class _Folder(ast.NodeTransformer):
    """Works out sizes that are written like `2048 * 2`, so that each is one constant."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.BinOp(ast.Constant(int(left)), op, ast.Constant(int(right))) if (
                type(op) in _OPERATORS and 0 < right < 2**32
            ):
                if not isinstance(op, ast.Pow) or right < 64:
                    return ast.copy_location(ast.Constant(_OPERATORS[type(op)](left, right)), node)
        return node


class _Replacer(ast.NodeTransformer):
    """Makes each constant read its value by name."""

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if type(node.value) is int and node.kind:
            return ast.copy_location(
                ast.Subscript(ast.Name(_VALUES, ast.Load()), ast.Constant(node.kind), ast.Load()), node
            )
        return node
