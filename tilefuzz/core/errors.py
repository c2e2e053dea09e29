"""The exceptions that users meet."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """Wrong usage or a broken set-up. The message names the cause and the fix."""


class Unsupported(Exception):
    """Raised by a target to decline a case, which is then neither a finding nor a pass."""


class Refused(Unsupported):
    """A kernel has declined a case with an assertion of its own."""


class Unaffordable(Unsupported):
    """A case of production size, or with huge tensors, was too much for the kernel or the machine. That is no fault."""


class TooSlow(Unaffordable):
    """An interpreter was finishing one program after another, but would not have finished them all in time."""


class DeviceLost(Unsupported):
    """A case was declined, and has left the device of no use to this worker."""


class PartlyRun(Unsupported):
    """Only the last programs of a huge grid ran. No offset wrapped in them, and nothing else can be said."""

    def __str__(self) -> str:
        return "only the last programs of its huge grid ran, so only their offsets were checked"


def suggestion(name: object, valid: list[str]) -> str:
    """Returns " Did you mean ...?" with the valid name that is closest to a wrong one, or "" if none is close."""
    completions = [candidate for candidate in valid if name and candidate.startswith(str(name))]
    close = sorted(completions, key=len) or difflib.get_close_matches(str(name), valid, n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def unknown(what: str, name: object, valid: Iterable[object]) -> UsageError:
    """Returns the error for a name that is not among the valid ones."""
    names = list(map(str, valid))
    return UsageError(f"unknown {what} {name!r}.{suggestion(name, names)} Valid: {', '.join(names) or 'none'}.")
