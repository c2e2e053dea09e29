"""What each faulty kernel is labelled as. The labels, like the kernels, are model-written."""

import functools

import numpy as np

import tilefuzz

VALUE, DEAD, UNWRITTEN = {"wrong-value"}, {"reads-dead-memory"}, {"unwritten-output"}
ROUNDING = VALUE | {"precision"}

# Each faulty target's name, with its class of bug and the kinds that may report it.
FAULTS = {}


def fault(op, bug_class, kinds, **declaration):
    def declare(kernel):
        FAULTS[kernel.__name__] = bug_class, kinds
        return tilefuzz.target(op, **declaration)(kernel)

    return declare


def variants(op, faults, **declaration):
    """For a kernel with a `bug` parameter: the target `sound_NAME`, and one for each (bug, class, kinds)."""

    def declare(kernel):
        for bug, *label in [(None,), *faults]:
            name = f"{kernel.__name__}_{bug}" if bug else f"sound_{kernel.__name__}"
            if bug:
                FAULTS[name] = tuple(label)
            tilefuzz.target(op, name=name, **declaration)(functools.partial(np.errstate(all="ignore")(kernel), bug=bug))
        return kernel

    return declare


def twins(op, **declaration):
    """For a kernel with a `bug` parameter: the targets `bad_NAME` and `ok_NAME`."""

    def declare(kernel):
        for prefix, bug in (("bad", True), ("ok", False)):
            variant = functools.partial(np.errstate(all="ignore")(kernel), bug=bug)
            tilefuzz.target(op, name=f"{prefix}_{kernel.__name__}", **declaration)(variant)
        return kernel

    return declare
