"""Reads the structured fields of a finding out of its report, for findings that were saved before they existed.

This is the only code that parses tilefuzz's own English. It matches what those releases wrote, so it never changes
when a message does.
"""

import re
from typing import Any

from tilefuzz.core.failure import Kind

_KINDS_THAT_NAMED_THEIR_OUTPUT = (
    Kind.WRONG_VALUE,
    Kind.PRECISION,
    Kind.WRONG_SHAPE,
    Kind.NONDETERMINISTIC,
    Kind.MISMATCH,
)


def structured_fields(kind: str, report: dict[str, Any], outputs: list[str]) -> dict[str, Any]:
    """Returns the keys `output`, `failure` and `ran_on` of a case.json that lacks them."""
    cause, where, worst, ran_on = (str(report.get(key, "")) for key in ("cause", "where", "worst", "ran_on"))
    named = re.match(r"(\w+)\[", where) or re.match(r"(\w+) has (shape|dtype) ", cause)
    raised = re.match(r"(?:[\w<>]+\.)*(\w+)", cause) if kind == Kind.EXCEPTION else None
    waited = re.match(r"no result after (\d+(?:\.\d+)?) s", cause)
    parts = re.fullmatch(r"(.*?), (\w+ \d.*|through files)", ran_on)
    label, version = parts.groups() if parts else (ran_on, "")
    # For a dependence on memory, the report showed the first output that was wrong, whichever it was that depended.
    is_named = named and named[1] in outputs and (len(outputs) == 1 or kind in _KINDS_THAT_NAMED_THEIR_OUTPUT)
    return {
        "output": named[1] if named and is_named else None,
        "failure": {
            "exception": raised[1] if raised else "",
            "non_finite": bool(re.search(r"(got|expected) -?(nan|inf)", worst)),
            "timeout": float(waited[1]) if waited else None,
        },
        "ran_on": {
            "label": label,
            "version": version,
            "device": next((device for device in ("cuda", "npu", "tpu") if label.startswith(device)), "cpu"),
            "is_interpreted": "Triton interpreter" in label or "Pallas TPU interpreter" in label,
        },
    }
