"""`tilefuzz list`."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from tilefuzz.core.errors import UsageError, unknown
from tilefuzz.core.op import Op
from tilefuzz.core.ops import OPS, op_in_record
from tilefuzz.corpus.files import reading
from tilefuzz.corpus.store import CASE_FILE, SHIPPED, Corpus, load_record
from tilefuzz.fuzz.cli.commands import CLEAN, PROBLEM
from tilefuzz.fuzz.execute.hosts import BUILTINS, Hosts, Selected
from tilefuzz.fuzz.reporting import json_records
from tilefuzz.fuzz.reporting.op_reference import tables
from tilefuzz.fuzz.reporting.status_table import kind_text
from tilefuzz.fuzz.reporting.terminal import columns, complain, say
from tilefuzz.targets.machine import has_gpu


def list_everything(op_name: str | None, configured: list[str], corpus: Corpus, json_path: Path | None) -> int:
    json_records.check_writable(json_path)
    with Hosts() as hosts:
        own = [selected for argument in configured for selected in hosts.resolve(argument)]
        every = OPS | {selected.spec.op: selected.spec.space.op for selected in own}
        if op_name and op_name not in every:
            raise unknown("op", op_name, every)
        ops = [every[op_name]] if op_name else list(every.values())
        targets = list(
            {selected.address: selected for selected in own + BUILTINS if op_name in (None, selected.spec.op)}.values()
        )
        reasons = _why_unavailable(hosts, targets)
    problems: list[str] = []
    saved, shipped = (
        [record for record in _read(source, problems) if op_name in (None, record["op"])]
        for source in (corpus, SHIPPED)
    )
    if op_name:
        _describe(ops[0])
    else:
        _table("Ops (`tilefuzz list OP` shows arguments and fields)", [(op.name, op.about) for op in ops])
    _table("Targets", [
        (selected.address, selected.spec.op, f"unavailable: {reason}" if reason else selected.spec.about)
        for selected, reason in zip(targets, reasons, strict=True)
    ])  # fmt: skip
    for title, entries in (
        (f"Findings in {corpus.root}", saved),
        ("Known faults of built-in targets", shipped),
    ):
        _table(title, [
            (record["id"], record["target"], kind_text(record), record["report"]["smallest"])
            for record in entries
        ])  # fmt: skip
    json_records.write(json_path, {
        "ops": [_op_record(op) for op in ops],
        "targets": [
            {"name": selected.spec.name, "op": selected.spec.op, "available": not reason,
             "reason": reason, "framework": selected.spec.framework, "about": selected.spec.about}
            for selected, reason in zip(targets, reasons, strict=True)
        ],
        "findings": saved,
    })  # fmt: skip
    for problem in problems:
        complain(problem)
    return PROBLEM if problems else CLEAN


def _why_unavailable(hosts: Hosts, targets: list[Selected]) -> list[str | None]:
    """Returns why each target cannot run, if so. Only a worker can tell for a device, so each back end gets one."""
    tried: dict[tuple[str, ...], str | None] = {}
    reasons = []
    for selected in targets:
        back_end = (selected.spec.framework, *selected.spec.devices)
        if set(selected.spec.devices) == {"cuda"} and not has_gpu():  # a worker takes seconds to say the same
            tried[back_end] = "no GPU is visible on this machine."
        if (
            selected.spec.devices
            and "cpu" not in selected.spec.devices
            and not selected.unavailable
            and back_end not in tried
        ):
            try:
                tried[back_end] = None
                hosts.supervisor(selected).serve(selected.spec, fresh=True)
            except UsageError as reason:
                tried[back_end] = str(reason)
        reasons.append(selected.unavailable or tried.get(back_end))
    return reasons


def _read(corpus: Corpus, problems: list[str]) -> Iterable[json_records.Record]:
    """Yields each finding's record, with only what is shown checked. Checking its case would take ten times as long."""
    for folder in corpus.folder_names():
        try:
            with reading(f"{folder}/{CASE_FILE}"):
                record = json_records.finding_record(saved := load_record(folder), folder)
                shown = [record[key] for key in ("id", "target", "op", "kind")] + [record["report"]["smallest"]]
                if not all(isinstance(value, str) for value in shown):
                    raise TypeError(f"{shown} should all be text")
                op_in_record(saved)  # which refuses an op that this release does not have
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
        rows += [(name, meaning), ("", f"  {default}; opt-in: {opt_in}" if opt_in else f"  {default}")]
    _table("Fields, with their default domains", rows)
    _table("Also (a convention's default comes first)", more)


def _op_record(op: Op) -> json_records.Record:
    return {
        "name": op.name,
        "about": op.about,
        "arguments": [argument.name for argument in op.arguments if not argument.optional],
        "optional": op.optional,
        "fields": {field.name: {"default": field.default.to_json(), "opt_in": field.opt_in} for field in op.fields},
        "conventions": dict(op.conventions),
        "presets": list(op.presets),
    }
