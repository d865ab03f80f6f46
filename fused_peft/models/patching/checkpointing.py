"""Gives adapters their gradients under reentrant checkpointing when everything before the first block is frozen.

A reentrant checkpoint has no backward unless one of its inputs requires a gradient, so the adapters inside it would
silently not train. Hooks make the embedding's output, or ``inputs_embeds``, require a gradient.
`ReentrantCheckpointGuard` detects a checkpoint whose input comes from elsewhere, and raises in the backward.
"""

import dataclasses
import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn

from fused_peft import _private
from fused_peft.compat import module_names
from fused_peft.layers.adapter import AdapterLinear
from fused_peft.models.discovery.heads import find_task_heads
from fused_peft.models.discovery.towers import find_towers
from fused_peft.models.patching.module_patch import WeakModuleList, add_hook, get_patch, patch_module

_WEIGHTED_CLASSES = nn.Embedding, nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
_CHECKPOINTING_FLAGS = "gradient_checkpointing", "grad_checkpointing"
# About one block. With more frozen layers before the first adapter, an unnecessary backward through them is expensive.
_MAX_UNCONDITIONAL_LAYERS = 8
_DUMMY_LEAF = torch.zeros((), device="cpu", requires_grad=True)


class _RequireGrad(torch.autograd.Function):
    """``requires_grad_()`` without creating a leaf, which would forbid in-place operations and store its gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, dummy_leaf: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        return None, None


@dataclasses.dataclass(eq=False)
class ReentrantCheckpointGuard:
    """Raises if a tower's first adapter ran in a reentrant checkpoint that the backward did not recompute."""

    layer_name: str
    # The backward is detected at these modules' outputs. They get their hooks at the first reentrant checkpoint.
    output_modules: WeakModuleList
    awaits_recomputation: bool = False

    def record_forward(self, block: nn.Module) -> None:
        if torch.is_grad_enabled():
            self.awaits_recomputation = False
        elif _private.is_in_function_forward():
            self.awaits_recomputation = any(parameter.requires_grad for parameter in block.parameters())
            for module in self.output_modules:
                add_hook(module, _observe_output)
                if self not in (guards := get_patch(module).observing_guards):
                    guards.append(self)

    def queue_check(self, gradient: Tensor) -> None:
        if _private.is_in_full_backward():
            _private.queue_backward_callback(self.check_recomputed)

    def check_recomputed(self) -> None:
        if self.awaits_recomputation:
            raise RuntimeError(
                f"the adapter of {self.layer_name} got no gradient: it ran in a reentrant checkpoint none of whose "
                "inputs requires one. Pass use_reentrant=False, or call requires_grad_() on the checkpoint's input"
            )


def check_enclosing_checkpoint(root: nn.Module) -> None:
    """Raise if the whole model trains in a reentrant checkpoint without a backward, which no guard could observe."""
    if not root.training or _private.get_running_function_nodes():
        return
    layers = [module for module in root.modules() if isinstance(module, AdapterLinear) and module.enabled]
    if any(parameter.requires_grad for layer in layers for parameter in layer.parameters()):
        raise RuntimeError(
            "the adapter would get no gradient: the model runs in a reentrant checkpoint none of whose inputs requires "
            "one. Pass use_reentrant=False, call requires_grad_() on its input, or call eval() for inference"
        )


def patch_checkpoint_inputs(model: nn.Module, layer_names: list[str]) -> None:
    """Add the hooks and one guard for each tower that contains one of the adapter layers in ``layer_names``."""
    modules, towers, adapted_names = module_names.get_named_modules(model), find_towers(model), set(layer_names)
    tower_by_layer = {
        name: module_names.find_enclosing(name, towers)
        for name, module in modules.items()
        if isinstance(module, _WEIGHTED_CLASSES)
    }
    output_modules = [*(modules[name] for name in find_task_heads(model)), _find_caller(layer_names[-1], modules)]
    for tower in dict.fromkeys(tower_by_layer[name] for name in layer_names):
        names = [name for name in tower_by_layer if tower_by_layer[name] == tower]
        first_index = next(index for index, name in enumerate(names) if name in adapted_names)
        ancestors = [modules[name] for name in module_names.iter_ancestors(names[first_index])]
        has_flag = any(hasattr(module, flag) for module in ancestors for flag in _CHECKPOINTING_FLAGS)
        flag_modules = WeakModuleList(ancestors) if first_index > _MAX_UNCONDITIONAL_LAYERS and has_flag else None
        if first_index > 0:
            patch_module(modules[names[0]]).checkpoint_flag_modules = flag_modules
            add_hook(modules[names[0]], _require_output_grad)
        # A first layer in the adapter's own stack of blocks may be checkpointed too; then use the model's input.
        stack = re.match(r"(.*?)\b\d+\b", names[first_index])
        uses_model_input = first_index == 0 or (stack and names[0].startswith(stack[1]))
        for module in ancestors:
            takes_embeddings = "inputs_embeds" in inspect.signature(module.forward).parameters
            if takes_embeddings or (uses_model_input and module is model):
                patch_module(module).checkpoint_flag_modules = flag_modules
                add_hook(module, _require_input_grad, before_forward=True)
        block = _find_caller(names[first_index], modules)
        if (patch := patch_module(block)).checkpoint_guard is None:
            patch.checkpoint_guard = ReentrantCheckpointGuard(names[first_index], WeakModuleList(output_modules))
            add_hook(block, _observe_first_block)


def _find_caller(layer_name: str, modules: dict[str, nn.Module]) -> nn.Module:
    """Return the module to hook for a layer: normally its parent, which may read its weight without calling it."""
    parent = modules[layer_name.rpartition(".")[0]]
    is_container = isinstance(parent, nn.Sequential) or type(parent).forward is nn.Module.forward
    return modules[layer_name] if is_container else parent


def _observe_first_block(module: nn.Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_compiling():
        get_patch(module).checkpoint_guard.record_forward(module)


def _observe_output(module: nn.Module, args: Any, output: Any) -> None:
    if torch.compiler.is_compiling() or _private.is_in_backward():
        return
    tensors = [leaf for leaf in _private.tree_leaves(output) if isinstance(leaf, Tensor) and leaf.grad_fn is not None]
    is_inference = not torch.is_grad_enabled() and not _private.is_in_function_forward()
    for guard in get_patch(module).observing_guards:
        guard.awaits_recomputation &= not is_inference
        for tensor in tensors if guard.awaits_recomputation else ():
            tensor.register_hook(guard.queue_check)


def _require_output_grad(module: nn.Module, args: Any, output: Any) -> Any:
    return _require_grad(module, output)


def _require_input_grad(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if "inputs_embeds" in kwargs:
        return args, {**kwargs, "inputs_embeds": _require_grad(module, kwargs["inputs_embeds"])}
    return ((_require_grad(module, args[0]), *args[1:]), kwargs) if args else None


def _require_grad(module: nn.Module, value: Any) -> Any:
    # torch.compile, torch.func and torch.export determine themselves which tensors need a gradient.
    if torch.compiler.is_compiling() or _private.needs_plain_operators() or not torch.is_grad_enabled():
        return value
    if not isinstance(value, Tensor) or value.requires_grad or not value.is_floating_point():
        return value
    flag_modules = get_patch(module).checkpoint_flag_modules
    if flag_modules is None or any(getattr(m, flag, False) for m in flag_modules for flag in _CHECKPOINTING_FLAGS):
        return _RequireGrad.apply(value, _DUMMY_LEAF)
    return value
