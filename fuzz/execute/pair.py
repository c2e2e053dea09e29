"""Two kernels on the same bytes: their common domain, and how their results compare."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tilefuzz.core.errors import Unsupported, UsageError
from tilefuzz.core.failure import Failure, Kind
from tilefuzz.core.formats import Array, decoded, raw, stored_name
from tilefuzz.core.op import is_same_op
from tilefuzz.core.space import Space
from tilefuzz.fuzz.execute.executor import Executor, knob_of_other
from tilefuzz.fuzz.execute.hosts import Selected
from tilefuzz.fuzz.execute.prepared import CallResult, PreparedCase
from tilefuzz.oracles.compare import describe_elements
from tilefuzz.oracles.expected import Expected
from tilefuzz.targets.devices import Device
from tilefuzz.targets.machine import has_tpu


def match(own: Selected, candidates: list[Selected], *, device_named: bool) -> Selected:
    """Returns the target to run `own` against. A name is a folder in the corpus, so a namesake is renamed."""
    same_op = [other for other in candidates if is_same_op(other.spec.space.op, own.spec.space.op)]
    found = [other for other in same_op if other.spec.name == own.spec.name] or same_op
    if len(found) != 1:
        listed = ", ".join(other.address for other in found or candidates[:8])
        problem = "more than one" if found else "no"
        raise UsageError(f"--against names {problem} {own.spec.op} target for {own.spec.name}: {listed}. Name one.")
    (other,) = found
    if not device_named and other.device.kind not in (None, *other.spec.devices):
        other = replace(other, device=Device())
    if not device_named and _takes_the_tpu(own) and _takes_the_tpu(other) and "cpu" in other.spec.devices:
        other = replace(other, device=Device("cpu"))  # a TPU serves one process at a time
    if other.spec.name != own.spec.name:
        return other
    apart = other.device if other.source == own.source else other.source
    return replace(other, spec=replace(other.spec, name=f"{other.spec.name}@{apart}"))


def _takes_the_tpu(selected: Selected) -> bool:
    return "tpu" in selected.spec.devices and selected.device.kind in (None, "tpu") and has_tpu()


def common_spaces(first: Space, second: Space) -> list[Space]:
    """Returns the cases that both kernels take, as each of them sees those. Raises UsageError if there are none."""
    return [_common_space(first, second), _common_space(second, first)]


def _common_space(own: Space, other: Space) -> Space:
    """Returns the cases that both take. The other kernel's knobs are fields too, under a prefix."""
    knobs = {name: own.domains[name] for name in own.knobs}
    knobs |= {knob_of_other(name): other.domains[name] for name in other.knobs}
    space = Space.of(own.op, set(own.optional) & set(other.optional), knobs)
    for side in (own, other):
        for name, field in side.fields.items():
            if name not in space.fields and name not in side.knobs and field.default[0] not in side.domains[name]:
                raise UsageError(f"one kernel needs {name}={side.domains[name]}, and the other has no {field.needs}.")
    domains = {name: own.domains[name] & other.domains[name] for name in space.fields if name not in knobs}
    for name, domain in domains.items():
        if not domain:
            raise UsageError(f"the two share no {name}: one takes {own.domains[name]}, one {other.domains[name]}.")
    return space.where(domains)


def mismatches(executor: Executor, own: CallResult) -> list[Failure]:
    """Returns a failure for each output in which any bit differs from the other kernel's.

    An output that either kernel did not give is left out, since that kernel has a failure of its own.
    """
    assert executor.other is not None
    try:
        their_outputs = executor.call_other(own.prepared).outcome.outputs
    except Unsupported:
        return []
    judge, other_name, failures = own.prepared.judge, executor.other.executor.spec.name, []
    for name, ours in own.outcome.outputs.items():
        theirs = their_outputs.get(name)
        if theirs is None or ours.shape != theirs.shape or judge.shape_problem(name, ours):
            continue
        if ours.dtype != theirs.dtype:
            cause = f"{name} is {stored_name(ours.dtype)}, but {theirs.dtype} from {other_name}"
            failures.append(Failure(Kind.MISMATCH, output=name, place="its dtype", cause=cause))
        elif (differ := raw(ours) != raw(theirs)).any():
            index = tuple(map(int, np.unravel_index(differ.argmax(), differ.shape)))
            cause = f"{name} differs from that of {other_name}"
            where = describe_elements(name, judge.axes(name), differ)
            bits = f"bits {raw(ours)[index]:#x} against {raw(theirs)[index]:#x}"
            failures.append(Failure(Kind.MISMATCH, output=name, index=index, cause=cause, where=where, worst=bits))
    return failures


def side_by_side(executor: Executor, prepared: PreparedCase, failure: Failure) -> str:
    """Returns each kernel's value at the failure's element with the oracle's verdict, and then the reference's."""
    assert executor.other is not None
    name = failure.output or next(iter(prepared.judge.buffers))
    answer, (shape, _) = prepared.judge.answers[name], prepared.judge.buffers[name]
    index = failure.index if len(failure.index) == len(shape) else (0,) * len(shape)

    def describe(side: Executor, call: Callable[[PreparedCase], CallResult]) -> str:
        got: Array | None = None
        wrong: Failure | None = failure
        if side is not executor or not failure.slow_to_repeat:  # a hang is not worth waiting for again
            try:
                result = call(prepared)
            except Unsupported as reason:
                return f"declined ({reason})"
            got, wrong = result.outcome.outputs.get(name), result.failure_of(name)
        has_value = got is not None and got.shape == shape and got.size
        value = f"{decoded(got)[index]:.9g}" if got is not None and has_value else "no result"
        verdict = f"wrong ({wrong.kind})" if wrong else "within its bound"
        return f"{value}, {verdict}, on {side.runner.ran_on.label}"

    sides = ((executor, executor.call), (executor.other.executor, executor.call_other))
    rows = [(side.spec.name, describe(side, call)) for side, call in sides]
    if isinstance(answer, Expected) and answer.value.size and answer.shape == shape:
        rows.append(("reference", f"{answer.value[index]:.9g} at {name}{list(index)}"))
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:<{width}}  {text}" for label, text in rows)
