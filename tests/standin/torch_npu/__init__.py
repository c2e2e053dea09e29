"""A model-written CPU stand-in for Huawei's torch_npu, for tests only. No Ascend code runs on a device here.

Importing it gives torch an "npu" device whose memory is ordinary CPU memory.
"""

from . import device

npu = device.npu
