"""The values of options, as users write them."""

import json
import math
import re
from typing import Any

from tilefuzz.core.errors import UsageError

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"k": 2**10, "m": 2**20, "g": 2**30}
_NUMBER = r"(\d+\.?\d*|\.\d+)"


def parse_time(text: str, option: str) -> float:
    written = text.strip().lower().replace(" ", "")
    if re.fullmatch(_NUMBER, written):
        written += "s"
    part = rf"{_NUMBER}(ms|min|s|m|h|d)"
    if re.fullmatch(f"(?:{part})+", written):
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, written))
        if 0 < seconds < 1e9:
            return seconds
    raise UsageError(f"{option} {text!r} is not a time above zero. Write it like 90, 45s, 10m or 1h30m.")


def parse_memory(text: str, option: str) -> int:
    match = re.fullmatch(rf"{_NUMBER} ?([kmg])(?:i?b)?", text.strip().lower())
    if not match or not 0 < float(match[1]) < math.inf:
        raise UsageError(f"{option} {text!r} is not a size above zero. Write it like 500M or 4G.")
    return int(float(match[1]) * _BYTES[match[2]])


def parse_where(options: list[str], option: str) -> dict[str, Any]:
    """Reads FIELD=A,B for values, FIELD=A..B for a range with both ends, and FIELD=A..B:STEP."""
    domains: dict[str, Any] = {}
    for text in options:
        name, equals, written = (part.strip() for part in text.partition("="))
        if not (name and equals and written):
            raise UsageError(f"{option} {text!r} must look like dtype=float16,bfloat16 or cols=1..64.")
        if name in domains:
            raise UsageError(f"{option} names {name} twice. List its values once: {name}=A,B.")
        if match := re.fullmatch(r"(\d{1,18})\.\.(\d{1,18})(?::([1-9]\d{0,17}))?", written):
            domains[name] = range(int(match[1]), int(match[2]) + 1, int(match[3] or 1))
        else:
            # A bracketed item stays whole: it is a knob's tuple, or a list of lengths as a finding prints it.
            domains[name] = [_value(item.strip()) for item in re.findall(r"\s*\[[^\]]*\]|[^,]+", written)]
    return domains


def parse_pairs(options: list[str], option: str) -> dict[str, Any]:
    """Reads NAME=VALUE, given once for each name or joined by commas."""
    pairs = [pair.partition("=") for text in options for pair in text.split(",")]
    if not all(name.strip() and value.strip() for name, _, value in pairs):
        raise UsageError(f"{option} takes NAME=VALUE, not {' '.join(options)!r}.")
    return {
        name.strip(): value.strip() if option == "--convention" else _value(value.strip()) for name, _, value in pairs
    }


def _value(text: str) -> Any:
    words = {"none": None, "null": None, "true": True, "false": False}
    if text.lower() in words:
        return words[text.lower()]
    if re.fullmatch(r"\[.*\]|[-+]?[\d_.]+(e[-+]?\d+)?", text):
        for parse in (int, float, json.loads):
            try:
                return parse(text)
            except (ValueError, RecursionError):
                continue
    return text
