"""Loads an adapter into a base model, or in place of another adapter."""

import itertools

from torch import nn

from fused_peft.compat.distributed import get_distributed_engine
from fused_peft.compat.module_names import find_enclosing, get_named_modules, unwrap_model
from fused_peft.models.state.manifest import Manifest, replace_name_prefix
from fused_peft.models.state.model_state import get_adapted_modules
from fused_peft.models.state.named_tensors import Model, Tensors
from fused_peft.models.switching import activate_adapter
from fused_peft.serialization.save import find_wrapped_model_name


def load_adapter_tensors(
    model: Model, manifest: Manifest, tensors: Tensors, name: str | None = None, check_base: bool = True
) -> Model:
    """Like `load_adapter`, for an adapter that is already in memory."""
    if name is not None and not (isinstance(name, str) and name):
        raise ValueError(f"name must be a non-empty string, got {name!r}")
    root, manifest, tensors = _align_prefixes(unwrap_model(model), manifest, tensors)
    engine = get_distributed_engine(model) or get_distributed_engine(root)
    activate_adapter(root, manifest, tensors, name, engine, check_base)
    return model


def _align_prefixes(root: nn.Module, manifest: Manifest, tensors: Tensors) -> tuple[nn.Module, Manifest, Tensors]:
    """Return the module to load into, and the adapter in that module's names. Either side may be a wrapper."""
    modules, inner = get_named_modules(root), find_wrapped_model_name(root)

    def has_module(name: str) -> bool:
        # The packed projection of nn.MultiheadAttention is not a module until it is adapted.
        return name in modules or isinstance(modules.get(name.rpartition(".")[0]), nn.MultiheadAttention)

    for old, new in itertools.product(dict.fromkeys(["", manifest.inner]), dict.fromkeys(["", inner])):
        renamed, values = replace_name_prefix(manifest, tensors, old, new)
        if len(renamed.layers) == len(manifest.layers) and all(map(has_module, renamed.layers)):
            adapted_names = list(get_adapted_modules(root))
            targets_inner = inner and (adapted_names == [inner] or (new and not adapted_names))
            if targets_inner and all(find_enclosing(name, [inner]) for name in values):
                return modules[inner], *replace_name_prefix(renamed, values, inner, "")
            return root, renamed, values
    return root, manifest, tensors
