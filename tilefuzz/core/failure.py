"""One way in which a kernel went wrong on one case."""

import math
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum

from tilefuzz.core.flush import Flush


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


class Limit(StrEnum):
    """What a call used up before its worker was killed."""

    TIME = "time"
    MEMORY = "memory"


@dataclass(frozen=True)
class Failure:
    """Logic reads the fields down to `timeout`. The four texts are only for people.

    The kind `precision` says here only that weak arithmetic could explain the error. A finding of that kind takes
    evidence that it does.

    Attributes:
        output: the output that is wrong. None if the call as a whole failed, or if it damaged memory.
        place: the tensor that was damaged, the signal, or the line of source that raised.
        exception: the name of the type that was raised.
        wrong_result: whether the output is wrong even when all memory around the inputs is zero. One such bug can show
            as several kinds: reading the wrong page is `reads-dead-memory` if that page is dead, else `wrong-value`.
        non_finite: whether a wrong element, or its true value, is NaN or infinite.
        is_gross: whether some error is about as large as the results themselves.
        index: the position of the worst element.
        ratio: its error over its bound, if it has one.
        limit: the limit that the call exceeded, if any.
        flush: for a read outside a tensor, the placement in which it crashes.
        timeout: for a hang, the seconds that the call was given.
    """

    kind: Kind
    _: KW_ONLY
    output: str | None = None
    place: str = ""
    exception: str = ""
    wrong_result: bool = False
    non_finite: bool = False
    is_gross: bool = False
    index: tuple[int, ...] = ()
    ratio: float = field(default=math.inf, compare=False)
    metrics: dict[str, float] = field(default_factory=dict, compare=False)
    limit: Limit | None = None
    flush: Flush | None = field(default=None, compare=False)
    timeout: float | None = None
    cause: str = ""
    where: str = ""
    worst: str = ""
    log: str = ""

    @property
    def slow_to_repeat(self) -> bool:
        """Whether every repeat takes a timeout, or gigabytes."""
        return self.limit is not None
