"""What users ask for: on the command line, or in `[tool.tilefuzz]` of pyproject.toml."""

import json
import numbers
import os
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, cast

from tilefuzz.core.errors import UsageError, unknown
from tilefuzz.core.formats import dtype_name
from tilefuzz.fuzz.settings.parsing import parse_memory, parse_time, parse_where
from tilefuzz.targets.devices import Device
from tilefuzz.targets.runner import Limits
from tilefuzz.targets.worker.sources import with_files_changed

DEFAULT_CORPUS = "tilefuzz-corpus"
MOST_JOBS = 1024
_LARGEST_SETTINGS = 2**20


@dataclass(frozen=True)
class Settings:
    """Options as they were written. Whatever is None, or empty, was not given."""

    targets: list[str] = field(default_factory=list)
    corpus: str | None = None
    time: str | None = None
    cases: int | None = None
    seed: int | None = None
    jobs: int | None = None
    cluster: str | None = None
    device: str | None = None
    timeout: str | None = None
    memory: str | None = None
    where: list[str] = field(default_factory=list)
    require_device: bool | None = None
    strict: bool | None = None
    # These come from the command line only.
    force_where: list[str] = field(default_factory=list)
    compile_for: str | None = None
    against: str | None = None
    against_device: str | None = None
    exact: bool | None = None
    time_from: float | None = None  # the seconds that a resumed campaign had run when it was given its `time`

    @staticmethod
    def from_request(request: dict[str, Any]) -> "Settings":
        """Reads what `given` returned, without the keys of later releases. Raises TypeError if a value is amiss."""
        known = {option.name: option.type for option in fields(Settings) if option.name in request}
        for name, wanted in known.items():
            value, is_list = request[name], wanted == list[str]
            if name == "time_from":
                wanted = int | float
            is_valid = isinstance(value, list if is_list else cast(type, wanted))
            if not is_valid or (is_list and not all(isinstance(item, str) for item in value)):
                raise TypeError(f"a campaign has {name}={value!r:.80}")
        return Settings(**{name: request[name] for name in known})

    def given(self) -> dict[str, Any]:
        values = {option.name: getattr(self, option.name) for option in fields(self)}
        return {name: value for name, value in values.items() if value is not None and value != []}

    def over(self, weaker: "Settings") -> "Settings":
        """Fills in what is not given from weaker settings. Giving either time or cases overrides both of theirs."""
        if self.time is not None or self.cases is not None:
            weaker = replace(weaker, time=None, cases=None)
        named = {text.partition("=")[0].strip() for text in (*self.where, *self.force_where)}
        where = [text for text in weaker.where if text.partition("=")[0].strip() not in named] + self.where
        return replace(replace(weaker, **self.given()), where=where)

    def with_paths(self, change: Callable[[str], str]) -> "Settings":
        def changed(target: str) -> str:
            source, separator, name = target.partition("::")
            return with_files_changed(source, change) + separator + name

        targets, against = [changed(target) for target in self.targets], self.against and changed(self.against)
        return replace(self, targets=targets, against=against, corpus=self.corpus and change(self.corpus))

    @property
    def seconds(self) -> float | None:
        return None if self.time is None else parse_time(self.time, "--time") + (self.time_from or 0.0)

    @property
    def limits(self) -> Limits:
        limits = Limits() if self.timeout is None else Limits(parse_time(self.timeout, "--timeout"))
        return limits if self.memory is None else replace(limits, memory=parse_memory(self.memory, "--memory"))


def read_settings(start: Path | None = None) -> Settings:
    """Reads the nearest pyproject.toml at or above a folder. Its paths are relative to that file."""
    here = start or Path.cwd()
    path = next((file for folder in (here, *here.parents) if (file := folder / "pyproject.toml").is_file()), None)
    if path is None:
        return Settings()
    try:
        if path.stat().st_size > _LARGEST_SETTINGS:
            raise UsageError(f"{path} is larger than the limit of {_LARGEST_SETTINGS // 2**20} MiB.")
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
        tools = tomllib.loads(text).get("tool", {}) if "tilefuzz" in text else {}
    except RecursionError:
        raise UsageError(f"cannot read {path}: a value in it is nested too deeply.") from None
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise UsageError(f"cannot read {path}: {error}. Text, such as a time with a unit, needs quotes.") from None
    table = tools.get("tilefuzz", {}) if isinstance(tools, dict) else {}
    if not isinstance(table, dict):
        raise UsageError(f"{path}: tool.tilefuzz must be a table, written [tool.tilefuzz].")
    try:
        settings = settings_from(table, "")
    except (UsageError, RecursionError) as error:
        raise UsageError(f"{path}: {error}") from None
    return settings.with_paths(lambda given: os.path.relpath(path.parent / os.path.expanduser(given)))


def settings_from(table: dict[str, Any], prefix: str) -> Settings:
    """Checks and returns settings that are given by name. Errors name each key with the prefix that its user wrote."""
    values = {}
    for key, value in table.items():
        if (name := key.replace("_", "-")) not in _READERS:
            raise unknown("key in [tool.tilefuzz]", key, _READERS)
        if value is not None:
            values[name.replace("-", "_")] = _READERS[name](prefix + name, value)
    return Settings(**values)


def _text(key: str, value: object) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{key} must be text in quotes, not {value!r}.")
    return value


def _texts(key: str, value: object) -> list[str]:
    return [_text(key, item) for item in (value if isinstance(value, list) else [value])]


def _checked(parse: Callable[[str, str], object]) -> Callable[[str, object], str]:
    def read(key: str, value: object) -> str:
        parse(str(value), key)
        return str(value)

    return read


def _whole(least: int, most: int) -> Callable[[str, object], int]:
    def read(key: str, value: object) -> int:
        written = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
        if not (written.removeprefix("-").isdecimal() and len(written) < 20 and least <= int(written) <= most):
            raise UsageError(f"{key} must be a whole number from {least} to {most}, not {value!r}.")
        return int(written)

    return read


def _flag(key: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{key} must be true or false, not {value!r}.")
    return value


def _where(key: str, table: object) -> list[str]:
    """Returns a table of domains as --where options, so that the two take the same values."""

    def item_text(value: object) -> str:
        if isinstance(value, list | tuple):
            return json.dumps(value, default=str)
        is_plain = isinstance(value, str | numbers.Number | None)
        return str(value) if is_plain else dtype_name(value)

    def domain_text(values: object) -> str:
        if isinstance(values, range) and len(values) > 1:
            return f"{min(values[0], values[-1])}..{max(values[0], values[-1])}:{abs(values.step)}"
        if isinstance(values, Collection) and not isinstance(values, str):
            return ",".join(map(item_text, values))
        return item_text(values)

    if isinstance(table, Mapping):
        table = [f"{name}={domain_text(values)}" for name, values in table.items()]
    parse_where(_texts(key, table), key)
    return _texts(key, table)


_READERS: dict[str, Callable[[str, object], Any]] = {
    "targets": _texts,
    "corpus": _text,
    "time": _checked(parse_time),
    "cases": _whole(1, 10**15),
    "seed": _whole(-(2**63), 2**63 - 1),
    "jobs": _whole(1, MOST_JOBS),
    "cluster": _text,
    "device": _checked(lambda text, _: Device.parse(text)),
    "timeout": _checked(parse_time),
    "memory": _checked(parse_memory),
    "where": _where,
    "require-device": _flag,
    "strict": _flag,
}
