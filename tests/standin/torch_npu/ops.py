"""Puts each stand-in behind its real schema in torch's dispatcher."""

import inspect

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from . import add_quant_gmm, fused_attention, grouped_matmul, layers, nsa_compress, nsa_select, quant, scatter, wheel
from .device import NpuTensor
from .limits import A2, A3, ASCEND_950, Refused, require, require_chip

STANDINS = {
    "npu_add_quant_gmm": (add_quant_gmm.accumulate, [ASCEND_950]),
    "npu_add_quant_gmm_": (add_quant_gmm.accumulate, [ASCEND_950]),
    "npu_grouped_matmul": (grouped_matmul.split_m, [A2, A3, ASCEND_950]),
    "npu_fused_infer_attention_score": (fused_attention.v1, [A2, A3, ASCEND_950]),
    "npu_fused_infer_attention_score_v2": (fused_attention.v2, [A2, A3, ASCEND_950]),
    "npu_nsa_select_attention": (nsa_select.train, [A2]),
    "npu_nsa_select_attention_infer": (nsa_select.infer, [A2, A3]),
    "npu_nsa_compress_attention": (nsa_compress.train, [A2, A3]),
    "npu_nsa_compress_attention_infer": (nsa_compress.infer, [A2, A3]),
    "npu_add_rms_norm": (layers.add_rms_norm, [A2, A3]),
    "npu_gelu": (layers.gelu, [A2, A3, ASCEND_950]),
    "npu_swiglu": (layers.swiglu, [A2]),
    "npu_rotary_mul": (layers.rotary_mul, [A2, A3]),
    "npu_moe_gating_top_k_softmax": (layers.moe_gating_top_k_softmax, [A2]),
    "npu_dynamic_quant": (quant.dynamic_quant, [A2, A3]),
    "npu_quant_matmul": (quant.quant_matmul, [A2, A3]),
    "npu_scatter_pa_kv_cache": (scatter.pa_kv_cache, [A2, A3]),
    "npu_scatter_nd_update_": (scatter.nd_update, [A2, A3]),
}
# Registrations last only as long as this object.
_library = torch.library.Library("npu", "FRAGMENT")


def register(path):
    """Define every op from the wheel at `path`; returns them by name."""
    schemas, metas = wheel.schemas(path), wheel.meta_functions(path)
    for name, (standin, chips) in STANDINS.items():
        _library.define(schemas[name])
        if name in metas:
            _library.impl(name, metas[name], "Meta")
        kernel = _kernel(getattr(torch.ops.npu, name).default, standin, chips, name in metas)
        # On the CPU key too, so that a call with no npu tensor gets the same plain refusal.
        for key in ("PrivateUse1", "CPU"):
            _library.impl(name, kernel, key)
    return {name: getattr(torch.ops.npu, name) for name in STANDINS}


def _kernel(op, standin, chips, has_meta):
    def kernel(*args, **kwargs):
        try:
            arguments = _bind(op, standin, args, kwargs)
            device = _device_of(arguments)
            require_chip(chips)
            result = standin(**tree_map_only(NpuTensor, lambda tensor: tensor.memory, arguments))
            if has_meta:
                _require_meta_agrees(op, args, kwargs, result)
        except Refused as error:
            raise RuntimeError(f"{op.overloadpacket.__name__}: {error}") from None
        if not op._schema.returns:
            return None
        if op._schema.is_mutable:
            args[0].memory.copy_(result)
            return args[0]
        return tree_map_only(torch.Tensor, lambda tensor: NpuTensor(tensor.contiguous(), device), result)

    return kernel


def _bind(op, standin, args, kwargs):
    """The stand-in's arguments, with the schema's defaults. Any other argument must be left at its default."""
    implemented = inspect.signature(standin).parameters
    arguments = {}
    for position, declared in enumerate(op._schema.arguments):
        value = args[position] if position < len(args) else kwargs.get(declared.name, declared.default_value)
        if declared.name in implemented:
            arguments[declared.name] = value
        else:
            untouched = value is None if declared.default_value is None else value == declared.default_value
            require(untouched, f"the stand-in does not implement {declared.name}")
    return arguments


def _device_of(arguments):
    devices = set()
    for name, value in arguments.items():
        for tensor in tree_leaves(value):
            if isinstance(tensor, torch.Tensor):
                require(isinstance(tensor, NpuTensor), f"{name} must be on the npu, not on {tensor.device}")
                devices.add(tensor.device)
    require(len(devices) == 1, f"the tensors must share one device, got {sorted(map(str, devices))}")
    return devices.pop()


def _require_meta_agrees(op, args, kwargs, result):
    def to_meta(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    def outline(tensors):
        return [(tuple(tensor.shape), tensor.dtype) for tensor in tree_leaves(tensors) if tensor is not None]

    args, kwargs = tree_map_only(torch.Tensor, to_meta, (args, kwargs))
    got, expected = outline(result), outline(op(*args, **kwargs))
    require(got == expected, f"the stand-in gives {got} but the wheel's meta function gives {expected}")
