"""What users type: `[tool.tilefuzz]` in pyproject.toml, and the values of options."""

import json
import math
import os
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilefuzz.core.errors import UsageError, unknown
from tilefuzz.targets.sources import is_file

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"k": 2**10, "m": 2**20, "g": 2**30}
_NUMBER = r"(\d+\.?\d*|\.\d+)"


@dataclass(frozen=True)
class Settings:
    targets: list[str] = field(default_factory=list)
    corpus: Path = Path("tilefuzz-corpus")


def read_settings() -> Settings:
    """From the nearest pyproject.toml at or above the working directory. Its paths are relative to it."""
    here = Path.cwd()
    path = next(
        (each / "pyproject.toml" for each in (here, *here.parents) if (each / "pyproject.toml").is_file()),
        None,
    )
    if path is None:
        return Settings()
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
        tools = tomllib.loads(text).get("tool", {}) if "tilefuzz" in text else {}
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise UsageError(f"cannot read {path}: {error}.") from None
    table = tools.get("tilefuzz", {}) if isinstance(tools, dict) else {}
    if not isinstance(table, dict):
        raise UsageError(f"{path}: tool.tilefuzz must be a table, written [tool.tilefuzz].")
    for key in table.keys() - {"targets", "corpus"}:
        raise UsageError(f"{path}: {unknown('key in [tool.tilefuzz]', key, ['targets', 'corpus'])}")
    targets, corpus = table.get("targets", []), table.get("corpus")
    targets = [targets] if isinstance(targets, str) else targets
    if not isinstance(targets, list) or not all(isinstance(each, str) for each in [*targets, corpus or ""]):
        raise UsageError(f"{path}: in [tool.tilefuzz], targets must be a list of strings and corpus a string.")

    def from_here(target: str) -> str:
        source, separator, name = target.partition("::")
        return os.path.relpath(path.parent / source) + separator + name if is_file(source) else target

    settings = Settings([from_here(each) for each in targets])
    return Settings(settings.targets, Path(os.path.relpath(path.parent / corpus))) if corpus else settings


def parse_time(text: str, option: str) -> float:
    written = text.strip().lower().replace(" ", "")
    written += "s" * bool(re.fullmatch(_NUMBER, written))
    part = rf"{_NUMBER}(ms|min|s|m|h|d)"
    if re.fullmatch(f"(?:{part})+", written):
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, written))
        if 0 < seconds < 1e9:
            return seconds
    raise UsageError(f"{option} {text!r} is not a time above zero. Write it like 90, 45s, 10m or 1h30m.")


def parse_memory(text: str) -> int:
    match = re.fullmatch(rf"{_NUMBER} ?([kmg])(?:i?b)?", text.strip().lower())
    if not match or not 0 < float(match[1]) < math.inf:
        raise UsageError(f"--memory {text!r} is not a size above zero. Write it like 500M or 4G.")
    return int(float(match[1]) * _BYTES[match[2]])


def parse_where(options: list[str], option: str) -> dict[str, Any]:
    """FIELD=A,B for values, FIELD=A..B for a range with both ends, and FIELD=A..B:STEP."""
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
            domains[name] = [_value(each.strip()) for each in re.findall(r"\s*\[[^\]]*\]|[^,]+", written)]
    return domains


def parse_pairs(options: list[str], option: str) -> dict[str, Any]:
    """NAME=VALUE, given once for each name or joined by commas."""
    pairs = [each.partition("=") for text in options for each in text.split(",")]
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
            except ValueError:
                continue
    return text
