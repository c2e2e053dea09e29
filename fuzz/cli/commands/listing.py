"""`tilefuzz list`."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from tilefuzz.core.errors import UsageError, unknown
from tilefuzz.core.op import Op
from tilefuzz.core.ops import OPS, find_op
from tilefuzz.corpus.files import reading
from tilefuzz.corpus.store import CASE_FILE, SHIPPED, Corpus, load_record
from tilefuzz.fuzz.cli.commands import CLEAN, PROBLEM
from tilefuzz.fuzz.execute.hosts import BUILTINS, Hosts, Selected
from tilefuzz.fuzz.reporting import json_records
from tilefuzz.fuzz.reporting.op_reference import tables
from tilefuzz.fuzz.reporting.terminal import columns, complain, say


def list_everything(op_name: str | None, configured: list[str], corpus: Corpus, json_path: Path | None) -> int:
    json_records.check_writable(json_path)
    with Hosts() as selection:
        own = [each for argument in configured for each in selection.resolve(argument)]
        every = OPS | {each.spec.op: each.spec.space.op for each in own}
        if op_name and op_name not in every:
            raise unknown("op", op_name, every)
        ops = [every[op_name]] if op_name else list(every.values())
        targets = list({each.address: each for each in own + BUILTINS if op_name in (None, each.spec.op)}.values())
        reasons = _why_unavailable(selection, targets)
    problems: list[str] = []
    saved, shipped = (
        [each for each in _read(source, problems) if op_name in (None, each["op"])] for source in (corpus, SHIPPED)
    )
    if op_name:
        _describe(ops[0])
    else:
        _table("Ops (`tilefuzz list OP` shows arguments and fields)", [(op.name, op.about) for op in ops])
    _table("Targets", [
        (each.address, each.spec.op, f"unavailable: {reason}" if reason else each.spec.about)
        for each, reason in zip(targets, reasons, strict=True)
    ])  # fmt: skip
    for title, entries in (
        (f"Findings in {corpus.root}", saved),
        ("Known faults of built-in targets", shipped),
    ):
        _table(title, [
            (each["id"], each["target"], each["kind"] + " (known)" * bool(each["known"]), each["report"]["smallest"])
            for each in entries
        ])  # fmt: skip
    json_records.write(json_path, {
        "ops": [_op_record(op) for op in ops],
        "targets": [
            {"name": each.spec.name, "op": each.spec.op, "available": not reason,
             "reason": reason, "framework": each.spec.framework, "about": each.spec.about}
            for each, reason in zip(targets, reasons, strict=True)
        ],
        "findings": saved,
    })  # fmt: skip
    for problem in problems:
        complain(problem)
    return PROBLEM if problems else CLEAN


def _why_unavailable(selection: Hosts, targets: list[Selected]) -> list[str | None]:
    """Only a worker can tell whether a device is usable, so one is started for each back end that needs a device."""
    tried: dict[tuple[str, ...], str | None] = {}
    reasons = []
    for each in targets:
        back_end = (each.spec.framework, *each.spec.devices)
        if each.spec.devices and "cpu" not in each.spec.devices and not each.unavailable and back_end not in tried:
            try:
                tried[back_end] = None
                selection.supervisor(each).start(each.spec.declared_as)
            except UsageError as reason:
                tried[back_end] = str(reason)
        reasons.append(each.unavailable or tried.get(back_end))
    return reasons


def _read(corpus: Corpus, problems: list[str]) -> Iterable[json_records.Record]:
    """Checks only what it shows. Checking each case against its op would take ten times as long."""
    for folder in corpus.folder_names():
        try:
            with reading(f"{folder}/{CASE_FILE}"):
                record = json_records.finding_record(saved := load_record(folder), folder)
                shown = [record[key] for key in ("id", "target", "op", "kind")] + [record["report"]["smallest"]]
                if not all(isinstance(each, str) for each in shown):
                    raise TypeError(f"{shown} should all be text")
                if record["op"] not in OPS and "declaration" not in saved:
                    find_op(record["op"])
            yield record
        except UsageError as problem:
            if os.path.exists(f"{folder}/{CASE_FILE}"):  # else a running campaign has just replaced it
                problems.append(str(problem))


def _table(title: str, rows: Sequence[Sequence[str]]) -> None:
    if rows:
        say("\n".join([title, *columns(rows), ""]))


def _describe(op: Op) -> None:
    say(f"{op.name}: {op.about}\n")
    arguments, fields, more = tables(op).values()
    _table("Arguments", arguments)
    rows = []
    for name, meaning, default, opt_in in fields:
        rows += [(name, meaning), ("", f"  {default}" + f"; opt-in: {opt_in}" * bool(opt_in))]
    _table("Fields, with their default domains", rows)
    _table("Also (a convention's default comes first)", more)


def _op_record(op: Op) -> json_records.Record:
    return {
        "name": op.name,
        "about": op.about,
        "arguments": [each.name for each in op.arguments if not each.optional],
        "optional": op.optional,
        "fields": {each.name: {"default": each.default.to_json(), "opt_in": each.opt_in} for each in op.fields},
        "conventions": dict(op.conventions),
        "presets": list(op.presets),
    }
