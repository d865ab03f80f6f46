"""Classifies the layer that is being adapted: its layout, and whether its weight may be used without calling it."""

from typing import Any

import torch
from torch import nn

from fused_peft import _private
from fused_peft.compat import accelerate, bitsandbytes, deepspeed, distributed
from fused_peft.compat.layer_layouts import Layout, find_layer_class


def get_layout(module: nn.Module) -> Layout:
    """Return the layout of a layer that `require_adaptable` accepts."""
    layer_class = find_layer_class(module)
    assert layer_class is not None
    return layer_class[1]


def get_feature_counts(module: Any) -> tuple[int, int] | None:
    """Return ``(in_features, out_features)`` of a linear layer or a 1×1 convolution, or None for any other module."""
    if isinstance(module, nn.Linear):
        return module.in_features, module.out_features
    if (layer_class := find_layer_class(module)) is None:
        return None
    if layer_class[1].transposed:
        return module.weight.shape[0], module.weight.shape[1]
    pointwise = {*module.kernel_size, *module.stride, module.groups} == {1}
    unpadded = isinstance(module.padding, str) or not any(module.padding)
    return (module.in_channels, module.out_channels) if pointwise and unpadded else None


def is_plain_linear(module: nn.Module) -> bool:
    """Return whether a call computes ``x W + b`` from ordinary parameters, so that an update can be added to W."""
    cls, parameters, layer_class = type(module), module._parameters, find_layer_class(module)
    return (
        layer_class is not None
        and cls.forward is layer_class[0].forward
        and getattr(cls, "_conv_forward", None) is getattr(layer_class[0], "_conv_forward", None)
        and cls.__call__ is nn.Module.__call__
        and type(parameters.get("weight")) is nn.Parameter
        and "bias" in parameters
        and not is_intercepted(module)
    )


def requires_forward_call(module: nn.Module) -> bool:
    """Return whether using only the layer's weight and bias would bypass custom code or drop some of its state."""
    has_extra_state = len(module._parameters) > 2 or bool(module._buffers or module._modules)
    return not is_plain_linear(module) or "forward" in vars(module) or has_extra_state


def is_intercepted(module: nn.Module) -> bool:
    """Return whether hooks or a patched ``forward`` observe the module's calls."""
    patched = "forward" in vars(module) and accelerate.get_called_function(module) is not type(module).forward
    return patched or _private.has_hooks(module)


def has_private_activations(module: nn.Module) -> bool:
    """Return whether only the caller holds the module's output, and the gradient that it returns for its input."""
    return is_plain_linear(module) or get_dequantizer(module) is not None


def is_offloaded(module: nn.Module) -> bool:
    return "forward" in vars(module) and accelerate.get_offload_execution_device(module) is not None


def get_execution_device(module: Any) -> torch.device:
    return accelerate.get_offload_execution_device(module) or module.weight.device


def require_adaptable(module: Any) -> tuple[int, int]:
    """Return the layer's ``(in_features, out_features)``.

    Raises:
        TypeError: The module is not a linear layer or a 1×1 convolution, or its weight is complex.
        ValueError: The weight is uninitialized, sharded or empty.
    """
    if (feature_counts := get_feature_counts(module)) is None:
        raise TypeError(f"expected an nn.Linear, a Conv1D or a 1×1 convolution, got {type(module).__name__}")
    weight = module.weight
    if isinstance(weight, nn.parameter.UninitializedParameter):
        raise ValueError("the layer is lazy and has no weight yet; run it once first")
    deepspeed.check_not_partitioned(weight)
    if distributed.is_sharded(weight):
        raise ValueError("the weight is already sharded; add the adapter first, then shard the model")
    if weight.is_complex():
        raise TypeError(f"the weight is {weight.dtype}; only real dtypes are supported")
    if min(feature_counts) < 1:
        raise ValueError(f"in_features and out_features must be positive, got {module.extra_repr()}")
    return feature_counts


def get_dequantizer(module: nn.Module) -> bitsandbytes.Dequantizer | None:
    """Return a function that dequantizes the weight, or None if the layer is not quantized or has to be called."""
    return None if is_intercepted(module) or is_offloaded(module) else bitsandbytes.get_dequantizer(module)
