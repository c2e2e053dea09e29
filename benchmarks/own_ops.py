"""Six ops that are declared from plain references: their false alarms, and their faults found against the built-ins'.

Arguments, if any, name the ops to run. Each faulty kernel's own line goes to stderr.
"""

import sys

from common import fuzz, in_parallel, samples

SOUND_CASES, SHORT, LONG = 10_000, 150, 2000

kernels = {spec.name: target for target, spec in samples("redeclared").items()}


def is_found(name: str) -> bool:
    findings = fuzz(kernels[name], SHORT, 1)["findings"] or fuzz(kernels[name], LONG, 1)["findings"]
    found = [f"{each['kind']} at case {each['found_at_case']}" for each in findings]
    print(f"{name}: {', '.join(found) or 'MISSED'}", file=sys.stderr, flush=True)
    return bool(findings)


print("| Op | Sound kernels | Cases | False alarms | Undecided | Faults | Found | By the built-in | By both |")
print("|---" * 9 + "|")
for op in sys.argv[1:] or ["softmax", "rms_norm", "matmul", "rope", "swiglu", "attention"]:
    sound = [target for name, target in kernels.items() if name.startswith(f"sound_{op}")]
    runs = in_parallel(fuzz, sound, [-(-SOUND_CASES // len(sound))] * len(sound), range(1, len(sound) + 1))
    cases, undecided = (sum(run[key] for run in runs) for key in ("cases", "vacuous"))
    alarms = [finding for run in runs for finding in run["findings"]]
    for finding in alarms:
        print(finding, file=sys.stderr)
    faulty = [name for name in kernels if name.startswith((op, f"builtin_{op}"))]
    found = {name for name, verdict in zip(faulty, in_parallel(is_found, faulty), strict=True) if verdict}
    own = [name for name in faulty if name.startswith(op)]
    by_builtin = [name for name in own if f"builtin_{name}" in found]
    compared = [len(by_builtin), len(found & {*by_builtin})] if len(own) < len(faulty) else ["no such op", ""]
    row = [op, len(runs), f"{cases:,}", len(alarms), f"{undecided / cases:.1%}", len(own), len(found & {*own})]
    print(f"| {' | '.join(map(str, row + compared))} |", flush=True)
