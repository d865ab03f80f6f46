"""Finds the frozen base parameters that may have been written to, without reading their values."""

import functools
from typing import Any

from torch import Tensor, nn

from fused_peft._private import get_version
from fused_peft.models.state.named_tensors import (
    Tensors,
    get_base_tensors,
    group_names_by_tensor,
    rename_state_dict_keys,
)


class WriteTracker:
    """Records each parameter's identity and version counter at a time when it holds the base model's values.

    A fused optimizer does not increment the counter, so a parameter also counts as written once it gets a gradient.
    """

    def __init__(self) -> None:
        self.versions: dict[str, tuple[int, int] | None] = {}  # None: the parameter received a gradient
        self.is_reloaded = self.is_reloading = False  # by a load_state_dict that replaces every frozen parameter
        self.load_hooks: list[Any] = []
        self.gradient_hooks: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copied or unpickled parameter has another identity and no hook."""
        return vars(self) | {"versions": {n: v for n, v in self.versions.items() if v is None}, "gradient_hooks": {}}

    def record_versions(self, tensors: Tensors) -> None:
        # An optimizer may still apply an existing gradient.
        self.versions |= {n: (id(t), get_version(t)) if t.grad is None else None for n, t in tensors.items()}

    def mark_unchanged(self, parameters: Tensors) -> None:
        """Record that these frozen parameters hold the base model's values, and watch them for gradients."""
        self.record_versions(parameters)
        for name, parameter in parameters.items():
            if name in self.gradient_hooks:
                self.gradient_hooks.pop(name).remove()
            if parameter.is_floating_point() and not parameter.is_inference():
                # Only a trainable tensor accepts the hook, but it remains registered after freezing.
                hook = functools.partial(_mark_written, self.versions, name)
                self.gradient_hooks[name] = parameter.requires_grad_().register_post_accumulate_grad_hook(hook)
                parameter.requires_grad_(False)

    def find_written(self, tensors: Tensors) -> Tensors:
        """Return the frozen parameters among ``tensors`` that have to be compared with their row hashes."""
        frozen = _select_frozen_parameters(tensors)
        if self.is_reloaded:  # the row hashes are outdated, so they cannot verify a copy
            self.mark_unchanged({name: tensor for name, tensor in frozen.items() if name not in self.versions})
        return {name: t for name, t in frozen.items() if self.versions.get(name) != (id(t), get_version(t))}

    def register_hooks(self, root: nn.Module, tensors: Tensors) -> None:
        self.remove_hooks()
        self.load_hooks.append(root.register_load_state_dict_pre_hook(self._detect_reload))
        self.load_hooks.append(root.register_load_state_dict_post_hook(self._record_reload))
        written = self.find_written(tensors)
        self.mark_unchanged({name: t for name, t in _select_frozen_parameters(tensors).items() if name not in written})

    def remove_hooks(self) -> None:
        for handle in (*self.load_hooks, *self.gradient_hooks.values()):
            handle.remove()
        self.load_hooks, self.gradient_hooks = [], {}

    def _detect_reload(self, root: nn.Module, state_dict: Tensors, prefix: str, *_: Any) -> None:
        keys = rename_state_dict_keys(root, state_dict, prefix).keys()
        frozen = _select_frozen_parameters(get_base_tensors(root))
        self.is_reloading = not any(keys.isdisjoint(names) for names in group_names_by_tensor(frozen).values())

    def _record_reload(self, root: nn.Module, incompatible_keys: Any) -> None:
        if self.is_reloading:  # the loaded values are the base model from now on
            self.is_reloaded = True
            self.mark_unchanged(_select_frozen_parameters(get_base_tensors(root)))


def _select_frozen_parameters(tensors: Tensors) -> Tensors:
    return {name: t for name, t in tensors.items() if type(t) is nn.Parameter and not t.requires_grad}


def _mark_written(versions: dict[str, Any], name: str, parameter: Tensor) -> None:
    versions[name] = None
