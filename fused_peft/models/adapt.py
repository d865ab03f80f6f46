"""Resolves configs into layer specs, and installs those in a model."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import nn

from fused_peft.compat import distributed, module_names, peft
from fused_peft.layers import base_layers
from fused_peft.layers.adapter import AdapterLinear
from fused_peft.models import installation, token_rows
from fused_peft.models.config import AdapterConfig, ResolvedConfig, can_train
from fused_peft.models.patching import replicas
from fused_peft.models.peft_config import resolve_peft_config
from fused_peft.models.state import model_state, named_tensors
from fused_peft.models.state.named_tensors import Model


def adapt(model: Model, config: AdapterConfig | Sequence[Any] | Any) -> Model:
    """Add adapter layers to a model in place, and freeze all other parameters except the head's.

    Args:
        model: Any module that no distributed engine has wrapped yet.
        config: An `SRSAConfig`, `ORFLEXConfig`, `LoRAConfig` or ``peft.LoraConfig``; or a list of them that target
            different layers, which together form one adapter.

    Returns:
        ``model``.

    Raises:
        TypeError: ``model`` is not a module, or ``config`` is not a config.
        ValueError: A config does not fit the model, two configs overlap, or the model already has an adapter. The
            model is then unchanged.
    """
    configs = list(config) if isinstance(config, list | tuple) else [config]
    if not configs or not all(isinstance(item, AdapterConfig) or peft.is_peft_config(item) for item in configs):
        expected = "an SRSAConfig, ORFLEXConfig, LoRAConfig or peft.LoraConfig, or a list of them"
        raise TypeError(f"config must be {expected}, got {config!r}")
    root = module_names.unwrap_model(model)
    if engine := distributed.get_distributed_engine(model):
        raise ValueError(f"{engine} would not synchronize new parameters; add the adapter first, then wrap the model")
    if named_tensors.get_adapter_layers(root):
        raise ValueError("the model already has an adapter; merge or unload it, or start from a fresh base model")
    with installation.expose_attention_projections(root):
        resolved = [c.resolve(root) if isinstance(c, AdapterConfig) else resolve_peft_config(root, c) for c in configs]
        _check_no_overlap(root, resolved)
        _install_resolved(root, resolved)
    return model


def _install_resolved(root: nn.Module, resolved: list[ResolvedConfig]) -> None:
    layers = _create_initialized_layers(root, resolved)
    saved_names = [name for item in resolved for name in item.saved_tensors]
    frozen_names = {name for item in resolved for name in item.frozen_names}
    untied_names = list(dict.fromkeys(name for item in resolved for name in item.untied_names))
    trained_names = _find_trained_parameters(root, [n for n in saved_names if n not in frozen_names], untied_names)
    token_selections = [item.token_indices for item in resolved if item.token_indices]
    for indices in token_selections:
        token_rows.create_meta_parameters(root, token_rows.resolve_token_rows(root, indices), list(layers))

    # All validation is above, so that an error leaves the model unchanged.
    model_state.snapshot_base_model(root, state := model_state.get_model_state(root))
    descriptions = [item.description for item in resolved]
    state.adapter.config = descriptions if len(descriptions) > 1 else descriptions[0]
    installation.install_adapter(
        root,
        state,
        layers,
        owned_rows=dict.fromkeys(saved_names, 0),
        trained_names=trained_names,
        fp32_names=trained_names,
        untied_names=untied_names,
    )
    for indices in token_selections:
        token_rows.add_token_rows(root, indices)
    for name, tensor in module_names.get_named_tensors(root).items() if frozen_names else ():
        if name in frozen_names:
            tensor.requires_grad_(False)


def _check_no_overlap(root: nn.Module, resolved: list[ResolvedConfig]) -> None:
    modules = module_names.get_named_modules(root)
    for (first_index, first), (second_index, second) in itertools.permutations(enumerate(resolved), 2):
        second_layers, second_tensors = {modules[name] for name in second.layers}, set(second.saved_tensors)
        for name in first.layers:
            if modules[name] in second_layers:
                raise ValueError(
                    f"configs {first_index} and {second_index} overlap: both target {name}; "
                    "narrow target_modules or set exclude_modules in one of them"
                )
            if named_tensors.get_base_tensor_name(f"{name}.weight", modules) in second_tensors:
                raise ValueError(
                    f"configs {first_index} and {second_index} overlap: config {first_index} targets {name}, which "
                    f"config {second_index} trains in full; give that one a modules_to_save without it"
                )


def _create_initialized_layers(root: nn.Module, resolved: list[ResolvedConfig]) -> dict[str, AdapterLinear]:
    modules, specs = module_names.get_named_modules(root), {n: s for item in resolved for n, s in item.layers.items()}
    devices = (base_layers.get_execution_device(modules[name]) for name in specs)
    with replicas.use_same_seed_on_all_ranks(resolved[0].seed, devices):
        layers = installation.create_layers(root, specs)
        for item in resolved:
            for name in item.layers:
                item.initialize_layer(layers[name])
    return layers


def _find_trained_parameters(root: nn.Module, names: list[str], untied_names: list[str]) -> set[str]:
    """Return the parameters among ``names`` with those that stay tied to them. Raises if one of them cannot train."""
    modules, tensors = module_names.get_named_modules(root), named_tensors.get_base_tensors(root)
    for name in names:
        if base_layers.is_offloaded(modules[name.rpartition(".")[0]]):
            raise ValueError(f"{name} is offloaded and cannot train; keep it on a device, or leave it frozen")
        if isinstance(tensors[name], nn.Parameter) and not can_train(tensors[name]):
            raise ValueError(f"{name} is quantized or sharded and cannot train; give a modules_to_save without it")
    tied_tensors = {tensors[name] for name in names if name not in untied_names}
    aliases = [name for name, tensor in tensors.items() if tensor in tied_tensors and name not in untied_names]
    return {name for name in (*names, *aliases) if isinstance(tensors[name], nn.Parameter)}
