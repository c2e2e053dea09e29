"""Reproduces a kernel's failure: python repro.py [KERNEL_FILE]. It exits 0 once the kernel is right."""

# KNOWN torch.sdpa · attention · wrong-value · 27a54947 · seen 75 times in 500 cases
# known       With is_causal and a scale of 0 or less, the result is NaN.
# smallest    dtype=float16 seq_len=[2] scale=0.0 causal=True values=ones
# where       out[batch=0, head=0, query=0, dim=0]: 1 of 1 elements
# worst       got nan, expected 1.0, allowed ±0.00098
# passes if   seq_len=[1], or scale=default, or causal=False;  no effect: dtype, batch, kv_heads, group, head_dim, q_len
# memory      guards intact, inputs unchanged, same result 3 of 3 times
# ran on      cpu, torch 2.13.0+cpu
# replay      tilefuzz replay 27a54947 --target torch.sdpa

import faulthandler, importlib, json, os, sys, types
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors

CASE = {'source': 'torch.sdpa',
 'source_from_here': '../torch.sdpa',
 'kernel': 'torch.sdpa',
 'device': 'cpu',
 'interpret': False,
 'call': {'tensors': {'v': ('v', 'float16', (1, 1, 2, 1), (2, 2, 1, 1), 0),
                      'k': ('k', 'float16', (1, 1, 2, 1), (2, 2, 1, 1), 0),
                      'q': ('q', 'float16', (1, 1, 1, 1), (1, 1, 1, 1), 0)},
          'scalars': {'scale': 0.0, 'causal': True},
          'knobs': {}},
 'calm_call': None,
 'earlier_calls': [],
 'guard_byte': 255,
 'atomics': False,
 'repeats': 1,
 'outputs': {'out': ''},
 'shapes': {'out': (1, 1, 1, 1)},
 'dtypes': {'out': ['float16', 'float32']}}
HERE, GUARD, OUTPUTS = Path(__file__).parent, 2**20, CASE["outputs"]
DTYPES = {'F16': 'float16', 'U8': 'uint8', 'F64': 'float64'}
DATA = {
    name: np.frombuffer(each["data"], DTYPES[each["dtype"]]).reshape(each["shape"])
    for name, each in safetensors.deserialize((HERE / "repro.safetensors").read_bytes())
}
faulthandler.enable()

if CASE["interpret"]:
    os.environ["TRITON_INTERPRET"] = "1"
import torch


def run(function, buffers, views):
    copies, tensors = {name: torch.from_numpy(each).to(CASE["device"]) for name, each in buffers.items()}, {}
    for name, view in views.items():
        memory = copies[name][view.ctypes.data - buffers[name].ctypes.data :].view(getattr(torch, view.dtype.name))
        tensors[name] = memory.as_strided(view.shape, [step // view.itemsize for step in view.strides])
    results = function(tensors)
    for name, copy in copies.items():
        buffers[name][:] = copy.cpu().numpy()
    return [to_numpy(each) for each in results]


def to_numpy(result):
    if not isinstance(result, torch.Tensor):
        return np.asarray(result)
    data = result.detach().cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    return data.view(str(result.dtype).removeprefix("torch.")).reshape(result.shape)


import tilefuzz.targets.builtin  # this kernel's wrapper is one of tilefuzz's own

(declared,) = (each for each in tilefuzz.targets.declare.DECLARED if each.spec.name == CASE["kernel"])
kernel, knob = declared.function, lambda name, label: declared.with_knob_values({name: label})[name]


def listed(result):
    names = [name for name, holder in OUTPUTS.items() if not holder]
    if len(names) > 1 and isinstance(result, dict):
        return [result.get(name) for name in names]
    return result if len(names) > 1 and isinstance(result, (tuple, list)) else [result]


def call(record, guard_byte, fresh_byte):
    """Calls the kernel on tensors that lie between guards. Returns its outputs, and the inputs that it damaged."""
    buffers, views = {}, {}
    for name, (key, dtype, shape, strides, offset) in record["tensors"].items():
        size, span = np.dtype(dtype).itemsize, offset + max(step * length for step, length in zip(strides, shape))
        buffers[name] = np.full(2 * GUARD + size * span, 0x3D if name in OUTPUTS.values() else guard_byte, np.uint8)
        views[name] = np.ndarray(shape, dtype, buffers[name], GUARD + offset * size, [step * size for step in strides])
        views[name][...] = DATA[key] if key else np.full(size, fresh_byte, np.uint8).view(dtype)
    before = {name: (buffers[name].tobytes(), views[name].copy()) for name in views}
    knobs = {name: knob(name, label) for name, label in record["knobs"].items()}
    results = iter(run(lambda tensors: listed(kernel(**tensors, **record["scalars"], **knobs)), buffers, views))
    outputs = {name: np.array(views[holder] if holder else next(results, 0), ndmin=1) for name, holder in OUTPUTS.items()}
    for holder in filter(None, OUTPUTS.values()):
        views[holder][...] = before[holder][1]
    return outputs, [name for name in views if buffers[name].tobytes() != before[name][0]]


def check(name, got):
    if got.shape != CASE["shapes"][name] or got.dtype.name not in CASE["dtypes"][name]:
        sys.exit(f"FAIL: {name} is {got.dtype}{got.shape}, not {' or '.join(CASE['dtypes'][name])}{CASE['shapes'][name]}")
    got = got.reshape(-1)[DATA[f"{name}.order"]] if f"{name}.order" in DATA else got
    key, bits = f"{name}.{got.dtype.name}", got.view(f"u{got.itemsize}")
    value, below, above = (DATA[f"{key}.{part}"] for part in ("exact", "below", "above"))  # for each right answer
    with np.errstate(all="ignore"):
        got = DATA["hifloat8"][got] if got.dtype == np.uint8 else got.astype(float)
        right = (abs(got - value) <= np.where(got < value, below, above)).any(0)
    for special, allowed in zip(DATA[f"{key}.specials"], DATA[f"{key}.special_allowed"]):
        right |= (allowed > 0) & (np.isnan(got) if np.isnan(special) else got == special)
    if f"{key}.bits" in DATA:
        right = bits == DATA[f"{key}.bits"].view(bits.dtype)
    if not right.all():
        at = tuple(map(int, np.argwhere(~right)[0]))
        sys.exit(f"FAIL: {np.sum(~right)} of {right.size} elements are wrong. {name}{list(at)} is {got[at]:.9g}, "
                 f"expected {value[0][at]:.9g} within {above[0][at]:.2g}")



for earlier in CASE["earlier_calls"]:
    call(earlier, CASE["guard_byte"], 0xFF)
for _ in range(CASE["repeats"]):
    first, damaged = call(CASE["call"], CASE["guard_byte"], 0xFF)
    if damaged:
        sys.exit(f"FAIL: the kernel changed an input, or wrote outside a tensor: {', '.join(damaged)}")
    for name, got in first.items():
        check(name, got)
    for name, got in call(CASE["calm_call"] or CASE["call"], 0, 0)[0].items():
        check(name, got)
        if not CASE["atomics"] and not np.array_equal(got.astype(float), first[name].astype(float), equal_nan=True):
            sys.exit(f"FAIL: {name} changed on a second call, in which only memory that must not matter was different")
print("ok: the kernel is right on this case")
