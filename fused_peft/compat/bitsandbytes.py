"""bitsandbytes' 4-bit and 8-bit layers."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class DequantizedWeight(NamedTuple):
    """The weight and dtypes with which a dense product reproduces a quantized layer's call."""

    weight: Tensor  # [out_features, in_features]
    compute_dtype: torch.dtype
    output_dtype: torch.dtype


# Takes the input's dtype, and the dtype that autocast casts the input to.
Dequantizer = Callable[[torch.dtype, torch.dtype], DequantizedWeight]


def ensure_differentiable(module: nn.Module) -> None:
    """Prevent and undo the repacking of a 4-bit weight, after which the layer propagates no gradient.

    On a CPU with AVX512-BF16, bitsandbytes repacks the weight permanently at the first call in eval mode.
    """
    if not getattr(module, "support_avx512bf16_for_cpu", False):
        return
    vars(module)["support_avx512bf16_for_cpu"] = False
    state: Any = getattr(module.weight, "quant_state", None)
    if getattr(state, "packing_format_for_cpu", False):
        # Unpacking would leave the scales transposed, or quantize them a second time.
        scales, state.original_nested = state.absmax.T.flatten().float(), False
        module.state_dict()  # the only public call that unpacks
        state.absmax = scales


def get_4bit_scales(module: nn.Module) -> dict[str, Tensor]:
    """Return a 4-bit weight's block scales under their state dict key. ``load_state_dict`` does not load them."""
    state = getattr(module._parameters.get("weight"), "quant_state", None)
    return {"weight.absmax": state.absmax} if hasattr(state, "absmax") else {}  # type: ignore[union-attr]


def get_dequantizer(module: nn.Module) -> Dequantizer | None:
    """Return a function that dequantizes the module's weight, or None if it is not a quantized bitsandbytes layer."""
    if (bnb := sys.modules.get("bitsandbytes")) is None:
        return None
    weight: Any = module._parameters.get("weight")
    if type(module) is bnb.nn.Linear8bitLt and weight.dtype == torch.int8:
        return functools.partial(_dequantize_8bit, bnb, module)
    if type(module) in (bnb.nn.Linear4bit, bnb.nn.LinearNF4, bnb.nn.LinearFP4):
        state = getattr(weight, "quant_state", None)
        if state is not None and not getattr(state, "packing_format_for_cpu", False):
            return functools.partial(_dequantize_4bit, bnb, module)
    return None


def _dequantize_4bit(bnb: Any, linear: Any, dtype: torch.dtype, autocast_dtype: torch.dtype) -> DequantizedWeight:
    """The layer multiplies in its ``compute_dtype``, if that is set, and returns the input's dtype."""
    weight = bnb.functional.dequantize_4bit(linear.weight.data, linear.weight.quant_state)
    layer_dtype = (linear.compute_type_is_set and linear.compute_dtype) or dtype
    is_autocast = not weight.is_meta and torch.is_autocast_enabled(weight.device.type)
    return DequantizedWeight(weight, autocast_dtype if is_autocast else layer_dtype, dtype)


def _dequantize_8bit(bnb: Any, linear: Any, dtype: torch.dtype, autocast_dtype: torch.dtype) -> DequantizedWeight:
    # The first call moves the row scales from the weight to the layer's state.
    scales = linear.state.SCB if linear.weight.SCB is None else linear.weight.SCB
    weight = bnb.functional.int8_vectorwise_dequant(linear.weight.data, scales)
    # In training on a CPU the layer calls F.linear, to which autocast applies; its kernels return the input's dtype.
    return DequantizedWeight(weight, autocast_dtype, autocast_dtype if weight.is_cpu and linear.training else dtype)
