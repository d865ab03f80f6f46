"""Merges an adapter into the base model's weights."""

import torch
from torch import nn

from fused_peft.compat import distributed, library_models, module_names
from fused_peft.models import token_rows
from fused_peft.models.installation import expose_attention_projections, get_base_linear, uninstall_layers
from fused_peft.models.patching import replaced_layers
from fused_peft.models.patching.model_patches import MODEL_PATCHES
from fused_peft.models.state import model_state, named_tensors
from fused_peft.models.state.manifest import compute_adapter_id
from fused_peft.models.state.named_tensors import Model


def merge(model: Model) -> Model:
    """Add each update to its weight, in fp32 and rounded once, and restore the base model's own layer classes.

    Args:
        model: An adapted model, or a single adapter layer.

    Returns:
        ``model``, modified in place; for a single layer, a new base layer.

    Raises:
        ValueError: The model has no adapter, or a layer is ORFLEX, disabled, quantized, sharded or offloaded.
    """
    root = module_names.unwrap_model(model)
    replaced_layers.check_layers(root)
    layers = named_tensors.require_adapter_layers(root)
    for name, layer in layers.items():
        reason = layer.get_merge_unsupported_reason()
        if not reason and (layer.base_weight.is_meta or distributed.is_sharded(layer.base_weight)):
            reason = "its weight is sharded or offloaded; load the saved adapter into a plain model and merge that"
        if reason or not layer.enabled:
            raise ValueError(f"cannot merge {name or 'the layer'}: {reason or 'the adapter is disabled'}")
    adapter_id = compute_adapter_id(named_tensors.get_adapter_parameters(root).values())
    changed_names = _find_changed_tensor_names(root)
    # One layer at a time, so that only one extra weight is allocated and the model's output is always correct.
    while layers:
        _, layer = layers.popitem()
        linear, weight = get_base_linear(layer), layer.base_weight
        with torch.no_grad():
            # A new parameter, since the old one may be tied to an embedding or shared with the user's layer.
            linear.weight = named_tensors.create_replacement(
                weight, layer.compute_merged_weight(), weight.requires_grad
            )
        if layer is root:
            return linear  # type: ignore[return-value]
        module_names.replace_modules(root, {layer: linear})
    token_rows.merge_token_rows(root)
    with expose_attention_projections(root):
        uninstall_layers(root)
    changed_tensors = {tensor for name, tensor in named_tensors.get_base_tensors(root).items() if name in changed_names}
    for backbone in library_models.find_library_models(root):
        for patch in MODEL_PATCHES:
            patch.after_merge(backbone, adapter_id, changed_tensors)
    return model


def _find_changed_tensor_names(root: nn.Module) -> set[str]:
    """Return the base tensors that will differ from the base model's after the merge."""
    modules = module_names.get_named_modules(root)
    parts = named_tensors.get_adapter_parts(root).values()
    owners = {module for part in parts for module in ([part] if isinstance(part, nn.Module) else part.modules)}
    weights = (module_names.join_names(name, "weight") for name, module in modules.items() if module in owners)
    names = {named_tensors.get_base_tensor_name(name, modules) for name in weights}
    for prefix, part in model_state.get_adapted_modules(root).items():
        trainable = [name for name, tensor in named_tensors.get_base_tensors(part).items() if tensor.requires_grad]
        owned_rows = model_state.get_model_state(part).adapter.adapter_owned_rows
        names.update(module_names.join_names(prefix, name) for name in (*trainable, *owned_rows))
    return names
