"""The pieces of a reproducer that depend on the framework, the kernel's source and the kind of result."""

FRAMEWORKS = {
    "numpy": """

def run(function, buffers, views):
    return function(views)
""",
    "torch": """
if CASE["interpret"]:
    os.environ["TRITON_INTERPRET"] = "1"
import torch

if CASE["device"] == "cuda":  # as in the run that found it
    matmul = torch.backends.cuda.matmul
    matmul.allow_fp16_reduced_precision_reduction = matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cudnn.allow_tf32 = False


def run(function, buffers, views):
    copies, tensors = {name: torch.from_numpy(buffer).to(CASE["device"]) for name, buffer in buffers.items()}, {}
    for name, view in views.items():
        memory = copies[name][view.ctypes.data - buffers[name].ctypes.data :].view(getattr(torch, view.dtype.name))
        tensors[name] = memory.as_strided(view.shape, [step // view.itemsize for step in view.strides])
    results = function(tensors)
    for name, copy in copies.items():
        buffers[name][:] = copy.cpu().numpy()
    return [to_numpy(result) for result in results]


def to_numpy(result):
    if not isinstance(result, torch.Tensor):
        return np.asarray(result)
    data = result.detach().cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    return data.view(str(result.dtype).removeprefix("torch.")).reshape(result.shape)
""",
    "jax": """
import jax

if CASE["interpret"]:
    importlib.import_module("jax.experimental.pallas.tpu").set_tpu_interpret_mode()


def run(function, buffers, views):
    arrays = {name: jax.numpy.array(view) for name, view in views.items()}
    refs = {name: jax.new_ref(arrays[name]) for name in OUTPUTS.values() if name}
    results = jax.block_until_ready(function(arrays | refs))
    for name, ref in refs.items():
        views[name][...] = ref[...]
    return results
""",
}
FRAMEWORKS["triton"] = FRAMEWORKS["pypto"] = FRAMEWORKS["torch"]

OWN_KERNEL = '''
def target(op, name=None, knobs=None, **_):
    """Stands in for tilefuzz's decorator, so that tilefuzz need not be installed."""
    return lambda function: declared.update({name or function.__name__: (function, knobs or {})}) or function


def from_example(kernel, reference, example, kwargs=None, name=None, **_):
    if "Example" in globals():
        function = Example(kernel, reference, example, kwargs).kernel_for(CASE["returned"], list(OUTPUTS.values()))
        declared[name or name_of(kernel, declared)] = function, {}


def knob(name, label):
    if name not in knobs:
        return label
    names = lambda value: (json.loads(json.dumps(value, default=str)), getattr(value, "__name__", ""), str(value))
    given = knobs.get(name) if isinstance(knobs.get(name), (list, tuple, set)) else [knobs.get(name, label)]
    return next((value for value in given if label in names(value)), label)


declared = {}
names = "Precision Tensor Offsets Lengths BlockTable Size run smoke op custom_op backward".split()
unused = dict.fromkeys(names, lambda *_, **__: lambda function: function)
stand_ins = {"target": target, "from_example": from_example, "Unsupported": NotImplementedError}
sys.modules["tilefuzz"] = types.SimpleNamespace(**stand_ins, **unused)
source = sys.argv[1].partition("::")[0] if sys.argv[1:] else CASE["source"]
if not source:
    sys.exit(print("error: name the kernel's file, as in `python repro.py kernels.py`.", file=sys.stderr) or 2)
sys.path.insert(0, os.getcwd())
if source.endswith(".py"):
    places = [Path(source), HERE / Path(source).name, HERE / CASE["source_from_here"]][: 1 if sys.argv[1:] else 3]
    if not (path := next((place.resolve() for place in places if place.is_file()), None)):
        sys.exit(print(f"error: there is no {source}. Name the kernel's file.", file=sys.stderr) or 2)
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    sys.path[:0], source = [str(root), str(path.parent)], ".".join(path.relative_to(root).with_suffix("").parts)
module = importlib.import_module(source)
if CASE["kernel"] not in declared and not hasattr(module, CASE["kernel"]):
    sys.exit(print(f"error: {source} has no {CASE['kernel']}. Name the kernel's file.", file=sys.stderr) or 2)
kernel, knobs = declared.get(CASE["kernel"]) or (getattr(module, CASE["kernel"]), {})'''

WITH_BACKWARD = """
kernel = differentiated(kernel, CASE["framework"], CASE["returned"], CASE["cotangents"], CASE["gradients"])"""

SOLUTION = """
from tilefuzz.fuzz.user_ops.problems import declare_pair  # which builds the two models, or unpacks the solution
from tilefuzz.targets.declare import DECLARED

if len(paths := sys.argv[1:] or CASE["source"]) != 2:
    sys.exit(print("error: name the files, as in `python repro.py solution.py problem.py`.", file=sys.stderr) or 2)
declare_pair(*map(Path, paths))
kernel = DECLARED[-1].function"""

BUILT_IN_KERNEL = """
import tilefuzz.targets.builtin  # this kernel's wrapper is one of tilefuzz's own

(declared,) = (target for target in tilefuzz.targets.declare.DECLARED if target.spec.name == CASE["kernel"])
kernel, knob = declared.function, lambda name, label: declared.with_knob_values({name: label})[name]"""

VALUES = """\
    if f"{name}.certain" not in DATA:
        key, bits = f"{name}.{got.dtype.name}", got.view(f"u{got.itemsize}")
        value, below, above = (DATA[f"{key}.{part}"] for part in ("exact", "below", "above"))
        with np.errstate(all="ignore"):
            got = DATA["hifloat8"][got] if got.dtype == np.uint8 and "hifloat8" in DATA else got.astype(float)
            right = (abs(got - value) <= np.where(got < value, below, above)).any(0)
        for special, allowed in zip(DATA[f"{key}.specials"], DATA[f"{key}.special_allowed"]):
            right |= (allowed > 0) & (np.isnan(got) if np.isnan(special) else got == special)
        if f"{key}.bits" in DATA:
            right = bits == DATA[f"{key}.bits"].view(bits.dtype)
        if not right.all():
            at = tuple(map(int, np.argwhere(~right)[0]))
            sys.exit(f"FAIL: {np.sum(~right)} of {right.size} elements are wrong. {name}{list(at)} is {got[at]:.9g}, "
                     f"expected {value[0][at]:.9g} within {above[0][at]:.2g}")"""

SELECTION = """\
    if f"{name}.certain" in DATA:
        for at in np.ndindex(got.shape[:-1]):
            must, may = (set(np.flatnonzero(DATA[f"{name}.{part}"][at])) for part in ("certain", "possible"))
            picks = [pick for pick in got[at].tolist() if pick != -1]
            if not must <= set(picks) <= may or not len(picks) == len(set(picks)) == min(len(may), got.shape[-1]):
                sys.exit(f"FAIL: {name}{list(at)} is {got[at].tolist()}, which is not a best selection")
            ends = [DATA[f"{name}.{end}"][at][picks] for end in ("least", "most") if f"{name}.{end}" in DATA]
            if ends and (ends[0] > np.minimum.accumulate(ends[1])).any():
                sys.exit(f"FAIL: row {at[0]} of {name} is {picks}, which is out of order")"""

UNMAPPED_PAGE = """\
import ctypes, mmap


def allocate(name, size, between_guards=allocate):
    flush_name, is_at_end, gap, alignment = CASE["flush"]
    if name != flush_name:
        return between_guards(name, size)
    print(f"{name} lies next to an unmapped page, so a read outside it is a segmentation fault.", flush=True)
    inner = -(-(size + gap + 512) // GUARD) * GUARD
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * GUARD), np.uint8)
    for start in (0, GUARD + inner):
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(GUARD), 0)
    step = max(alignment, np.dtype(CASE["call"]["tensors"][name][1]).itemsize)
    return memory[GUARD:-GUARD], (inner - size - gap) // step * step if is_at_end else -(-gap // 512) * 512

"""

# Poisons new allocations, so that a result shows any memory which the kernel allocates and never writes.
POISON_ALLOCATIONS = {
    "numpy": """\
for name in ("empty", "empty_like"):
    def poisoned(*args, allocate=getattr(np, name), **options):
        array = allocate(*args, **options)
        array.ravel("K").view(np.uint8)[:] = 0xFF
        return array
    setattr(np, name, poisoned)
""",
    "torch": "torch.use_deterministic_algorithms(True, warn_only=True)  # fills torch.empty with NaN\n",
    "jax": "",
}
POISON_ALLOCATIONS["triton"] = POISON_ALLOCATIONS["pypto"] = POISON_ALLOCATIONS["torch"]
