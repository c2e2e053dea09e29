"""A model-written CPU stand-in for Huawei's torch_npu, for tests only. No Ascend code runs.

Importing it gives torch an "npu" device whose memory is ordinary CPU memory. If TORCH_NPU_WHEEL names the real
wheel, a few ops are defined too, from its schemas and Python shape functions. Each refuses what its documentation
rules out and what it does not implement. STANDIN_CHIP names the chip.

Passing here shows that a caller agrees with one reading of the documentation, and nothing about real hardware.
"""

import os

from . import device, dtypes

npu = device.npu
globals().update(dtypes.CODES)

if os.environ.get("TORCH_NPU_WHEEL"):
    from . import ops

    globals().update(ops.register(os.environ["TORCH_NPU_WHEEL"]))
