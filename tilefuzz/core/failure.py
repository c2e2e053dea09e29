"""One way in which a kernel went wrong on one case."""

from dataclasses import dataclass, field
from enum import StrEnum


class Kind(StrEnum):
    WRONG_VALUE = "wrong-value"
    PRECISION = "precision"
    READS_DEAD_MEMORY = "reads-dead-memory"
    UNWRITTEN_OUTPUT = "unwritten-output"
    OUT_OF_BOUNDS = "out-of-bounds"
    INPUT_MODIFIED = "input-modified"
    WRONG_SHAPE = "wrong-shape"
    NONDETERMINISTIC = "nondeterministic"
    RACE = "race"
    MISMATCH = "mismatch"
    EXCEPTION = "exception"
    CRASH = "crash"
    HANG = "hang"
    COMPILE_ERROR = "compile-error"


@dataclass(frozen=True)
class Failure:
    kind: Kind
    place: str = ""  # an output, an argument, a signal or a line of source
    cause: str = ""
    where: str = ""
    worst: str = ""
    log: str = ""
    # Wrong even when all memory around the inputs is zero. One fault of this sort can take several
    # kinds: reading the wrong page is `reads-dead-memory` if that page is dead, else `wrong-value`.
    wrong_result: bool = False
    non_finite: bool = False
    is_gross: bool = False  # some error is as large as the results themselves
    index: tuple[int, ...] = ()  # of the worst element
    metrics: dict[str, float] = field(default_factory=dict, compare=False)
    slow_to_repeat: bool = False  # every repeat takes a timeout, or gigabytes

    @property
    def signature(self) -> tuple[str, str]:
        """What shrinking must preserve."""
        return ("wrong-result" if self.wrong_result else self.kind, self.place)
