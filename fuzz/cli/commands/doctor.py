"""`tilefuzz doctor`."""

from dataclasses import replace
from pathlib import Path

from tilefuzz.core.errors import Unsupported, UsageError
from tilefuzz.fuzz.cli.commands import CLEAN, PROBLEM
from tilefuzz.fuzz.execute.checks import examine
from tilefuzz.fuzz.execute.executor import Executor
from tilefuzz.fuzz.execute.hosts import BUILTINS, Hosts, Selected
from tilefuzz.fuzz.reporting import json_records
from tilefuzz.fuzz.reporting.terminal import complain, count, say
from tilefuzz.targets.devices import Device, Unavailable, has_gpu, has_tpu, installed
from tilefuzz.targets.frameworks import EXTRAS, install_hint
from tilefuzz.targets.runner import Limits, Runner

# Each back end, a built-in target that exercises it, and the device.
_BACK_ENDS = {
    "torch on the CPU": ("torch.add", Device("cpu")),
    "torch on CUDA": ("torch.add", Device("cuda")),
    "torch on an Ascend NPU": ("npu.add", Device("npu")),
    "Triton's interpreter": ("triton.paged_attention", Device("cpu")),
    "Triton on a GPU": ("triton.paged_attention", Device("cuda")),
    "jax and the Pallas TPU interpreter": ("pallas.tpu_add", Device("cpu")),
    "jax on a GPU": ("jax.add", Device("cuda")),
    "Pallas on a TPU": ("pallas.tpu_add", Device("tpu")),
    "the TPU compiler (--compile-for)": ("pallas.tpu_add", Device("cpu", compile_for="v5e")),
}
_FIRST_CALL = Limits(timeout=300.0)  # it may have to compile


def examine_machine(wanted: Device, json_path: Path | None) -> int:
    json_records.check_writable(json_path)
    by_name, rows = {each.spec.name: each for each in BUILTINS}, []
    with Hosts() as selection:
        for name, (target, device) in _BACK_ENDS.items():
            if wanted.kind in (None, device.kind):
                selected = replace(by_name[target], device=replace(device, index=wanted.index))
                row: json_records.Record = {"name": name} | _try(selection, selected, insist=bool(wanted.kind))
                rows.append(row)
                details = "".join(f"\n  {label}: {outcome}" for label, outcome in row["checks"].items())
                say(f"{row['status']} {name} · {row['about']}{details}")
    missing = {
        module for each in BUILTINS for module in each.spec.needs if module not in EXTRAS and not installed(module)
    }
    for module in sorted(missing):
        more = count(sum(module in each.spec.needs for each in BUILTINS), "more built-in target")
        say(f"SKIPPED {more} · {install_hint(module)}")
    json_records.write(json_path, {"back_ends": rows, "missing": sorted(missing)})
    if wanted.kind and not any(row["status"] == "ok" for row in rows):
        complain(f"nothing runs on {wanted}. The lines above say why.")
        return PROBLEM
    return CLEAN


def _try(selection: Hosts, selected: Selected, *, insist: bool) -> json_records.Record:
    device = selected.device
    # Looking for an absent device through a framework takes seconds.
    if not insist and not {"cuda": has_gpu, "tpu": has_tpu}.get(str(device.kind), lambda: True)():
        return {"status": "SKIPPED", "about": "this machine shows no such device.", "checks": {}}
    reason = selected.unavailable or (device.compile_for and not installed("libtpu") and install_hint("libtpu"))
    if reason:
        return {"status": "SKIPPED", "about": reason, "checks": {}}
    try:
        executor = Executor(Runner(selection.supervisor(selected), selected.spec, _FIRST_CALL), selected.spec.space)
        checks = executor.runner.supervisor.handshake["checks"]
        case = executor.space.nearest_valid({"values": "normal", "rows": 8, "cols": 128, "seq_len": [40]})
        assert case is not None
        failures = examine(executor, executor.subject(case))
    except (UsageError, Unsupported) as problem:
        return {
            "status": "SKIPPED" if isinstance(problem, Unavailable) else "FAILED",
            "about": str(problem),
            "checks": {},
        }
    about = f"{executor.ran_on}, {executor.version}" + f", precision profile {executor.runner.precision.device}" * (
        device.kind != "cpu"
    )
    about += "".join(f"; {selected.spec.name} gave {each.kind}: {each.cause or each.worst}" for each in failures[:1])
    return {"status": "FAILED" if failures else "ok", "about": about, "checks": checks}
