"""Trains a head in fp32 over a half-precision base: GradScaler rejects fp16, and bf16 rounds small updates away."""

from collections.abc import Callable, Collection
from typing import Any, Self

import torch
from torch import Tensor, nn

from fused_peft import _private
from fused_peft.backends import AUTOCAST_DEVICES
from fused_peft.compat import module_names
from fused_peft.layers.adapter import AdapterLinear
from fused_peft.models.discovery import heads
from fused_peft.models.patching import class_swap
from fused_peft.models.patching.module_patch import PatchMixin, get_patch, patch_module
from fused_peft.ops.dense import HALF_DTYPES


class UpcastMixin(PatchMixin):
    """Casts the inputs of a module with fp32 parameters to fp32, and its outputs to the surrounding model's dtype."""

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        outer_dtype = self._fused_peft_patch.outer_dtype
        for parameter in self._parameters.values():  # empty in a DataParallel replica
            # The user or a distributed engine may have cast the parameters to half precision again.
            if parameter is not None:
                outer_dtype = outer_dtype if _needs_casts(parameter) else None
                break
        if outer_dtype not in HALF_DTYPES:
            return super()._call_impl(*args, **kwargs)
        kwargs = kwargs and _cast_tree(kwargs, torch.float32)
        output = super()._call_impl(*[_cast_tree(value, torch.float32) for value in args], **kwargs)
        return _cast_tree(output, outer_dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if (patch := self._fused_peft_patch).outer_dtype is not None:
            patch.outer_dtype = fn(torch.empty(0, dtype=patch.outer_dtype)).dtype
        return super()._apply(fn, recurse)


def _needs_casts(parameter: Tensor) -> bool:
    device_type = AUTOCAST_DEVICES.get(parameter.device.type, parameter.device.type)
    return parameter.dtype is torch.float32 and not torch.is_autocast_enabled(device_type)


def _cast_tree(value: Any, dtype: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    return _private.tree_map_only(Tensor, lambda tensor: _cast_tree(tensor, dtype), value)


def _get_float_tensors(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*module.parameters(), *module.buffers()) if tensor.is_floating_point()]


def _cast_in_place(tensor: Tensor, dtype: torch.dtype) -> None:
    tensor.grad, tensor.data = None, tensor.data.to(dtype)


def upcast_trainable_modules(root: nn.Module, trained: Collection[Tensor]) -> None:
    """Cast to fp32 each module whose parameters are all in half precision and all in ``trained``.

    Embeddings and a language model's head keep their dtype: they are large, and determine the whole model's dtype.
    """
    candidates = {tensor for tensor in trained if tensor.dtype in HALF_DTYPES}
    if not candidates:
        return
    modules, task_heads = module_names.get_named_modules(root), heads.find_heads(root).task
    language_heads = [modules[name] for name in heads.find_output_heads(root) if name not in task_heads]
    for module in (*language_heads, *(module for module in modules.values() if isinstance(module, nn.Embedding))):
        candidates.difference_update(module.parameters())

    def can_upcast(module: nn.Module) -> bool:
        is_layer = bool(list(module.parameters(recurse=False))) and type(module).forward is not nn.Module.forward
        return is_layer and not isinstance(module, AdapterLinear) and candidates.issuperset(module.parameters())

    names: list[str] = []
    for name, module in modules.items():
        if name and not module_names.find_enclosing(name, names) and can_upcast(module):
            names.append(name)
    for module, dtype in {modules[name]: next(modules[name].parameters()).dtype for name in names}.items():
        patch_module(module, UpcastMixin).outer_dtype = dtype
        for tensor in _get_float_tensors(module):
            _cast_in_place(tensor, torch.float32)


def get_base_dtypes(root: nn.Module) -> dict[Tensor, torch.dtype]:
    """Return the dtype that `restore_base_dtypes` would give each upcast tensor."""
    return {
        tensor: dtype
        for module in root.modules()
        if (dtype := get_patch(module).outer_dtype)
        for tensor in _get_float_tensors(module)
        if tensor.dtype is torch.float32
    }


def restore_base_dtypes(root: nn.Module) -> None:
    """Undo `upcast_trainable_modules`."""
    for tensor, dtype in get_base_dtypes(root).items():
        _cast_in_place(tensor, dtype)
    for module in root.modules():
        get_patch(module).outer_dtype = None
        class_swap.remove_mixin(module, UpcastMixin)
