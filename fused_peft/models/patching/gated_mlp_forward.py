"""Installs the fused forward on a model's gated MLPs, and removes it.

Each call checks that the module still computes the function that was detected, and otherwise runs layer by layer.
"""

import functools
import types
from typing import Any

import torch
from torch import Tensor, nn

from fused_peft import _private
from fused_peft.compat import accelerate, hub_kernels, liger
from fused_peft.layers.adapter import AdapterLinear
from fused_peft.layers.fused_gated_mlp import run_gated_mlp
from fused_peft.layers.low_rank_forward import get_unfusable_reason
from fused_peft.models.discovery.gated_mlp_probe import GatedMLP, detect_gated_mlp, is_gated_mlp_candidate
from fused_peft.models.patching import class_swap
from fused_peft.models.patching.module_patch import PatchMixin, get_patch, patch_module


class _ForwardDescriptor:
    """``forward`` as a data descriptor: Liger writes into the instance's ``__dict__``, which would hide a method."""

    def __get__(self, module: Any, owner: Any = None) -> Any:
        if module is None:
            return FusedMLPMixin._fused_peft_forward
        if "forward" not in module.__dict__:
            return module._fused_peft_forward
        # torch 2.11's compiler would resolve module.__dict__["forward"] through this descriptor, endlessly.
        forward = super(FusedMLPMixin, module).__getattribute__("__dict__")["forward"]  # type: ignore[misc]
        is_bound = isinstance(forward, types.MethodType) and forward.__self__ is module
        block = _get_liger_block(forward.__func__) if is_bound else None
        return forward if block is None else functools.partial(_run_block, module, block, forward)

    def __set__(self, module: nn.Module, forward: Any) -> None:
        module.__dict__["forward"] = forward

    def __delete__(self, module: nn.Module) -> None:
        del module.__dict__["forward"]


class FusedMLPMixin(PatchMixin):
    forward: Any = _ForwardDescriptor()

    def _fused_peft_forward(self, *args: Any, **kwargs: Any) -> Any:
        return _run_block(self, _get_class_block(self), super().forward, *args, **kwargs)


def patch_gated_mlps(root: nn.Module) -> None:
    """Give the fused forward to every gated MLP under ``root`` that has a fusable adapter layer."""
    probes: dict[Any, bool] = {}
    for module in root.modules():
        has_fusable_layer = any(not get_unfusable_reason(child) for child in module.children())
        if has_fusable_layer and (block := detect_gated_mlp(module, class_swap.get_original_class(module), probes)):
            patch_module(module, FusedMLPMixin).gated_mlp = block
            _rebind_forward(module, block.forward, FusedMLPMixin.forward)
            if block.activation_module_name is not None:
                child = module.get_submodule(block.activation_module_name)
                patch_module(child).verified_activation = block.activation, type(child).forward


def restore_forward(module: nn.Module) -> None:
    """Undo the one change of `patch_gated_mlps` that `remove_patch` does not."""
    _rebind_forward(module, FusedMLPMixin.forward, class_swap.get_original_class(module).forward)


def get_unfused_reason(module: nn.Module) -> str | None:
    """Return why a call of this gated MLP would now run layer by layer.

    Returns:
        An empty string if the call would be fused. None if ``module`` is not a gated MLP with an adapter layer.
    """
    adapters = [child for child in module.children() if isinstance(child, AdapterLinear)]
    if not adapters or not (isinstance(module, FusedMLPMixin) or is_gated_mlp_candidate(module)):
        return None
    if all(reasons := [get_unfusable_reason(layer) for layer in adapters]):
        return reasons[0]
    if not isinstance(module, FusedMLPMixin):
        return "its forward does not compute down(activation(gate(x)) * up(x)) with SiLU or GELU"
    forward = accelerate.get_called_function(module)
    block = _get_class_block(module) if forward is FusedMLPMixin.forward else _get_liger_block(forward)
    if block is None or (forward is block.forward and accelerate.get_forward_attribute(module) != "forward"):
        return "its forward was replaced"
    return _check_activation(module, block)


def _run_block(module: nn.Module, block: GatedMLP | None, fallback: Any, /, *args: Any, **kwargs: Any) -> Any:
    x = args[0] if len(args) == 1 and not kwargs else None
    is_dense = isinstance(x, Tensor) and not x.is_nested and x.layout is torch.strided
    if is_dense and block is not None and not _check_activation(module, block):
        (gate, up, down), layers = block.layer_names, module._modules
        y = run_gated_mlp(args[0], layers[gate], None if up is None else layers[up], layers[down], block.activation)
        if y is not None:
            return y
    return fallback(*args, **kwargs)


def _get_class_block(module: FusedMLPMixin) -> GatedMLP | None:
    """What the class's forward computes now: it may have been replaced since the probe."""
    if (block := module._fused_peft_patch.gated_mlp) is None or block.module_class.forward is block.forward:
        return block
    return _get_liger_block(block.module_class.forward)


def _get_liger_block(forward: Any) -> GatedMLP | None:
    entry = liger.get_gated_mlp(forward)
    return None if entry is None else GatedMLP(entry[0], entry[1], None, nn.Module, forward)


def _check_activation(module: nn.Module, block: GatedMLP) -> str:
    """Return why the activation must be called as a module, or an empty string."""
    if _private.has_global_hooks():
        return "a hook is registered on all modules"
    if block.activation_module_name is None:
        return ""
    child: Any = module._modules[block.activation_module_name]
    if _private.has_hooks(child):
        return "its activation has hooks"
    forward = accelerate.get_called_function(child)
    if get_patch(child).verified_activation == (block.activation, forward):
        return ""
    is_hub_kernel = hasattr(child, "kernel_layer_name") and hub_kernels.get_activation(forward) == block.activation
    return "" if is_hub_kernel else "its activation was replaced"


def _rebind_forward(module: nn.Module, old: Any, new: Any) -> None:
    """accelerate keeps the class's forward as a bound method, which a change of class does not reach."""
    attribute = accelerate.get_forward_attribute(module)
    if accelerate.get_bound_function(module, attribute) is old:
        vars(module)[attribute] = types.MethodType(new, module)
