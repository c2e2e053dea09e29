"""Loads files of Triton kernels from vLLM's wheel, without its package, which needs a GPU.

The variable VLLM names the folder that the wheel was unpacked in. What a file imports from vLLM is a stand-in, on which
every switch is off. Where vLLM is installed and has its GPU, import the kernels in the usual way instead.
"""

import importlib.abc
import importlib.machinery
import importlib.util
import math
import os
import sys
from enum import IntEnum
from unittest.mock import MagicMock

import torch
import triton
import triton.language as tl


class Off(MagicMock):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        type(self).__bool__ = lambda _: False  # each mock has a class of its own


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, *_):
        if name.startswith("vllm.") and name.endswith("_helpers"):  # these hold parts of kernels
            return _spec(name)
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.split(".")[0] == "vllm" else None

    def create_module(self, spec):
        modes = "NONE FP8_PER_TENSOR INT8_PER_TOKEN_HEAD FP8_PER_TOKEN_HEAD INT4_PER_TOKEN_HEAD"
        return Off(
            triton=triton, tl=tl, current_platform=Off(fp8_dtype=lambda: torch.float8_e4m3fn), __path__=[],
            get_fp8_min_max=lambda: (-448.0, 448.0), KVQuantMode=IntEnum("KVQuantMode", modes, start=0),
            get_device_name_as_file_name=lambda: "none", HAS_TRITON=True,
            VLLM_BATCH_INVARIANT=False, NULL_BLOCK_ID=0, PAD_SLOT_ID=-1,
            LOG2E=math.log2(math.e), LOGE2=math.log(2), RCP_LN2=math.log2(math.e),
            scalar_types=Off(**{"float4_e2m1f.max": lambda: 6.0}),
        )  # fmt: skip

    def exec_module(self, module):
        pass


def _spec(name):
    return importlib.util.spec_from_file_location(name, f"{os.environ['VLLM']}/{name.replace('.', '/')}.py")


def load(path, name):
    """Returns a function from the file vllm/PATH.py."""
    spec = _spec(f"vllm.{path.replace('/', '.')}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, name)


sys.meta_path.insert(0, StandIns())
