"""Two kernels on the same bytes: their common domain, and how their results compare."""

from dataclasses import replace

import numpy as np

from tilefuzz.core.errors import Unsupported, UsageError
from tilefuzz.core.failure import Failure, Kind
from tilefuzz.core.formats import decoded, raw, stored_name
from tilefuzz.core.ops.declared import is_same_op
from tilefuzz.core.space import Space
from tilefuzz.fuzz.execute.executor import RIVAL_KNOB, CallResult, Executor, PreparedCase, Rival
from tilefuzz.fuzz.execute.hosts import Selected
from tilefuzz.oracles.compare import describe_elements
from tilefuzz.oracles.expected import Expected
from tilefuzz.targets.devices import Device, has_tpu


def match(own: Selected, candidates: list[Selected], *, device_named: bool) -> Selected:
    """The target to run `own` against. A name is a folder in the corpus, so a namesake is renamed."""
    same_op = [each for each in candidates if is_same_op(each.spec.space.op, own.spec.space.op)]
    found = [each for each in same_op if each.spec.name == own.spec.name] or same_op
    if len(found) != 1:
        listed = ", ".join(each.address for each in found or candidates[:8])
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


def common_space(own: Space, other: Space) -> Space:
    """The cases that both take. The other kernel's knobs are fields too, under a prefix."""
    knobs = {name: own.domains[name] for name in own.knobs}
    knobs |= {RIVAL_KNOB + name: other.domains[name] for name in other.knobs}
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


def join(own: Executor, other: Executor, sources: tuple[str, str], *, exact: bool) -> None:
    """Only the first looks for a mismatch, so that it is found once."""
    own.rival, other.rival = Rival(other, sources[1], exact), Rival(own, sources[0], False)


def rival_call(executor: Executor, subject: PreparedCase) -> CallResult:
    """Raises Unsupported if the other kernel declines the case."""
    assert executor.rival is not None
    return executor.rival.executor.observe(
        executor.rival.executor.subject(executor.turned(subject.case), subject.judge.inputs)
    )


def mismatch(executor: Executor, own: CallResult) -> Failure | None:
    """The first output in which any bit differs. A kernel that gave no result has a finding of its own."""
    assert executor.rival is not None
    try:
        theirs = rival_call(executor, own.subject).outcome.outputs
    except Unsupported:
        return None
    judge, rival = own.subject.judge, executor.rival.executor.spec.name
    for name, a in own.outcome.outputs.items():
        if (b := theirs.get(name)) is None or a.shape != b.shape or judge.misshapen(name, a):
            continue
        if a.dtype != b.dtype:
            return Failure(Kind.MISMATCH, "dtype", f"{name} is {stored_name(a.dtype)}, but {b.dtype} from {rival}")
        if (differ := raw(a) != raw(b)).any():
            index = tuple(map(int, np.unravel_index(differ.argmax(), differ.shape)))
            where = describe_elements(name, judge.op.axes(name, judge.optional), differ)
            bits = f"bits {raw(a)[index]:#x} against {raw(b)[index]:#x}"
            return Failure(Kind.MISMATCH, name, f"{name} differs from that of {rival}", where, bits, index=index)
    return None


def side_by_side(executor: Executor, subject: PreparedCase, failure: Failure) -> str:
    """Each kernel's result at the failure's element, with the oracle's verdict, and then the reference."""
    assert executor.rival is not None
    name = failure.place if failure.place in subject.judge.specs else executor.space.op.results[0]
    shape, answer = subject.judge.specs[name][0], subject.judge.answers[name]
    index = failure.index if len(failure.index) == len(shape) else (0,) * len(shape)
    rows = []
    for side in (executor, executor.rival.executor):
        try:
            # A hang is not worth waiting for again.
            seen = None if side is executor and failure.slow_to_repeat else _observe(executor, side, subject)
        except Unsupported as reason:
            rows.append((side.spec.name, f"declined ({reason})"))
            continue
        got, wrong = (seen.outcome.outputs.get(name), seen.failure) if seen else (None, failure)
        value = f"{decoded(got)[index]:.9g}" if got is not None and got.shape == shape and got.size else "no result"
        verdict = f"wrong ({wrong.kind})" if wrong else "within its bound"
        rows.append((side.spec.name, f"{value}, {verdict}, on {side.ran_on}"))
    if isinstance(answer, Expected) and answer.value.size:
        rows.append(("reference", f"{answer.value[index]:.9g} at {name}{list(index)}"))
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:<{width}}  {text}" for label, text in rows)


def _observe(executor: Executor, side: Executor, subject: PreparedCase) -> CallResult:
    return executor.observe(subject) if side is executor else rival_call(executor, subject)
