"""Reads schemas and meta functions out of the real torch_npu wheel, which is never installed or imported."""

import ast
import math
import re
import types
import zipfile

import torch

from .dtypes import CODES

_SCHEMAS = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
_METAS = "torch_npu/op_plugin/meta/_meta_registrations.py"


def _read(wheel, member):
    with zipfile.ZipFile(wheel) as archive:
        return archive.read(member).decode()


def schemas(wheel):
    """Each op's default overload, by name. A schema is always one line, so no YAML parser is needed."""
    found = re.findall(r"^[- ] func: ((\w+)\(.*)$", _read(wheel, _SCHEMAS), re.MULTILINE)
    return {name: schema for schema, name in found}


def meta_functions(wheel):
    """The meta functions, by op name.

    Only the file's constants and undecorated functions are executed. Its imports need Huawei's libraries,
    and its registrations would replace some of aten's own meta kernels.
    """
    body, names = [], {}
    for node in ast.parse(_read(wheel, _METAS)).body:
        if isinstance(node, ast.FunctionDef):
            for decorator in node.decorator_list:
                match decorator:
                    case ast.Call(func=ast.Name(id="impl"), args=[ast.Name(id="m"), ast.Constant(value=op)]):
                        names[op] = node.name
            node.decorator_list = []
            body.append(node)
        elif isinstance(node, ast.Assign) and not isinstance(node.value, ast.Call):
            body.append(node)
    errors = ("PARAM", "TYPE", "VALUE", "NOT_SUPPORT", "PTR", "INTERNAL")
    scope = {
        "math": math,
        "torch": torch,
        "torch_npu": types.SimpleNamespace(**CODES),
        "ErrCode": types.SimpleNamespace(**{error: error for error in errors}),
        "ops_error": lambda error: f" [{error}]",
    }
    exec(compile(ast.Module(body, []), _METAS, "exec"), scope)
    return {op: scope[name] for op, name in names.items()}
