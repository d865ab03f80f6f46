"""Replaces a model's adapter by one from a file, by another that the model holds, or by none."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fused_peft.bases import LazyBasis
from fused_peft.compat import distributed
from fused_peft.compat.module_names import unwrap_model
from fused_peft.layers.adapter import AdapterLinear
from fused_peft.models import installation, token_rows, validation
from fused_peft.models.state import base_checks, model_state, named_tensors
from fused_peft.models.state import manifest as manifests
from fused_peft.models.state.manifest import Manifest, get_layer_specs
from fused_peft.models.state.model_state import BaseRows, ModelState, StartRows
from fused_peft.models.state.named_tensors import Layers, Model, Tensors, get_adapter_layers, get_base_tensors


class InactiveAdapter(NamedTuple):
    manifest: Manifest
    tensors: Tensors  # trainable tensors are the original parameters, so that their optimizer stays valid
    bases: list[LazyBasis]  # kept alive, because recomputing them takes seconds


class SwitchPlan(NamedTuple):
    """A validated change of adapter."""

    state: ModelState
    layers: Layers  # the model's own if they can be reused, else new ones
    trained_names: set[str]
    base_rows: dict[str, BaseRows]
    unrestorable: StartRows
    keeps_current: bool  # the current adapter remains available under its name
    changes_parameters: bool  # the set of trainable parameters changes


def set_adapter(model: Model, name: str) -> Model:
    """Activate the adapter that was loaded under ``name``. On an error nothing changes.

    Args:
        model: An adapted model, or a wrapper of one.
        name: The name passed to `load_adapter`. An adapter that was given no name is ``"default"``.

    Returns:
        ``model``.

    Raises:
        ValueError: There is no such adapter, the base has changed, or DDP, FSDP2 or DeepSpeed manages the model.
    """
    state = model_state.get_model_state(root := _find_adapted_root(model))
    if name != state.adapter.name:
        if name not in state.inactive_adapters:
            available = sorted([state.adapter.name, *state.inactive_adapters])
            raise ValueError(f"the model has no adapter {name!r}; it has {available}")
        manifest, tensors, _ = state.inactive_adapters[name]
        activate_adapter(root, manifest, tensors, name, distributed.get_distributed_engine(model), check_base=False)
    return model


def unload(model: Model) -> Model:
    """Remove every adapter and restore the base model, with its original head. On an error nothing changes.

    Args:
        model: An adapted model, a wrapper of one, or a single adapter layer.

    Returns:
        ``model``; for a single layer, its base layer.

    Raises:
        ValueError: The model has no adapter, its base has changed, or DDP, FSDP2 or DeepSpeed manages it.
    """
    _require_enabled(get_adapter_layers(root := _find_adapted_root(model)))
    if engine := distributed.get_distributed_engine(model):
        raise ValueError(f"cannot unload the adapter while {engine} synchronises its parameters")
    if isinstance(root, AdapterLinear):
        return installation.get_base_linear(root)  # type: ignore[return-value]
    state, tensors = model_state.get_model_state(root), get_base_tensors(root)
    base_rows = model_state.get_base_rows(root, state, tensors)
    if unrestorable := model_state.find_unrestorable_rows(state, tensors, base_rows):
        raise model_state.create_unknown_base_error(min(unrestorable))
    _restore_base_rows(tensors, base_rows)
    with installation.expose_attention_projections(root):
        installation.uninstall_layers(root)
    installation.set_untied_parameters(root, state, [])
    for name, tensor in get_base_tensors(root).items():
        if isinstance(tensor, nn.Parameter):
            tensor.requires_grad_(name in state.base.trainable_names).grad = None
    return model


def _find_adapted_root(model: nn.Module) -> nn.Module:
    """Return the one adapted submodule that holds all adapter layers, or else the unwrapped model."""
    layer_count = len(named_tensors.require_adapter_layers(root := unwrap_model(model)))
    modules = list(model_state.get_adapted_modules(root).values())
    return modules[0] if len(modules) == 1 and len(get_adapter_layers(modules[0])) == layer_count else root


def _require_enabled(layers: Layers) -> None:
    if not all(layer.enabled for layer in layers.values()):
        raise ValueError("the model is inside disabled()")


def activate_adapter(
    root: nn.Module, manifest: Manifest, values: Tensors, name: str | None, engine: str, check_base: bool
) -> None:
    """Install this adapter, and keep the current one if it has another name. On an error nothing changes."""
    distributed.reshard_parameters(root)
    with installation.expose_attention_projections(root):
        plan = plan_switch(root, manifest, values, name, engine, check_base)
        apply_switch_plan(root, plan, manifest, values, name)


def plan_switch(
    root: nn.Module, manifest: Manifest, values: Tensors, name: str | None, engine: str, check_base: bool
) -> SwitchPlan:
    """Validate the adapter against the model, without modifying the model."""
    message = f"it trains other parameters than {engine} was set up to synchronise; load it before wrapping the model"
    _require_enabled(current_layers := get_adapter_layers(root))
    state, specs = model_state.get_model_state(root), validation.resolve_layer_specs(root, manifest)
    current, keeps_current = state.adapter, bool(current_layers) and name not in (None, state.adapter.name)
    if specs == get_layer_specs(current_layers) and not keeps_current:
        validation.require_materialized(named_tensors.get_adapter_tensors(layers := current_layers))
    elif engine:
        raise ValueError(message)
    else:
        with token_rows.detach_token_rows(root):  # a new layer may wrap a head that has rows now
            layers = validation.create_meta_layers(root, specs)
    tensors, stored_names = get_base_tensors(root), manifest.get_stored_names()
    validation.check_tensors(root, manifest, layers, model_state.apply_base_ties(state, tensors), values)
    validation.check_frozen_bases(manifest, layers)

    base_rows = model_state.get_base_rows(root, state, tensors)
    unrestorable = model_state.find_unrestorable_rows(state, tensors, base_rows)
    for key, row in unrestorable.items():
        is_overwritten = key in stored_names and (manifest.get_start_row(key) or 0) <= row
        if keeps_current or (key in current.adapter_owned_rows and not is_overwritten):
            raise model_state.create_unknown_base_error(key)
    model_state.snapshot_base_model(root, state)
    if check_base:
        base_checks.check_base(root, manifest, values, state, unrestorable)

    trained_keys = set(manifest.whole) - set(manifest.frozen)
    trained = {n for n, key in stored_names.items() if key in trained_keys and isinstance(tensors[n], nn.Parameter)}
    unfreezes = any(not tensors[key].requires_grad for key in trained - current.trained_names)
    changes_tying, freezes = current.untied.keys() != set(manifest.untied), not current.trained_names <= trained
    changes_layers = layers is not current_layers or manifest.token_rows != manifests.get_token_row_specs(root)
    if (changes_parameters := changes_layers or unfreezes or freezes or changes_tying) and engine:
        raise ValueError(message)
    return SwitchPlan(state, layers, trained, base_rows, unrestorable, keeps_current, changes_parameters)


def apply_switch_plan(root: nn.Module, plan: SwitchPlan, manifest: Manifest, values: Tensors, name: Any) -> None:
    state, adapter, stored_names = plan.state, plan.state.adapter, manifest.get_stored_names()
    if plan.keeps_current:
        state.inactive_adapters[adapter.name] = deactivate_adapter(root, state, plan.layers)
    _restore_base_rows(get_base_tensors(root), plan.base_rows)
    owned_names = stored_names.keys() - _find_already_loaded_names(root, plan, manifest, values)
    owned_rows = {key: manifest.get_start_row(key) or 0 for key in owned_names}
    inactive = state.inactive_adapters.pop(name, None)
    adapter.name, adapter.config, adapter.metadata = name or adapter.name, manifest.config, manifest.metadata
    for layer in set(plan.layers.values()).difference(root.modules()):
        layer.materialize_adapter()
    if plan.changes_parameters:
        installation.install_adapter(
            root,
            state,
            plan.layers,
            owned_rows=owned_rows,
            trained_names=plan.trained_names,
            fp32_names=[key for key in plan.trained_names if values[stored_names[key]].dtype is torch.float32],
            untied_names=manifest.untied,
            unknown_names=plan.unrestorable,
        )
    else:
        model_state.attach_model_state(root, state, owned_rows, plan.trained_names, plan.unrestorable)
    token_rows.install_token_rows(root, manifest.token_rows)
    tensors, reused_parameters = get_base_tensors(root), {}
    parameters = named_tensors.get_adapter_parameters(root)
    for key, tensor in (parameters | {n: tensors[n] for n in stored_names}).items():
        value = values[stored_names.get(key, key)]
        if inactive and values is inactive.tensors and isinstance(value, nn.Parameter):
            reused_parameters[tensor] = _move_parameter(value, tensor)
        else:
            distributed.assign_tensor(tensor, BaseRows(manifest.get_start_row(key) or 0, value).apply_to_tensor(tensor))
    named_tensors.replace_tensors(root.modules(), reused_parameters)


def _find_already_loaded_names(root: nn.Module, plan: SwitchPlan, manifest: Manifest, values: Tensors) -> set[str]:
    """Return the frozen tensors that changed after `adapt` and equal the file's, as when the base was loaded late.

    The adapter does not take ownership of them, so `disabled` keeps treating them as the base.
    """
    tensors, stored_names, names = get_base_tensors(root), manifest.get_stored_names(), set()
    owned_names = plan.trained_names.union(plan.state.adapter.adapter_owned_rows)
    for name in (plan.unrestorable.keys() & stored_names) - owned_names:
        if not distributed.is_sharded(tensor := tensors[name]):
            rows = tensor[start:] if (start := manifest.get_start_row(name)) else tensor
            names |= {name} if torch.equal(rows, values[stored_names[name]].to(rows)) else set()
    return names


def _restore_base_rows(tensors: Tensors, base_rows: dict[str, BaseRows]) -> None:
    for tensor, rows in {tensors[name]: rows for name, rows in base_rows.items()}.items():
        distributed.assign_tensor(tensor, rows.apply_to_tensor(tensor))


def deactivate_adapter(root: nn.Module, state: ModelState, next_layers: Layers) -> InactiveAdapter:
    """Extract the current adapter with its parameters, and leave frozen copies of those in the model."""
    layers, tensors, owned_rows = get_adapter_layers(root), get_base_tensors(root), state.adapter.adapter_owned_rows
    trained = state.adapter.trained_names | {name for name, tensor in tensors.items() if tensor.requires_grad}
    start_rows = {n: 0 if n in trained else owned_rows[n] for n in tensors if n in trained or n in owned_rows}
    manifest = Manifest(
        config=state.adapter.config,
        layers=get_layer_specs(layers),
        token_rows=manifests.get_token_row_specs(root),
        **manifests.build_tensor_fields(tensors, start_rows),
        untied=list(state.adapter.untied),
        frozen=list(start_rows.keys() - trained),
        fingerprints=manifests.compute_basis_fingerprints(layers),
        metadata=state.adapter.metadata,
    )
    values, copies = named_tensors.get_adapter_parameters(root), dict[Tensor, Tensor]()
    for name in (*manifest.whole, *manifest.rows):
        tensor = tensors[name]
        if name in trained:
            values[name], copies[tensor] = tensor, named_tensors.create_replacement(tensor, tensor.clone(), False)
        else:
            values[name] = (tensor[start_rows[name] :] if start_rows[name] else tensor).detach().clone()
    named_tensors.replace_tensors([*root.modules(), *next_layers.values()], copies)
    return InactiveAdapter(manifest, values, [basis for layer in layers.values() for basis in layer.get_frozen_bases()])


def _move_parameter(parameter: Tensor, like: Tensor) -> Tensor:
    """Apply any move or cast of the model that happened while the parameter was inactive."""
    gradient, parameter.grad = parameter.grad, None
    parameter.data = parameter.data.to(like)
    parameter.grad = None if gradient is None else gradient.to(like)
    return parameter
