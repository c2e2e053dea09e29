"""Compiling Pallas kernels with libtpu for a TPU that is not there. Nothing compiled here can be run."""

import atexit
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tilefuzz.core.errors import UsageError
from tilefuzz.targets.devices import OFFLINE_LIBTPU, SCRATCH, TPU_TOPOLOGIES, tpu_generation

# Loads, stores, DMAs, synchronisation, the scalar and predicate units, and the listing's own markers.
_NOT_COMPUTE = ("vld", "vst", "vsync", "vwait", "vtrace", "cfence", "dma.", "s", "p", "inlined", "int_to_ptr")


@dataclass(frozen=True)
class Listing:
    """A kernel as the TPU compiler left it.

    Attributes:
        text: one bundle of instructions on each line.
    """

    text: str

    @property
    def counts(self) -> dict[str, int]:
        """The number of compute instructions with each mnemonic. The body of a loop counts once."""
        code = re.sub(r"(?s)/\*.*?\*/", "", self.text)
        mnemonics = re.findall(r"(?:\{|;;)\s*%\w+ = ([a-z][\w.]*)", code)
        return dict(sorted(Counter(name for name in mnemonics if not name.startswith(_NOT_COMPUTE)).items()))

    def __str__(self) -> str:
        return self.text


@cache
def _dump_folder() -> Path:
    """Tells libtpu where to write listings, and returns that folder. libtpu reads its settings once, as it loads."""
    import jax

    folder = Path(tempfile.mkdtemp(prefix="tilefuzz-libtpu-", dir=os.environ.get(SCRATCH)))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    flags = f"{os.environ.get('LIBTPU_INIT_ARGS', '')} --xla_jf_dump_to={folder}/dump --xla_jf_dump_llo_text=true"
    os.environ.update(OFFLINE_LIBTPU, LIBTPU_INIT_ARGS=flags.strip(), TPU_LOG_DIR="disabled")
    if not jax.config.values["jax_platforms"]:  # or jax would try to bring up a TPU
        jax.config.update("jax_platforms", "cpu")
    return folder / "dump"


def compile_for(generation: str, function: Callable[..., Any], *arguments: Any) -> Listing:
    """Compiles the Pallas kernels that `function` calls, and returns their listing. Needs the `libtpu` extra.

    A kernel that the compiler rejects raises the compiler's own error. Call this before jax has computed anything,
    or set JAX_PLATFORMS=cpu: left to itself, jax loads libtpu, which then queries the cloud's metadata server.

    Args:
        generation: "v3", "v4", "v5e", "v5p", "v6e" or "7x".
        function: anything that `jax.jit` can trace.
        arguments: its arguments. Only their shapes and dtypes are used.
    """
    topology = TPU_TOPOLOGIES[tpu_generation(generation)]
    folder = _dump_folder()
    import jax
    import numpy as np
    from jax.experimental import topologies

    mesh = jax.sharding.Mesh(np.array(topologies.get_topology_desc(topology, "tpu").devices[:1]), ("tilefuzz",))
    replicated = jax.NamedSharding(mesh, jax.P())
    shapes = [jax.ShapeDtypeStruct(argument.shape, argument.dtype, sharding=replicated) for argument in arguments]
    # A new function each time, since a compilation that jax has cached writes no listing.
    on_one_chip = jax.shard_map(
        lambda *xs: function(*xs), mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False
    )
    try:
        compiled = jax.jit(on_one_chip).lower(*shapes).compile()
        kernels = re.findall(r'%?([\w.-]+) = [^\n]*custom_call_target="tpu_custom_call"', compiled.as_text() or "")
        files = [file for name in kernels for file in sorted(folder.glob(f"*-{name}-*-final_bundles.txt"))]
        if not files:
            reason = (
                "libtpu was loaded before this call, so it wrote no listing" if kernels else "it calls no Pallas kernel"
            )
            raise UsageError(f"there is nothing to list: {reason}.")
        return Listing("\n".join(file.read_text() for file in files))
    finally:
        for file in folder.glob("*"):  # each compilation leaves hundreds
            if file.is_file():
                file.unlink()
            else:
                shutil.rmtree(file)
