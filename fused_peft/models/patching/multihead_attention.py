"""Wraps each raw projection weight of ``nn.MultiheadAttention`` in a child ``nn.Linear``, which can be adapted."""

from typing import Any

from torch import Tensor, nn

from fused_peft.layers.adapter import AdapterLinear
from fused_peft.models.patching import class_swap

_PROJECTION_NAMES = ("in_proj", "q_proj", "k_proj", "v_proj")


def create_linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """Return an ``nn.Linear`` with existing parameters, without allocating memory or advancing the RNG."""
    linear = nn.Linear.__new__(nn.Linear)
    nn.Module.__init__(linear)
    linear.out_features, linear.in_features = weight.shape
    linear._parameters.update(weight=weight, bias=bias)  # type: ignore[call-overload]
    return linear


def add_projection_modules(attention: nn.MultiheadAttention) -> None:
    """Register ``in_proj_weight`` also as ``in_proj.weight``, and likewise separate q, k and v weights."""
    for name in _PROJECTION_NAMES:
        if isinstance(child := attention._modules.get(name), AdapterLinear):
            attention._parameters[f"{name}_weight"] = child._get_base_tensor("weight")
        elif (weight := attention._parameters.get(f"{name}_weight")) is not None:
            attention.add_module(name, create_linear(weight, None).train(attention.training))
    class_swap.add_mixin(attention, ProjectionModulesMixin)


def remove_unadapted_projections(attention: nn.Module) -> None:
    """Keep one name for each weight: the child's if the child is adapted, otherwise the original name."""
    for name in _PROJECTION_NAMES:
        if (child := attention._modules.get(name)) is not None and f"{name}_weight" in attention._parameters:
            is_adapted = isinstance(child, AdapterLinear)
            # None keeps the weight's index in the order of the parameters.
            attention._parameters[f"{name}_weight"] = None if is_adapted else child._parameters["weight"]
            if not is_adapted:
                del attention._modules[name]
    if attention._modules.keys().isdisjoint(_PROJECTION_NAMES):
        class_swap.remove_mixin(attention, ProjectionModulesMixin)


# Not a PatchMixin: it must stay in place while one adapter's patches are replaced by another's.
class ProjectionModulesMixin(nn.Module):
    def __getattr__(self, name: str) -> Any:
        if name.endswith("_proj_weight") and (child_name := name.removesuffix("_weight")) in self._modules:
            return self._modules[child_name].weight  # type: ignore[union-attr]
        return super().__getattr__(name)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        for name in _PROJECTION_NAMES:
            if name in self._modules and f"{prefix}{name}_weight" in state:
                state[f"{prefix}{name}.weight"] = state.pop(f"{prefix}{name}_weight")
        super()._load_from_state_dict(state, prefix, *args)
