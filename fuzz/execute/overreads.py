"""Finds reads outside a tensor that change no result, by putting an unmapped page next to it."""

import re
from collections.abc import Collection
from dataclasses import replace

from tilefuzz.core.errors import Unsupported, UsageError
from tilefuzz.core.failure import Failure, Kind
from tilefuzz.core.flush import End, Flush
from tilefuzz.fuzz.execute.case_calls import CaseCalls
from tilefuzz.fuzz.execute.prepared import POISONED
from tilefuzz.targets.runner import Outcome

# numpy's and torch's matrix libraries may load whole vectors at the end of a row. oneDNN's kernels have no file.
_OWN_LIBRARIES = re.compile(r"(^|/)lib((scipy_)?openblas|c?blas\b|mkl_|blis\b|dnnl\b|torch_cpu\b)|^$")
_THEIR_OVERREAD = 256
# What torch's allocator gives, and so what a kernel may take for granted.
USUAL_ALIGNMENT = 64


def _stopped(calls: CaseCalls, flush: Flush, repeat: int = 0) -> Outcome | None:
    """Returns the outcome of a call in this placement, if the call stopped."""
    try:
        outcome = calls.result(replace(POISONED, flush=flush), repeat).outcome
    except (Unsupported, UsageError):  # the case itself has run, so it is the address that is refused
        return None
    return outcome if outcome.stop else None


def shows_overread(calls: CaseCalls, flush: Flush) -> bool:
    """Whether a call stops because of an unmapped page, and not because of where its tensors lie."""
    return bool(_stopped(calls, flush)) and not _stopped(calls, flush._replace(unmapped=()))


def find_overread(calls: CaseCalls, ends: Collection[End]) -> list[Failure]:
    """Returns a failure that names the first tensor which a case reads outside of, at one of these ends."""
    for flush in map(Flush, ends if calls.executor.can_flush(calls.prepared.case) else ()):
        if (first := _stopped(calls, flush)) is None or first.stop is None:
            continue
        if not _stopped(calls, flush, repeat=1):
            return [first.stop]  # it stopped by chance, as it could have on any call
        if first.library is not None and _OWN_LIBRARIES.search(first.library):
            flush = flush._replace(slack=_THEIR_OVERREAD)
        for placement in (flush, flush._replace(alignment=USUAL_ALIGNMENT)):
            if not _stopped(calls, placement):
                break
            if shows_overread(calls, placement):
                return _named(calls, placement)
    return []


def _named(calls: CaseCalls, flush: Flush) -> list[Failure]:
    spec = calls.executor.spec
    for name in (name for name in calls.prepared.op.tensors if name in spec.parameters):
        alone = flush._replace(unmapped=(name,))
        if (outcome := _stopped(calls, alone)) and outcome.stop:
            calls.executor.has_overread = True
            how_far = f"more than {spec.readable_padding} bytes " if spec.readable_padding else ""
            cause = (
                f"reads {how_far}{flush.end} of {name}. The result is right, but an unmapped page there stops the "
                "kernel. If its callers pad their tensors, declare readable_padding=BYTES"
            )
            return [Failure(Kind.OUT_OF_BOUNDS, flush=alone, cause=cause, log=outcome.stop.log)]
    return []
