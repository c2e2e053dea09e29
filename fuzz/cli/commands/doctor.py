"""`tilefuzz doctor`."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from tilefuzz.core.errors import Unsupported, UsageError
from tilefuzz.fuzz.cli.commands import CLEAN, PROBLEM
from tilefuzz.fuzz.execute.case_calls import CaseCalls
from tilefuzz.fuzz.execute.checks import run_all_checks
from tilefuzz.fuzz.execute.executor import open_executors
from tilefuzz.fuzz.execute.hosts import BUILTINS, Hosts, Selected
from tilefuzz.fuzz.reporting import json_records
from tilefuzz.fuzz.reporting.terminal import complain, count, say
from tilefuzz.targets.devices import Device, Unavailable, installed
from tilefuzz.targets.frameworks import EXTRAS, install_hint
from tilefuzz.targets.machine import has_gpu, has_tpu
from tilefuzz.targets.runner import Limits

# Each back end, a built-in target that exercises it, and the device.
_BACK_ENDS = {
    "torch on the CPU": ("torch.add", Device("cpu")),
    "torch on CUDA": ("torch.add", Device("cuda")),
    "torch on an Ascend NPU": ("npu.add", Device("npu")),
    "Triton's interpreter": ("triton.paged_attention", Device("cpu")),
    "Triton on a GPU": ("triton.paged_attention", Device("cuda")),
    "Triton's compiler (--compile-for)": ("triton.paged_attention", Device("cpu", compile_for="sm90")),
    "PyPTO's interpreter": ("pypto.paged_mla", Device("cpu")),
    "PyPTO on an Ascend NPU": ("pypto.paged_mla", Device("npu")),
    "jax and the Pallas TPU interpreter": ("pallas.tpu_add", Device("cpu")),
    "jax on a GPU": ("jax.add", Device("cuda")),
    "Pallas on a TPU": ("pallas.tpu_add", Device("tpu")),
    "the TPU compiler (--compile-for)": ("pallas.tpu_add", Device("cpu", compile_for="v5e")),
}
_FIRST_CALL = Limits(timeout=300.0)  # it may have to compile


def check_machine(wanted: Device, json_path: Path | None) -> int:
    json_records.check_writable(json_path)
    by_name, rows = {selected.spec.name: selected for selected in BUILTINS}, []
    for name, (target, device) in _BACK_ENDS.items():
        if wanted.kind in (None, device.kind):
            selected = replace(by_name[target], device=replace(device, index=wanted.index))
            row: json_records.Record = {"name": name} | _try(selected, is_required=bool(wanted.kind))
            rows.append(row)
            details = "".join(f"\n  {label}: {outcome}" for label, outcome in row["checks"].items())
            say(f"{row['status']} {name} · {row['about']}{details}")
    needed = Counter(module for selected in BUILTINS for module in selected.spec.needs)
    missing = sorted(module for module in needed if module not in EXTRAS and not installed(module))
    for module in missing:
        say(f"SKIPPED {count(needed[module], 'more built-in target')} · {install_hint(module)}")
    json_records.write(json_path, {"back_ends": rows, "missing": missing})
    if wanted.kind and not any(row["status"] == "ok" for row in rows):
        complain(f"nothing runs on {wanted}. The lines above say why.")
        return PROBLEM
    return CLEAN


def _try(selected: Selected, *, is_required: bool) -> json_records.Record:
    """Runs one case on a built-in target, and says how that went."""
    device, space = selected.device, selected.spec.space
    # Looking for an absent device through a framework takes seconds.
    if not is_required and not {"cuda": has_gpu, "tpu": has_tpu}.get(str(device.kind), lambda: True)():
        return {"status": "SKIPPED", "about": "this machine shows no such device.", "checks": {}}
    reason = selected.unavailable or (device.tpu_generation and not installed("libtpu") and install_hint("libtpu"))
    if reason:
        return {"status": "SKIPPED", "about": reason, "checks": {}}
    case = space.nearest_valid({"values": "normal", "rows": 8, "cols": 128, "seq_len": [40]})
    assert case is not None
    try:
        with Hosts() as hosts:
            (executor,) = open_executors([(selected, space)], [hosts], _FIRST_CALL)
            checks = dict(executor.runner.supervisor.handshake.checks)
            failures = run_all_checks(CaseCalls(executor, executor.prepare(case)))
    except (UsageError, Unsupported) as problem:
        status = "SKIPPED" if isinstance(problem, Unavailable) else "FAILED"
        return {"status": status, "about": str(problem), "checks": {}}
    about = str(executor.runner.ran_on)
    if device.kind != "cpu":
        about += f", precision profile {executor.runner.precision.device}"
    if failures:
        about += f"; {selected.spec.name} gave {failures[0].kind}: {failures[0].cause or failures[0].worst}"
    return {"status": "FAILED" if failures else "ok", "about": about, "checks": checks}
