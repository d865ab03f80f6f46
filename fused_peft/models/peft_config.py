"""Resolves a ``peft.LoraConfig`` by peft's rules, into the adapter that ``peft.get_peft_model`` would create."""

import functools
import re
from typing import Any

from torch import nn

from fused_peft.compat import module_names, peft, transformers
from fused_peft.layers import base_layers
from fused_peft.layers.adapter import init_linear
from fused_peft.layers.srsa import FusedSRSALinear
from fused_peft.layers.token_rows import PARAMETER_NAME
from fused_peft.models import token_rows
from fused_peft.models.config import ResolvedConfig, create_layer_spec, find_saved_tensors, normalize_token_indices
from fused_peft.models.discovery import projections, targets
from fused_peft.models.state import named_tensors
from fused_peft.models.state.manifest import LayerSpec


def resolve_peft_config(root: nn.Module, lora_config: Any) -> ResolvedConfig:
    """Return the layers and base tensors that ``lora_config`` selects in ``root``. Neither argument is modified.

    Raises:
        ValueError: The config has an unsupported field, or targets no module or one that cannot be adapted.
    """
    try:
        config = peft.convert_lora_config(lora_config, root)
        modules, layers = module_names.get_named_modules(root), _resolve_layers(root, config)
    except re.error as error:
        raise ValueError(f"{error.pattern!r} in the LoraConfig is not a regular expression: {error}") from error
    saved_modules = [name for name in modules if module_names.matches_patterns(name, config["modules_to_save"])]
    saved_tensors = find_saved_tensors(root, saved_modules, ())
    tensors = named_tensors.get_base_tensors(root)
    biases = [
        name
        for name, tensor in tensors.items()
        if isinstance(tensor, nn.Parameter) and module_names.matches_suffix(name, "bias")
        if config["bias"] == "all" or (config["bias"] == "lora_only" and name.removesuffix(".bias") in layers)
    ]
    # peft trains a copy of each saved module, which unties it from the rest of the model.
    keeps_ties = config["ensure_weight_tying"] and any(map(_is_embedding_name, config["modules_to_save"] or ()))
    aliases = named_tensors.group_names_by_tensor(tensors)
    untied_names = [
        name
        for name in saved_tensors
        if isinstance(tensors[name], nn.Parameter) and not keeps_ties
        if len({modules[alias.rpartition(".")[0]] for alias in aliases[tensors[name]]}) > 1
    ]
    token_indices = normalize_token_indices(config["trainable_token_indices"])
    row_owners = list(token_rows.resolve_token_rows(root, token_indices)) if token_indices else []
    if config["ensure_weight_tying"] and len({modules[name].weight for name in row_owners}) < len(row_owners):
        raise ValueError(f"ensure_weight_tying=True needs equal trainable_token_indices for the tied {row_owners}")
    row_names = [module_names.join_names(name, PARAMETER_NAME) for name in row_owners]
    return ResolvedConfig(
        description={"method": "lora", "peft_config": config},
        layers=layers,
        saved_tensors=saved_tensors + biases,
        untied_names=untied_names,
        frozen_names=saved_tensors + row_names if config["inference_mode"] else [],
        token_indices=token_indices,
        initialize_layer=functools.partial(_initialize_layer, config),
    )


def _resolve_layers(root: nn.Module, config: dict[str, Any]) -> dict[str, LayerSpec]:
    modules, layers = module_names.get_named_modules(root), dict[str, LayerSpec]()
    for name in _find_target_names(root, config):
        options = peft.get_layer_options(config, name)
        is_attention = isinstance(modules[name], nn.MultiheadAttention)
        if is_attention or peft.find_multihead_attention(name, modules):
            options["dropout"] = 0.0  # peft merges these updates into the weights, so it applies no dropout
        for layer_name in [f"{name}.in_proj", f"{name}.out_proj"] if is_attention else [name]:
            layers.setdefault(layer_name, create_layer_spec(FusedSRSALinear, modules[layer_name], options))
    return layers


def _find_target_names(root: nn.Module, config: dict[str, Any]) -> list[str]:
    modules, first_names = module_names.get_named_modules(root), dict[nn.Module, str]()
    for name, module in modules.items():
        # nn.MultiheadAttention's input projections are modules only for this package.
        if name and (name.endswith("out_proj") or not peft.find_multihead_attention(name, modules)):
            first_names.setdefault(module, name)
    if str(config["target_modules"]).lower() == "all-linear":
        lm_head = transformers.get_lm_head(root)
        first_names = {
            module: name for module, name in first_names.items() if _is_linear(module) and module is not lm_head
        }
        config = config | {"target_modules": ".*"}
    selected = [
        projections.Target(name, module, unsupported_reason=_get_unsupported_reason(root, config, name, module))
        for module, name in first_names.items()
        if peft.is_target(config, name)
    ]
    if not selected:
        fields = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save")
        selection = ", ".join(f"{field}={config[field]!r}" for field in fields if config[field] is not None)
        raise ValueError(f"no module of this {type(root).__name__} is selected by {selection}")
    targets.check_targets_supported(selected)
    return [target.name for target in selected]


def _is_linear(module: nn.Module) -> bool:
    is_convolution = isinstance(module, projections.CONVOLUTIONS)
    return peft.is_peft_layer(module) or (not is_convolution and base_layers.get_feature_counts(module) is not None)


def _get_unsupported_reason(root: nn.Module, config: dict[str, Any], name: str, module: Any) -> str:
    if isinstance(module, nn.MultiheadAttention):
        return "" if "in_proj" in module._modules else "its kdim or vdim differs from embed_dim"
    if reason := projections.get_layer_unsupported_reason(module):
        return reason
    tied_embeddings = (m for m in root.modules() if isinstance(m, nn.Embedding) and m.weight is module.weight)
    if config["ensure_weight_tying"] and _is_embedding_name(name) and any(True for _ in tied_embeddings):
        return "with ensure_weight_tying=True peft also adapts the tied embedding, which is not supported"
    return ""


def _is_embedding_name(name: str) -> bool:
    return module_names.matches_patterns(name, peft.EMBEDDING_NAMES)


def _initialize_layer(config: dict[str, Any], layer: Any) -> None:
    """The layer already has the initialization of ``init_lora_weights=True``."""
    if config["init_lora_weights"] == "gaussian":
        nn.init.normal_(layer.down, std=1 / layer.options.rank)
    elif not config["init_lora_weights"]:
        init_linear(layer.up, fan_in=layer.options.rank)
    if config["inference_mode"]:
        layer.training = False
        for parameter in layer.get_adapter_parameters().values():
            parameter.requires_grad_(False)
