"""Raises when another library replaces or copies an adapter layer, which would silently drop its adapter."""

import functools
from typing import Any, NamedTuple

from torch import nn

from fused_peft.compat import module_names
from fused_peft.compat.weight_copying import WEIGHT_COPYING_METHODS
from fused_peft.layers.adapter import AdapterLinear
from fused_peft.models.patching.module_patch import WeakModuleList, get_patch, patch_module

_ADVICE = "Make this change before adapt, or after fused_peft.merge"


class LayerSlot(NamedTuple):
    """Where `adapt` put an adapter layer."""

    name: str  # in the model
    sibling_count: int  # deleting an item of a container renumbers the other items


def record_layers(modules: dict[str, nn.Module], caller_names: set[str]) -> None:
    """Record each adapter layer in its nearest ancestor among ``caller_names``, and guard the copying methods."""
    names = {layer: name for name, layer in reversed(modules.items()) if isinstance(layer, AdapterLinear) and name}
    for name in (name for name, layer in modules.items() if layer in names):
        caller = next((ancestor for ancestor in module_names.iter_ancestors(name) if ancestor in caller_names), "")
        slot = LayerSlot(name, len(modules[name.rpartition(".")[0]]._modules))
        patch_module(modules[caller]).layer_slots[name.removeprefix(f"{caller}.")] = slot
    for module in map(modules.__getitem__, caller_names):
        for method_name, method in WEIGHT_COPYING_METHODS.items():
            layers = method.find_layers(module) if hasattr(type(module), method_name) else []
            if copied_names := [names[layer] for layer in layers if layer in names]:
                guard = functools.partial(_run_copying_method, WeakModuleList([module]), method_name, copied_names[0])
                vars(module)[method_name] = guard
                patch_module(module).instance_attributes.append(method_name)


def _run_copying_method(owner: WeakModuleList, method_name: str, layer_name: str, *args: Any, **kwargs: Any) -> Any:
    (module,) = owner
    if not WEIGHT_COPYING_METHODS[method_name].is_no_op(module, *args, **kwargs):
        raise ValueError(f"{method_name} would copy the weight of {layer_name} without its adapter. {_ADVICE}")
    return getattr(type(module), method_name)(module, *args, **kwargs)


def check_slot(module: nn.Module, path: str, slot: LayerSlot) -> None:
    """Raise if the layer at ``path`` in ``module`` was replaced. It may have been deleted, or wrapped in a module."""
    child: Any = module
    for key in path.split("."):
        siblings = child._modules
        if (child := siblings.get(key)) is None:
            return
    if isinstance(child, AdapterLinear):
        # torchao's quantize_ keeps the layer, and replaces its weight by a subclass that the kernels cannot read.
        if (weight_type := type(child._parameters.get("weight"))).__module__.startswith("torchao"):
            raise RuntimeError(f"torchao converted the weight of {slot.name} to {weight_type.__name__}. {_ADVICE}")
        return
    is_deleted = isinstance(child, nn.Identity) or (key.isdigit() and len(siblings) != slot.sibling_count)
    if not is_deleted and not any(isinstance(inner, AdapterLinear) for inner in child.modules()):
        raise RuntimeError(f"the adapter layer {slot.name} was replaced by a {type(child).__name__}. {_ADVICE}")


def check_layers(root: nn.Module) -> None:
    """Raise a RuntimeError if any adapter layer in ``root`` was replaced."""
    for module in root.modules():
        for path, slot in get_patch(module).layer_slots.items():
            check_slot(module, path, slot)
