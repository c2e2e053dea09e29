"""Short runs as pytest items."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from tilefuzz.core.errors import UsageError
from tilefuzz.fuzz.pytest_plugin import COLLECTED, CONFIGS
from tilefuzz.targets.devices import is_in_worker

__all__ = ["smoke"]


def smoke(
    kernel: Callable[..., Any] | str,
    *,
    cases: int | None = None,
    time: float | str | None = None,
    seed: int | None = None,
) -> Callable[..., None]:
    """Returns a pytest test that replays a kernel's saved findings and then fuzzes it, as items that xdist spreads.

    Assign it to a name that starts with `test`. pytest's --tilefuzz-* options outrank these arguments, which
    outrank [tool.tilefuzz].

    Args:
        kernel: a function under `@tilefuzz.target`, or a TARGET as on the command line, with a path from the rootdir.
        cases: how many to run on each target. 200, unless `time` is given.
        time: the most to spend on each target, in seconds or written like "5m".
        seed: the same seed gives the same cases. 0 by default.
    """
    if is_in_worker():
        return lambda: None
    if CONFIGS and CONFIGS[-1] in COLLECTED and sys._getframe(1).f_code.co_flags & inspect.CO_OPTIMIZED:
        raise UsageError("smoke makes a test and runs nothing. Outside any function, write test_NAME = smoke(...).")
    from tilefuzz.fuzz.smoke.items import test_of

    return test_of(kernel, {"cases": cases, "time": time, "seed": seed})
