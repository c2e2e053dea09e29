"""A folder of golden files: raw tensors, and a manifest that says what they are. docs/golden.md has the format."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tilefuzz.core.case import Case, Inputs
from tilefuzz.core.errors import UsageError
from tilefuzz.core.formats import FORMATS, Array, numpy_dtype, stored_name
from tilefuzz.core.layout import Layout, from_nz, nz_shape, to_nz
from tilefuzz.core.op import Op
from tilefuzz.core.ops import op_in_record, op_record
from tilefuzz.core.precision import Precision, precision_in_record, precision_record
from tilefuzz.corpus import tensors
from tilefuzz.corpus.files import LFS_POINTER, Newer, parse_json, read_bytes, reading, write_atomically

MANIFEST, SUMMARY, FORMAT = "manifest.json", "manifest.txt", 1
Record = dict[str, Any]


@dataclass
class Golden:
    op: Op
    case: Case
    inputs: Inputs
    precision: Precision
    conventions: dict[str, str]
    # For each output: "expected" in the dtype that a result should have, and any others that describe it.
    outputs: dict[str, dict[str, Array]] = field(default_factory=dict)
    stems: Mapping[str, str] = field(default_factory=dict)  # file names, where they are not the tensors' own
    extras: Mapping[str, Array] = field(default_factory=dict)
    nz: bool = False
    # The results to ask for, whether or not `outputs` has them.
    wanted: Mapping[str, "TensorFile"] = field(default_factory=dict)
    layouts: Mapping[str, Layout] = field(default_factory=dict)  # those that the tensors are in already

    def write(self, folder: Path) -> Record:
        """Writes the tensors and their manifest into a folder, and returns the manifest."""
        files: dict[str, Array] = {}

        def describe(stem: str, array: Array, *, with_nz: bool = False) -> Record:
            name, spec = f"{self.stems.get(stem, stem)}.bin", op.tensors.get(stem.removesuffix("_expected"))
            files[name] = array = np.asarray(array, order="C")
            dtype = array.dtype.name if spec and spec.is_integer else stored_name(array.dtype)
            record: Record = {"file": name, "dtype": dtype, "shape": list(array.shape)}
            if with_nz and self.nz and array.ndim > 1 and record["dtype"] in FORMATS:
                record["nz"] = describe(f"{self.stems.get(stem, stem)}_nz", to_nz(array))
            return record | {"sha256": _digest(array)}

        def axes(name: str, rank: int) -> list[str]:
            layout = self.layouts.get(name, Layout())
            return layout.axes(op.axes(name, optional, rank - 2 * layout.nz))

        op, optional = self.op, self.case.optional
        arrays, scalars = tensors.split(self.inputs)
        inputs = {
            name: describe(name, array, with_nz=True) | {"axes": axes(name, array.ndim)}
            for name, array in arrays.items()
        }
        outputs: Record = {}
        for name, parts in self.outputs.items():
            records = {key: describe(f"{name}_{key}", array, with_nz=key == "expected") for key, array in parts.items()}
            wanted = {key: records["expected"][key] for key in ("dtype", "shape")}
            file_name = f"{name}_updated.bin" if name in inputs else f"{name}.bin"
            outputs[name] = {"file": file_name, **wanted, "axes": op.axes(name, optional), **records}
        for name, file in self.wanted.items():
            asked = {"file": file.path.name, "dtype": file.dtype, "shape": list(file.shape)}
            outputs[name] = outputs.get(name, {}) | asked | {"axes": axes(name, len(file.shape))}
        manifest = {
            "format": FORMAT, **op_record(op.name), "optional": list(optional), "case": dict(self.case),
            "precision": precision_record(self.precision), "conventions": self.conventions, "scalars": scalars,
            "inputs": inputs,
            "outputs": outputs, "extras": {stem: describe(stem, array) for stem, array in self.extras.items()},
        }  # fmt: skip
        try:
            _refuse_if_used(folder, manifest)
            folder.mkdir(parents=True, exist_ok=True)
            for name, array in files.items():
                write_atomically(folder / name, _view(array))
            write_atomically(folder / SUMMARY, _summary(manifest).encode())
            write_atomically(folder / MANIFEST, json.dumps(manifest, indent=1).encode() + b"\n")
        except OSError as error:
            raise UsageError(f"cannot write to {folder}: {error.strerror}. Choose another --out.") from None
        return manifest

    @staticmethod
    def read(folder: Path) -> tuple["Golden", dict[str, "TensorFile"]]:
        """Returns the case with its inputs, and where each result should be."""
        path = folder / MANIFEST
        if not path.is_file():
            raise UsageError(f"there is no {MANIFEST} in {folder}. Name a folder that `tilefuzz export` wrote.")
        with reading(path, "Export the case again"):
            record = parse_json(read_bytes(path))
            if record["format"] > FORMAT:
                raise Newer(f"format {record['format']}, and this tilefuzz reads up to {FORMAT}")
            op = op_in_record(record)
            case = Case(op.name, record["case"], [name for name in op.optional if name in record["optional"]])
            input_files = {
                name: (TensorFile.of(folder, tensor), tensor["sha256"]) for name, tensor in record["inputs"].items()
            }
            results = {
                name: TensorFile.of(folder, record["outputs"][name]) for name in (*op.results, *record["outputs"])
            }
            conventions = op.resolve_conventions(record["conventions"])
            golden = Golden(op, case, dict(record["scalars"]), precision_in_record(record["precision"]), conventions)
        for name, (file, digest) in input_files.items():
            golden.inputs[name] = file.read()
            if _digest(golden.inputs[name]) != digest:
                raise UsageError(f"{file.path} is not what was exported. Inputs must stay unchanged; export again.")
        return golden, results


@dataclass(frozen=True)
class TensorFile:
    """A headerless file, and what it should hold."""

    path: Path
    dtype: str
    shape: tuple[int, ...]

    @staticmethod
    def of(folder: Path, record: Record) -> "TensorFile":
        name, shape = record["file"], tuple(record["shape"])
        if Path(name).name != name or not all(type(size) is int and size >= 0 for size in shape):
            raise ValueError(f"{name!r} needs a plain file name and a shape of whole numbers")
        if numpy_dtype(record["dtype"]).kind in "OUSM":
            raise ValueError(f"{record['dtype']} is not a dtype of numbers")
        return TensorFile(folder / name, record["dtype"], shape)

    @property
    def nz_path(self) -> Path:
        return self.path.with_stem(f"{self.path.stem}_nz")

    def read_either(self, other_dtypes: tuple[str, ...]) -> Array:
        """Reads the file, or else its copy in FRACTAL_NZ tiles."""
        has_nz = len(self.shape) > 1 and self.nz_path.exists()
        if has_nz and self.path.exists():
            raise UsageError(f"both {self.path} and {self.nz_path} exist. Delete the one that is not the result.")
        if not has_nz:
            return self.read(other_dtypes)
        tiled = TensorFile(self.nz_path, self.dtype, nz_shape(self.shape, numpy_dtype(self.dtype).itemsize))
        return from_nz(tiled.read(), self.shape)

    def read(self, other_dtypes: tuple[str, ...] = ()) -> Array:
        dtype, count = numpy_dtype(self.dtype), math.prod(self.shape)
        holds = f"{self.dtype}{list(self.shape)}"
        try:
            size = self.path.stat().st_size
            if not self.path.is_file():
                raise UsageError(f"{self.path} is not a plain file. It should hold {holds}.")
            with self.path.open("rb") as file:
                if file.read(len(LFS_POINTER)) == LFS_POINTER:
                    raise UsageError(f"{self.path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
            if size == count * dtype.itemsize:
                return np.frombuffer(self.path.read_bytes(), dtype).reshape(self.shape)
        except OSError as error:
            raise UsageError(f"cannot read {self.path}: {error.strerror}. It should hold {holds}.") from None
        fitting = [name for name in other_dtypes if numpy_dtype(name).itemsize * count == size]
        hint = f" If it holds {fitting[0]}, say so with --dtype {fitting[0]}." if fitting else ""
        raise UsageError(f"{self.path} has {size:,} bytes, but {holds} takes {count * dtype.itemsize:,}.{hint}")


def _summary(manifest: Record) -> str:
    """Returns the manifest as lines of words, for a program without a JSON parser."""
    lines = [
        f"{part[:-1]} {name} {tensor['dtype']} {' '.join(map(str, tensor['shape']))}"
        for part in ("inputs", "outputs")
        for name, tensor in manifest[part].items()
    ]
    for name, value in manifest["scalars"].items():
        if isinstance(value, bool):
            value = int(value)
        lines.append(f"scalar {name} {'none' if value is None else value}")
    return "\n".join(lines) + "\n"


def _view(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _digest(array: Array) -> str:
    return hashlib.sha256(_view(array)).hexdigest()


def _refuse_if_used(folder: Path, manifest: Record) -> None:
    """Raises UsageError if the folder holds anything but this case. Old results would be judged on new inputs."""
    if not folder.exists() or not any(folder.iterdir()):
        return
    try:
        old = parse_json(read_bytes(folder / MANIFEST))
        same = all(old["inputs"][name]["sha256"] == tensor["sha256"] for name, tensor in manifest["inputs"].items())
        if same and (old["op"], old["scalars"]) == (manifest["op"], manifest["scalars"]):
            return
    except (OSError, ValueError, KeyError, TypeError):
        pass
    raise UsageError(f"{folder} is not empty, and does not hold this case. Delete it, or choose another --out.")
