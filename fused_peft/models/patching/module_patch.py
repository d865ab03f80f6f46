"""The one attribute in which a patched module stores everything that its mixins and hooks need."""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from fused_peft import _private
from fused_peft.models.patching import class_swap

_ATTRIBUTE = "_fused_peft_patch"


class WeakModuleList:
    """References modules without keeping a deleted block alive. A copy of the model references its own modules."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.references = list(map(weakref.ref, modules))

    def __iter__(self) -> Iterator[nn.Module]:
        return iter([module for reference in self.references if (module := reference()) is not None])

    def __getstate__(self) -> list[nn.Module]:
        return list(self)

    __setstate__ = __init__


@dataclasses.dataclass(eq=False)
class ModulePatch:
    """The state of every patch of one module. Each field's default means that its patch is not applied."""

    # call_scope.py
    is_root: bool = False
    # Runs in place of the module's call, as ``call_wrapper(module, call, *args, **kwargs)``. Must be picklable.
    call_wrapper: Callable[..., Any] | None = None
    # image_tokens.py: a `MaskReader`.
    mask_reader: Any = None
    # replaced_layers.py: a `LayerSlot` for each relative path.
    layer_slots: dict[str, Any] = dataclasses.field(default_factory=dict)
    # replicas.py
    needs_replica_sync: bool = False
    # precision.py: the dtype of the inputs and outputs of a module that was upcast to fp32.
    outer_dtype: torch.dtype | None = None
    # gated_mlp_forward.py: the `GatedMLP` that the module computes; an activation's name and its forward.
    gated_mlp: Any = None
    verified_activation: tuple[str, Any] | None = None
    # checkpointing.py: the modules whose checkpointing flags enable the hook (None: always enabled), the
    # `ReentrantCheckpointGuard` of a tower's first block, and the guards that observe this module's output.
    checkpoint_flag_modules: WeakModuleList | None = None
    checkpoint_guard: Any = None
    observing_guards: list[Any] = dataclasses.field(default_factory=list)
    # What `remove_patch` removes besides the mixins: attributes of the instance, and the hooks from `add_hook`.
    instance_attributes: list[str] = dataclasses.field(default_factory=list)
    hooks: list[Callable[..., Any]] = dataclasses.field(default_factory=list)
    # integrations/transformers.py
    was_quantized: bool = False


class PatchMixin(nn.Module):
    """Base class of the mixins, which read ``self._fused_peft_patch``."""

    # Slicing an nn.Sequential creates an instance of the patched class that has no patch of its own.
    _fused_peft_patch = ModulePatch()


def get_patch(module: nn.Module) -> ModulePatch:
    """Return the module's patch for reading. An unpatched module gets a temporary one with the default values."""
    return module.__dict__.get(_ATTRIBUTE) or ModulePatch()


def patch_module(module: nn.Module, mixin: type[PatchMixin] | None = None) -> ModulePatch:
    """Return the module's patch for writing, after creating it if necessary and adding ``mixin`` to its class."""
    if mixin is not None:
        class_swap.add_mixin(module, mixin)
    return vars(module).setdefault(_ATTRIBUTE, ModulePatch())


def add_hook(module: nn.Module, hook: Callable[..., Any], before_forward: bool = False) -> None:
    """Register a forward hook, or a pre-hook with kwargs, unless the module already has it."""
    if hook not in (hooks := patch_module(module).hooks):
        hooks.append(hook)
        if before_forward:
            module.register_forward_pre_hook(hook, with_kwargs=True)
        else:
            module.register_forward_hook(hook)


def remove_patch(module: nn.Module) -> None:
    """Remove the module's patch, its hooks and every `PatchMixin`."""
    _private.remove_hooks(module, *get_patch(module).hooks)
    for name in (*get_patch(module).instance_attributes, _ATTRIBUTE):
        vars(module).pop(name, None)
    class_swap.remove_mixin(module, PatchMixin)
