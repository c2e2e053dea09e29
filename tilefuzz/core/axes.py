"""The axes of a user's tensors: names, and formulas of them such as "2*half" or "cdiv(k,128)"."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from functools import lru_cache

Sizes = Mapping[str, int]

_NAME = re.compile(r"\b[A-Za-z_]\w*\b(?!\()", re.ASCII)
_LONGEST, _LARGEST_NUMBER = 200, 2**31
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: lambda a, b: a // b if b else 0,
}  # fmt: skip


def split_axes(text: str) -> list[str]:
    """Returns the axes in a text, which spaces or commas separate, each without spaces."""
    axes, depth = [""], 0
    for character in re.sub(r"\s*([-+*/])\s*", r"\1", text):
        depth += (character == "(") - (character == ")")
        if not depth and (character.isspace() or character == ","):
            axes.append("")
        elif not character.isspace():
            axes[-1] += character
    return [axis for axis in axes if axis]


def axis_names(axis: str) -> list[str]:
    return _NAME.findall(axis)


def axis_size(axis: str, sizes: Sizes) -> int:
    return _formula(axis)(sizes)


def is_axis(text: str) -> bool:
    try:
        _formula(text)
    except (SyntaxError, ValueError):
        return False
    return True


@lru_cache(maxsize=4096)
def _formula(axis: str) -> Callable[[Sizes], int]:
    if len(axis) > _LONGEST or re.search(r"[^\w+*/(),-]", axis, re.ASCII):
        raise ValueError(axis)
    # Names are quoted, since one such as `in` is a keyword of Python's.
    return _compiled(ast.parse(_NAME.sub(r'"\g<0>"', axis), mode="eval").body)


def _compiled(node: ast.expr) -> Callable[[Sizes], int]:
    match node:
        case ast.Constant(str(name)):
            return operator.itemgetter(name)
        case ast.Constant(int(number)) if 0 < number < _LARGEST_NUMBER:
            return lambda sizes: number
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            first, second, function = _compiled(left), _compiled(right), _OPERATORS[type(op)]
            return lambda sizes: function(first(sizes), second(sizes))
        case ast.Call(ast.Name("cdiv"), [left, right], []):
            first, second = _compiled(left), _compiled(right)
            return lambda sizes: -_OPERATORS[ast.FloorDiv](-first(sizes), second(sizes))
    raise ValueError(ast.dump(node))
