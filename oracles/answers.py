"""Asks an op's oracle what is right."""

import importlib
from collections.abc import Mapping
from functools import cache
from types import ModuleType

import numpy as np

from tilefuzz.core.case import Inputs
from tilefuzz.core.op import Conventions, Op
from tilefuzz.core.precision import Precision
from tilefuzz.oracles.bounds.arithmetic import Arithmetic
from tilefuzz.oracles.expected import Expected
from tilefuzz.oracles.selection import Selection

# What is right for each output: values with their bounds, or for indices the valid selections.
Answers = Mapping[str, Expected | Selection]


_import = cache(importlib.import_module)


def family_of(op: Op) -> ModuleType:
    """Returns a module of `oracles.ops`. Each has `answers_for(op, inputs, arithmetic, conventions)`.

    If a sample of its cases takes more than indexing each tensor, `sampled(inputs, part, sample)` returns the rest.
    """
    return _import(f"tilefuzz.oracles.ops.{op.family}")


def compute_answers(op: Op, inputs: Inputs, precision: Precision, conventions: Conventions) -> Answers:
    """Returns what is right for each output, without room for rounding the result.

    Raises Unsupported if a user's reference refuses the inputs.
    """
    arithmetic = Arithmetic.of(precision, op.input_format(inputs), matrix_unit=op.uses_matrix_unit)
    with np.errstate(all="ignore"):
        answers: Answers = family_of(op).answers_for(op, inputs, arithmetic, conventions)
    return answers
