"""Wraps the calls of the modules that contain adapter layers, to open the weight cache and the image mask's scope."""

import functools
import inspect
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from fused_peft import _private
from fused_peft.compat import module_names
from fused_peft.layers.adapter import AdapterLinear
from fused_peft.layers.low_rank_forward import call_with_shared_input
from fused_peft.layers.weight_cache import run_with_weight_cache
from fused_peft.models.discovery.shared_inputs import find_shared_inputs
from fused_peft.models.discovery.weight_readers import find_children_with_weight_reads
from fused_peft.models.patching import checkpointing, class_swap, gated_mlp_forward, replaced_layers, replicas
from fused_peft.models.patching.module_patch import PatchMixin, get_patch, patch_module

_PLAIN_WEIGHT_TYPES = nn.Parameter, type(None)


class CallScopeMixin(PatchMixin):
    # Not __call__, where a transformers block may start its checkpoint: a recomputation must run this method too.
    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        patch, call = self._fused_peft_patch, super()._call_impl
        if kwargs.get("adapter_names") is not None:
            _reject_adapter_names(self)
        for path, slot in patch.layer_slots.items():
            layer = self._modules.get(path)
            if not isinstance(layer, AdapterLinear) or type(layer._parameters.get("weight")) not in _PLAIN_WEIGHT_TYPES:
                replaced_layers.check_slot(self, path, slot)
        if patch.is_root and not torch.compiler.is_compiling():
            # Not in a pre-hook: FSDP2's own hook runs first, and has already gathered the parameters.
            if _private.FSDP_ATTRIBUTE in self.__dict__:
                replicas.synchronize_replicas(self)
            if _private.is_in_function_forward():
                checkpointing.check_enclosing_checkpoint(self)
        if patch.call_wrapper is not None:
            call = functools.partial(patch.call_wrapper, self, call)
        if patch.mask_reader is None:
            return run_with_weight_cache(self, call, args, kwargs)
        return patch.mask_reader.run_call(functools.partial(run_with_weight_cache, self, call), args, kwargs)


class GenerateScopeMixin(PatchMixin):
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model's own ``generate`` as one call. A generated token is text, even the image placeholder."""
        patch, generate = self._fused_peft_patch, super().generate  # type: ignore[misc]
        run = functools.partial(run_with_weight_cache, self, generate, is_generate=True)
        return run(args, kwargs) if patch.mask_reader is None else patch.mask_reader.run_generate(run, args, kwargs)


def _reject_adapter_names(module: nn.Module) -> None:
    """peft selects an adapter for each sample with this argument, and transformers' ``**kwargs`` would discard it."""
    if "adapter_names" not in inspect.signature(module.forward).parameters:
        raise ValueError(
            "adapter_names is not supported: a call uses the active adapter for every sample. Split the batch, and "
            "call fused_peft.set_adapter before each part"
        )


def patch_calls(root: nn.Module) -> None:
    """Add the mixins to the ancestors of the adapter layers, and mark the layers whose ``weight`` an ancestor reads."""
    gated_mlp_forward.patch_gated_mlps(root)
    modules = module_names.get_named_modules(root)
    descendants: dict[nn.Module, dict[AdapterLinear, None]] = {}
    for name, layer in modules.items():
        if isinstance(layer, AdapterLinear):
            layer.has_known_owner = layer is not root
            layer.is_in_gated_mlp = get_patch(modules[name.rpartition(".")[0]]).gated_mlp is not None
            # A layer in a ModuleList is accessed through the list's name.
            attribute = next(part for part in (*reversed(name.split(".")), "") if not part.isdigit())
            for ancestor in (modules[ancestor_name] for ancestor_name in module_names.iter_ancestors(name)):
                descendants.setdefault(ancestor, {})[layer] = None
                read_names = find_children_with_weight_reads(ancestor, class_swap.get_original_class(ancestor))
                layer.weight_is_read |= attribute in read_names
    # remove_parametrizations would undo our class swap instead of its own.
    callers = {
        module: tuple(layers)
        for module, layers in descendants.items()
        if type(module).forward is not nn.Module.forward and not parametrize.is_parametrized(module)
    }
    # Of nested modules with the same layers, patch the innermost: a checkpoint may start between them.
    innermost = {layers: module for module, layers in reversed(callers.items())}
    for module, layers in callers.items():
        has_generate = hasattr(type(module), "generate")
        if module is root or has_generate or innermost[layers] is module:
            patch_module(module, CallScopeMixin)
        if has_generate:
            patch_module(module, GenerateScopeMixin)
    for module, names in find_shared_inputs(root).items():
        if module in callers:
            patch_module(module, CallScopeMixin).call_wrapper = functools.partial(call_with_shared_input, names)
    # accelerate selects the blocks to shard by the first block's class, so blocks without an adapter need it too.
    patched_classes = {class_swap.get_original_class(m) for m in callers if isinstance(m, CallScopeMixin)}
    for module in modules.values():
        cls = type(module)
        if cls in patched_classes and module not in callers and not cls.__module__.startswith("torch."):
            patch_module(module, CallScopeMixin)
    caller_names = {name for name, module in modules.items() if isinstance(module, CallScopeMixin)}
    replaced_layers.record_layers(modules, caller_names)
    patch = patch_module(root)
    patch.is_root = patch.needs_replica_sync = True
