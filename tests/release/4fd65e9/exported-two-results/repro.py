"""Reproduces a kernel's failure: python repro.py [KERNEL_FILE]. It exits 0 once the kernel is right."""

# FAIL second_result_wrong · scale_and_halve · wrong-value · 764575c6 · seen 32 times in 60 cases
# smallest    dtype=float32 m=4 n=1 values=ones
# where       halves[m=all]: 4 of 4 elements
# worst       got 4.0, expected 3.0, at [m=0]
# errors      MERE 0.583, MARE 1, RMSE 1
# fails if    m > 3  (on all 8 cases tried)
# passes if   m=3;  no effect: n, gain
# memory      guards intact, inputs unchanged, same result 3 of 3 times
# ran on      cpu, numpy 2.4.6
# replay      tilefuzz replay 764575c6 --target user_kernels::second_result_wrong

import faulthandler, importlib, json, os, sys, types
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors

CASE = {'source': 'user_kernels',
 'source_from_here': '../user_kernels',
 'kernel': 'second_result_wrong',
 'device': 'cpu',
 'interpret': False,
 'call': {'tensors': {'x': ('x', 'float32', (4, 1), (1, 1), 0), 'steps': ('steps', 'int32', (4,), (1,), 0)}, 'scalars': {'gain': 1}, 'knobs': {}},
 'calm_call': None,
 'earlier_calls': [],
 'guard_byte': 255,
 'atomics': False,
 'repeats': 1,
 'outputs': {'scaled': '', 'halves': ''},
 'shapes': {'scaled': (4, 1), 'halves': (4,)},
 'dtypes': {'scaled': ['float32'], 'halves': ['int32', 'int64']}}
HERE, GUARD, OUTPUTS = Path(__file__).parent, 2**20, CASE["outputs"]
DTYPES = {'F32': 'float32', 'U8': 'uint8', 'I32': 'int32', 'F64': 'float64'}
DATA = {
    name: np.frombuffer(each["data"], DTYPES[each["dtype"]]).reshape(each["shape"])
    for name, each in safetensors.deserialize((HERE / "repro.safetensors").read_bytes())
}
faulthandler.enable()


def run(function, buffers, views):
    return function(views)


def target(op, name=None, knobs=None, **_):
    """Stands in for tilefuzz's decorator, so that tilefuzz need not be installed."""
    return lambda function: declared.update({name or function.__name__: (function, knobs or {})}) or function


def knob(name, label):
    names = lambda value: (json.loads(json.dumps(value, default=str)), getattr(value, "__name__", ""), str(value))
    given = knobs.get(name) if isinstance(knobs.get(name), (list, tuple, set)) else [knobs.get(name, label)]
    return next((value for value in given if label in names(value)), label)


declared = {}
unused = dict.fromkeys(["Precision", "Tensor", "smoke", "op", "custom_op"], lambda *_, **__: lambda function: function)
sys.modules["tilefuzz"] = types.SimpleNamespace(target=target, Unsupported=NotImplementedError, **unused)
source = sys.argv[1].partition("::")[0] if sys.argv[1:] else CASE["source"]
sys.path.insert(0, os.getcwd())
if source.endswith(".py"):
    places = [Path(source), HERE / Path(source).name, HERE / CASE["source_from_here"]][: 1 if sys.argv[1:] else 3]
    if not (path := next((each.resolve() for each in places if each.is_file()), None)):
        sys.exit(print(f"error: there is no {source}. Name the kernel's file.", file=sys.stderr) or 2)
    root = next(each for each in path.parents if not (each / "__init__.py").exists())
    sys.path[:0], source = [str(root), str(path.parent)], ".".join(path.relative_to(root).with_suffix("").parts)
module = importlib.import_module(source)
if CASE["kernel"] not in declared and not hasattr(module, CASE["kernel"]):
    sys.exit(print(f"error: {source} has no {CASE['kernel']}. Name the kernel's file.", file=sys.stderr) or 2)
kernel, knobs = declared.get(CASE["kernel"]) or (getattr(module, CASE["kernel"]), {})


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
