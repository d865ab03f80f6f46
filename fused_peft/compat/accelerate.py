"""accelerate's ``dispatch_model``, which wraps a module's ``forward`` to move its inputs and weights to a device."""

import functools
import types
from typing import Any

import torch
from torch import nn


def _get_device_hook(module: nn.Module) -> Any:
    hook = vars(module).get("_hf_hook")
    return hook if type(hook).__name__ == "AlignDevicesHook" else None


def get_forward_attribute(module: nn.Module) -> str:
    """Return the name of the instance attribute that holds the forward, behind a device placement hook if any."""
    forward = vars(module).get("forward")
    is_wrapper = isinstance(forward, functools.partial) and forward.func.__module__ == "accelerate.hooks"
    return "_old_forward" if is_wrapper and _get_device_hook(module) is not None else "forward"


def get_bound_function(module: nn.Module, attribute: str) -> Any:
    """Return the function of an instance attribute that is a method bound to ``module``, otherwise None."""
    method = module.__dict__.get(attribute)
    return method.__func__ if isinstance(method, types.MethodType) and method.__self__ is module else None


def get_called_function(module: nn.Module) -> Any:
    """Return the function that a call runs, behind any device placement hook; None if it is not a bound method."""
    is_replaced = "forward" in module.__dict__
    return get_bound_function(module, get_forward_attribute(module)) if is_replaced else type(module).forward


def get_offload_execution_device(module: nn.Module) -> torch.device | None:
    """Return the device that an offloaded module runs on, or None if the module is not offloaded."""
    hook = _get_device_hook(module)
    return torch.device(hook.execution_device) if hook is not None and hook.offload else None


def get_offloaded_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return the values that accelerate stores for the module's own parameters, if the module is offloaded."""
    if get_offload_execution_device(module) is None:
        return {}
    weights = _get_device_hook(module).weights_map
    return {key: weights[key] for key, parameter in module.named_parameters(recurse=False) if parameter.is_meta}
