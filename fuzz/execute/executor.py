"""One kernel call and its verdict."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.failure import Failure, Kind
from tilefuzz.core.formats import Array, decoded
from tilefuzz.core.space import Space
from tilefuzz.corpus.finding import Finding
from tilefuzz.corpus.store import Recipes
from tilefuzz.oracles.verdict import Judge
from tilefuzz.strategies.inputs import RECIPE_VERSION, build, fill_dead
from tilefuzz.targets.frameworks import FRAMEWORKS
from tilefuzz.targets.runner import Fills, Outcome, Runner

RECIPES = Recipes(RECIPE_VERSION, build)
RIVAL_KNOB = "against."

# Repeated, these bytes are NaN, a huge number, and an ordinary number in every float format.
_NAN, _HUGE, _ORDINARY = 0xFF, 0x7B, 0x3C


class Level(Enum):
    CALM = auto()  # zeros
    MILD = auto()  # ordinary numbers, which change a result only if they are really used
    LOUD = auto()  # poison


@dataclass(frozen=True)
class MemoryFill:
    """The three sorts of memory on which no result may depend."""

    dead: Level
    guard: Level
    fresh: Level


LOUD = MemoryFill(Level.LOUD, Level.LOUD, Level.LOUD)
CALM = MemoryFill(Level.CALM, Level.CALM, Level.CALM)


@dataclass
class PreparedCase:
    """A case with its inputs and their oracle."""

    case: Case
    judge: Judge

    @cached_property
    def dead(self) -> dict[str, Array]:
        return self.judge.op.dead(self.judge.inputs)

    def inputs(self, level: Level = Level.LOUD) -> Inputs:
        inputs = dict(self.judge.inputs)
        if level is not Level.LOUD:
            for name, mask in self.dead.items():
                inputs[name] = inputs[name].copy()
                fill_dead(inputs[name], mask, "zeros" if level is Level.CALM else "noise")
        return inputs


@dataclass
class CallResult:
    subject: PreparedCase
    outcome: Outcome

    @cached_property
    def failure(self) -> Failure | None:
        """What is wrong with the call or its outputs, leaving damage to memory aside."""
        judge, outputs = self.subject.judge, self.outcome.outputs
        if self.outcome.stop:
            return self.outcome.stop
        for name, got in outputs.items():
            if problem := judge.misshapen(name, got):
                return Failure(Kind.WRONG_SHAPE, name, problem)
        # Only the first wrong output counts: a wrong result nearly always spoils the lse as well.
        for name, got in outputs.items():
            if mismatch := judge.mismatch(name, got):
                kind = Kind.PRECISION if judge.weaker_arithmetic_explains(name, got, mismatch) else Kind.WRONG_VALUE
                return Failure(
                    kind, name, where=mismatch.where, worst=mismatch.worst, wrong_result=True,
                    non_finite=mismatch.non_finite, is_gross=mismatch.is_gross,
                    index=mismatch.index, metrics=mismatch.metrics,
                )  # fmt: skip
        return None


def loud_guard(case: Case) -> int:
    """A maximum may skip NaN, and a zero weight hides a huge number, so guards take turns."""
    return _HUGE if case["seed"] % 2 else _NAN


def differences(a: Array, b: Array) -> Array:
    """By value: zeros of either sign are equal, and so are all NaNs."""
    a, b = decoded(a), decoded(b)
    differ: Array = (a != b) & ~(np.isnan(a) & np.isnan(b))
    return differ


@dataclass(frozen=True)
class Rival:
    """The kernel that a lab's own is run against."""

    executor: "Executor"
    source: str
    exact: bool


class Executor:
    """A target, the space it is fuzzed in, and the means to try a case on it."""

    def __init__(self, runner: Runner, space: Space) -> None:
        self.runner, self.spec, self.space = runner, runner.spec, space
        self.framework = FRAMEWORKS[self.spec.framework]
        self.rival: Rival | None = None
        self.calls = 0
        self.fastest, self.slowest = math.inf, 0.0  # seconds, of the calls that returned
        self.timeout: float | None = None  # replaces the user's for a while

    @property
    def ran_on(self) -> str:
        return self.runner.ran_on

    @property
    def compiles(self) -> bool:
        """Whether a new shape usually means a compilation."""
        return bool(self.runner.supervisor.handshake["compiles"]) if self.spec.compiles is None else self.spec.compiles

    @property
    def version(self) -> str:
        return self.runner.version

    @property
    def short_timeout(self) -> float:
        """Long enough for anything seen so far. For calls where a hang would be no news."""
        return min(self.runner.limits.timeout, max(10 * self.slowest, 0.25) if self.slowest else 5.0)

    def subject(self, case: Case, inputs: Inputs | None = None) -> PreparedCase:
        """Raises Unsupported if a user's op has no inputs for the case."""
        inputs, precision = self.build(case) if inputs is None else inputs, self.runner.precision
        judge = Judge(self.space.op, inputs, case.optional, precision, self.spec.conventions, self.runner.definition)
        return PreparedCase(case, judge)

    def build(self, case: Case) -> Inputs:
        return build(case, self.runner.definition)

    def turned(self, case: Case) -> Case:
        """The same case as the rival sees it: each has the other's knobs under a prefix."""
        names = {name: RIVAL_KNOB + name for name in self.spec.knobs}
        fields = {names.get(name, name.removeprefix(RIVAL_KNOB)): value for name, value in case.items()}
        order = self.rival.executor.space.fields if self.rival else fields
        return Case(case.op, {name: fields[name] for name in order}, case.optional)

    def accepts(self, case: Case) -> bool:
        """Whether `requires` holds, for the rival too."""
        return self.runner.accepts(case) and (not self.rival or self.rival.executor.runner.accepts(self.turned(case)))

    def why_blind_to(self, finding: Finding) -> str | None:
        """Some findings cannot show in every set-up, and must not pass for fixed there."""
        if finding.kind == Kind.MISMATCH and not (self.rival and self.rival.exact):
            other = finding.against.source if finding.against else "TARGET"
            return f"a mismatch needs the other kernel. Name it with --against {other}"
        on_cpu = self.runner.ran_on.startswith("cpu") and not self.runner.supervisor.device.compile_for
        if finding.kind == Kind.COMPILE_ERROR and on_cpu:
            return "nothing is compiled for a device here. Use its device, or --compile-for"
        return None

    def observe(self, subject: PreparedCase, surroundings: MemoryFill = LOUD) -> CallResult:
        """Raises Unsupported if the target declines the case."""
        fills = Fills(
            float_guard={Level.CALM: 0, Level.MILD: _ORDINARY, Level.LOUD: loud_guard(subject.case)}[
                surroundings.guard
            ],
            integer_guard=_HUGE if surroundings.guard is Level.LOUD else 0,
            fresh={Level.CALM: 0, Level.MILD: _ORDINARY, Level.LOUD: _NAN}[surroundings.fresh],
        )
        specs = subject.judge.specs
        self.calls += 1
        outcome = self.runner.call(subject.case, subject.inputs(surroundings.dead), fills, self.timeout, specs)
        self.fastest, self.slowest = min(self.fastest, outcome.seconds or math.inf), max(self.slowest, outcome.seconds)
        return CallResult(subject, outcome)

    def agree(self, a: CallResult, b: CallResult) -> bool:
        """Whether two calls on the same live inputs had the same effect."""
        first, second = a.outcome.outputs, b.outcome.outputs
        if first and second:
            if any((first[name].shape, first[name].dtype) != (each.shape, each.dtype) for name, each in second.items()):
                return False
            if all(_same(first[name], each) for name, each in second.items()):
                return True
            if not self.spec.atomics:
                return False
        return _verdict(a.failure) == _verdict(b.failure)


def _same(a: Array, b: Array) -> bool:
    return a.tobytes() == b.tobytes() or not differences(a, b).any()


def _verdict(failure: Failure | None) -> object:
    return failure and (failure.signature, failure.non_finite)
