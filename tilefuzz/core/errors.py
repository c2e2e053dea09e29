"""The exceptions that users meet."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """Wrong usage or a broken set-up. The message names the cause and the fix."""


class Unsupported(Exception):
    """Raised by a target to decline a case, which is then neither a finding nor a pass."""


def unknown(what: str, name: object, valid: Iterable[object]) -> UsageError:
    """The error for a name that is not among the valid ones."""
    names = [str(each) for each in valid]
    completions = [each for each in names if name and each.startswith(str(name))]
    close = sorted(completions, key=len) or difflib.get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return UsageError(f"unknown {what} {name!r}.{hint} Valid: {', '.join(names) or 'none'}.")
