"""Runs cases on one target. Every kernel call of a run, a replay or a shrink goes through an `Executor`."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tilefuzz.core.case import Case, Inputs, OptionalCase
from tilefuzz.core.errors import PartlyRun, Unaffordable
from tilefuzz.core.failure import Failure, Kind
from tilefuzz.core.field import TRITON_CONFIG
from tilefuzz.core.precision import Precision
from tilefuzz.core.space import Space
from tilefuzz.fuzz.execute.hosts import Hosts, Selected
from tilefuzz.fuzz.execute.large_oracles import check_zeros_change_nothing, choose_sample
from tilefuzz.fuzz.execute.prepared import POISONED, CallResult, MemoryFill, PreparedCase, differences
from tilefuzz.oracles.answers import compute_answers
from tilefuzz.oracles.sampled import SampledJudge
from tilefuzz.oracles.verdict import Judge
from tilefuzz.strategies.inputs import build_inputs
from tilefuzz.targets.devices import Unavailable
from tilefuzz.targets.frameworks import FRAMEWORKS
from tilefuzz.targets.runner import Limits, Runner, Ticket
from tilefuzz.targets.worker.large_index import grown, is_out_of_memory

# In a pair, each kernel's knobs are fields of the other's cases too, under this prefix.
_OTHER_KNOB = "against."
_WRAPPED_INDEX = re.compile(r"^IndexError|illegal (memory|address)|index -?\d+ .*out of", re.IGNORECASE)


def knob_of_other(name: str) -> str:
    """Returns the field for a knob of the other kernel. Both get one Triton configuration, so that they can match."""
    return name if name == TRITON_CONFIG else _OTHER_KNOB + name


class PendingCall(NamedTuple):
    """A call that has been submitted. It must be collected or discarded."""

    prepared: PreparedCase
    ticket: Ticket


@dataclass
class CallTimes:
    """The calls that an executor has submitted, and the seconds of those that returned."""

    calls: int = 0
    fastest: float = math.inf
    slowest: float = 0.0
    recent: float = 0.0  # a moving average

    def record(self, seconds: float) -> None:
        self.fastest, self.slowest = min(self.fastest, seconds), max(self.slowest, seconds)
        self.recent += (seconds - self.recent) / 8 if self.recent else seconds


@dataclass(frozen=True)
class OtherKernel:
    """The second kernel of a pair."""

    executor: "Executor"
    source: str
    must_match: bool  # whether any bit in which the two differ is a failure


class Executor:
    """A target in its worker, and the space in which it is fuzzed.

    `submit` returns at once, and calls run in the order in which they were submitted. So the device stays busy while
    the fuzzer prepares later cases and judges earlier ones.
    """

    def __init__(self, runner: Runner, space: Space, other: OtherKernel | None = None) -> None:
        self.runner, self.spec, self.space, self.other = runner, runner.spec, space, other
        self.has_guards = FRAMEWORKS[self.spec.framework].guarded
        self.times = CallTimes()
        self.precision = runner.precision  # by which cases are judged. A `precision` finding makes it weaker
        # Whether it is known to read outside a tensor, so that every experiment has to look for that.
        self.has_overread = False
        self.flush_alignment = 1  # that of an allocator, once the kernel has proved to need it
        self._has_launched = self.spec.expects_launch

    def can_flush(self, case: Case) -> bool:
        """Whether unmapped pages would test a case. Triton's interpreter checks each address anyway."""
        is_on_host = self.has_guards and self.runner.ran_on.device == "cpu" and not self._has_launched
        return (
            is_on_host and not self.space.op.large_index(case) and self.space.op.cost(case) <= self.space.budget.sample
        )

    @property
    def short_timeout(self) -> float:
        """Seconds enough for anything seen so far. It is for calls on which a hang is expected."""
        slowest = self.times.slowest
        return min(self.runner.limits.timeout, max(10 * slowest, 0.25) if slowest else 5.0)

    def build_inputs(self, case: Case) -> Inputs:
        return build_inputs(self.runner.op, case, self.space.budget)

    def prepare(
        self, case: Case, inputs: Inputs | None = None, precision: Precision | None = None, *, is_whole: bool = False
    ) -> PreparedCase:
        """Makes a case's inputs, unless they are given, and runs its oracle.

        A large case is judged on a sample, unless it `is_whole`. Raises Unsupported if a user's op refuses the case.
        """
        op, precision, conventions = self.runner.op, precision or self.precision, self.spec.conventions
        answers_for = partial(compute_answers, op, precision=precision, conventions=conventions)
        sampled = None if is_whole else choose_sample(self.space, case, answers_for)
        inputs = self.build_inputs(case) if inputs is None else inputs
        if sampled:
            judge: Judge = SampledJudge(op, inputs, case.optional, precision, conventions, *sampled)
        else:
            judge = Judge(op, inputs, case.optional, precision, conventions)
        if growth := grown(op, case, inputs, judge.buffers):
            check_zeros_change_nothing(judge, case, growth)
        return PreparedCase(case, judge, growth)

    def is_unasked(self, case: Case) -> bool:
        """Whether a case has huge tensors although no domain lists them."""
        return case[self.space.strides_field] in self.space.domains[self.space.strides_field].unlisted

    def accepts(self, case: Case) -> bool:
        """Asks whether `requires` holds, for the other kernel of a pair too."""
        (is_accepted,) = self.runner.collect_requires(self.runner.submit_requires([case]))
        return is_accepted and (not self.other or self.other.executor.accepts(self.case_for_other(case)))

    def submit(
        self,
        prepared: PreparedCase,
        fill: MemoryFill = POISONED,
        timeout: float | None = None,
        *,
        wants_listing: bool = False,
    ) -> PendingCall:
        """Queues a call, which starts at `runner.flush` or any wait. Raises Unsupported if it cannot be staged."""
        inputs, buffers = prepared.inputs(fill.dead), prepared.judge.buffers
        fill_bytes = prepared.fill_bytes(fill)
        ticket = self.runner.submit(prepared.case, inputs, buffers, fill_bytes, timeout, wants_listing, fill.flush)
        self.times.calls += 1
        return PendingCall(prepared, ticket)

    def collect(self, pending: PendingCall) -> CallResult:
        """Waits for a call, and returns its result. Raises Unsupported if the target declined the case."""
        outcome = self.runner.collect(pending.ticket)
        self._has_launched |= bool(outcome.launches)
        if outcome.stop:
            self._check_affordable(pending.prepared, outcome.stop)
        if outcome.seconds:
            self.times.record(outcome.seconds)
        result = CallResult(pending.prepared, outcome)
        if outcome.is_partial and (result.failures or outcome.damage):
            raise PartlyRun
        return result

    def _check_affordable(self, prepared: PreparedCase, stop: Failure) -> None:
        """Raises Unaffordable if a call stopped only because its case is so large."""
        case, space = prepared.case, self.space
        if not (prepared.grown or isinstance(case, OptionalCase) or space.op.cost(case) > space.budget.limit):
            return
        if is_out_of_memory(stop):
            raise Unaffordable("a call took more memory than --memory or the machine allows")
        if stop.limit:
            raise Unaffordable("a call needs more time than this run has for it")
        # Nobody has said that it takes such tensors, so it may refuse them. A wrapped index is no refusal.
        if self.is_unasked(case) and stop.kind is Kind.EXCEPTION and not _WRAPPED_INDEX.search(stop.cause):
            raise Unaffordable(f"the kernel raised {stop.exception} at {stop.place}")

    def call(self, prepared: PreparedCase, fill: MemoryFill = POISONED, timeout: float | None = None) -> CallResult:
        """Submits a call and collects it."""
        return self.collect(self.submit(prepared, fill, timeout))

    def agree(self, first: CallResult, second: CallResult, output: str | None = None) -> bool:
        """Whether two calls on the same live inputs gave the same for an output, or else for all."""
        if output is None:
            return all(self.agree(first, second, name) for name in first.prepared.judge.buffers)
        one, other = first.outcome.outputs.get(output), second.outcome.outputs.get(output)
        if one is not None and other is not None:
            if (one.shape, one.dtype) != (other.shape, other.dtype):
                return False
            if one.tobytes() == other.tobytes() or not differences(one, other).any():
                return True
            if not self.spec.atomics:
                return False
        return _outline(first.failure_of(output)) == _outline(second.failure_of(output))

    def case_for_other(self, case: Case) -> Case:
        """Returns the case as the other kernel of a pair sees it, with the prefix on this kernel's knobs instead."""
        assert self.other is not None
        prefixed = {name: knob_of_other(name) for name in self.spec.knobs}
        fields = {prefixed.get(name, name.removeprefix(_OTHER_KNOB)): value for name, value in case.items()}
        return type(case)(case.op, {name: fields[name] for name in self.other.executor.space.fields}, case.optional)

    def call_other(self, prepared: PreparedCase) -> CallResult:
        """Calls the other kernel of a pair on the same inputs. Raises Unsupported if it declines the case."""
        assert self.other is not None
        executor = self.other.executor
        return executor.call(executor.prepare(self.case_for_other(prepared.case), prepared.judge.inputs))


def _outline(failure: Failure | None) -> object:
    """Returns the part of a failure that rounding in another order would not change."""
    if failure is None:
        return None
    return failure.wrong_result or failure.kind, failure.place, failure.exception, failure.limit, failure.non_finite


def open_executors(
    targets: Sequence[tuple[Selected, Space]], hosts: Sequence[Hosts], limits: Limits, *, must_match: bool = False
) -> list[Executor]:
    """Starts the worker of one target, or of both kernels of a pair, each on its own `hosts`.

    Raises Unavailable if a target cannot run here, and UsageError if its set-up is broken.
    """
    runners = []
    for (selected, _), own_hosts in zip(targets, hosts, strict=False):
        if selected.unavailable:
            raise Unavailable(selected.unavailable)
        runners.append(Runner(own_hosts.supervisor(selected), selected.spec, limits))
    alone = [Executor(runner, space) for runner, (_, space) in zip(runners, targets, strict=True)]
    if len(alone) == 1:
        return alone
    (first, second), (first_source, second_source) = alone, (selected.address for selected, _ in targets)
    # Only the first looks for a mismatch, so that it is found once.
    return [
        Executor(first.runner, first.space, OtherKernel(second, second_source, must_match)),
        Executor(second.runner, second.space, OtherKernel(first, first_source, must_match=False)),
    ]
