"""Adds trainable token rows to an adapted model, and removes or merges them."""

import contextlib
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fused_peft.compat import distributed
from fused_peft.compat.module_names import get_named_modules, join_names, matches_suffix, unwrap_model
from fused_peft.layers.option_signature import SIGNATURE_KEY
from fused_peft.layers.token_rows import (
    ATTRIBUTE,
    PARAMETER_NAME,
    TokenRows,
    TokenRowsMixin,
    TokenSignatureMixin,
    select_mixin,
)
from fused_peft.models.patching import class_swap
from fused_peft.models.state import model_state, named_tensors
from fused_peft.models.state.manifest import TokenRowsSpec, get_token_row_specs
from fused_peft.models.state.named_tensors import Model, Tensors
from fused_peft.ops.dense import get_accumulation_dtype

TokenIndices = Sequence[int] | Mapping[str, Sequence[int]]
Specs = dict[str, TokenRowsSpec]


def add_token_rows(model: Model, indices: TokenIndices, include_head: bool = False) -> Model:
    """Make rows of an adapted model's frozen embeddings trainable. Rows that already train keep their values.

    Args:
        model: An adapted model.
        indices: Token ids for the input embedding, or the row indices for each of several module names or suffixes.
            Modules that are tied to an embedding share its rows. A weight that trains whole is skipped.
        include_head: With token ids, also train those rows of an output head that is not tied.

    Raises:
        ValueError: A module is missing, adapted, quantized or offloaded, or an index is out of range.
    """
    named_tensors.require_adapter_layers(root := unwrap_model(model))
    if engine := distributed.get_distributed_engine(model):
        raise ValueError(f"{engine} would not synchronize new token rows; add them before wrapping the model")
    specs, modules = resolve_token_rows(root, indices, include_head), get_named_modules(root)
    install_token_rows(
        root, {name: spec for name, spec in specs.items() if not _get_weight(modules[name]).requires_grad}
    )
    return model


def resolve_token_rows(root: Any, indices: TokenIndices, include_head: bool = False) -> Specs:
    """Return the model's token rows extended by ``indices``, after validating them. Does not modify the model."""
    selected = {m: list(rows.indices) for rows in named_tensors.get_token_rows(root).values() for m in rows.modules}
    requested = _select_modules(root, indices, include_head)
    groups: dict[tuple[Tensor, tuple[int, ...]], dict[nn.Module, str]] = {}
    for name, module in get_named_modules(root).items():
        weight, own_indices = _get_weight(module), requested.get(module)
        tied = (requested[m] for m in requested if isinstance(m, nn.Embedding) and _get_weight(m) is weight)
        new_indices = map(operator.index, next(tied, ()) if own_indices is None else own_indices)
        if rows := tuple(dict.fromkeys([*selected.get(module, ()), *new_indices])):
            groups.setdefault((weight, rows), {}).setdefault(module, name)
    names_by_group = {key: names.values() for key, names in groups.items()}
    specs = {name: TokenRowsSpec(list(rows), tied) for (_, rows), (name, *tied) in names_by_group.items()}
    create_meta_parameters(root, specs, [*named_tensors.get_adapter_layers(root)])
    return specs


def _select_modules(root: Any, indices: TokenIndices, include_head: bool) -> dict[nn.Module, Sequence[int]]:
    modules = get_named_modules(root)
    if isinstance(indices, Mapping):
        if unmatched := [key for key in indices if not any(matches_suffix(name, key) for name in modules)]:
            raise ValueError(f"trainable_token_indices names {unmatched[0]!r}, which matches no module")
        return {modules[name]: indices[key] for key in indices for name in modules if matches_suffix(name, key)}
    if hasattr(root, "get_input_embeddings"):
        embeddings = [root.get_input_embeddings(), root.get_output_embeddings() if include_head else None]
    elif len(embeddings := [module for module in root.modules() if isinstance(module, nn.Embedding)]) != 1:
        raise ValueError(f"the model has {len(embeddings)} embeddings; pass trainable_token_indices={{name: indices}}")
    return {module: indices for module in embeddings if module is not None}


def _get_weight(module: nn.Module) -> Any:
    return module._parameters.get("weight")


def create_meta_parameters(root: nn.Module, specs: Specs, adapted_names: Sequence[str]) -> Tensors:
    """Validate ``specs`` for a model that adapts ``adapted_names``, and return their parameters on the meta device."""
    modules, parameters = get_named_modules(root), {}
    for owner, spec in specs.items():
        for name in (owner, *spec.tied):
            module, message = modules.get(name), f"cannot train token rows of {name}"
            if not isinstance(module, nn.Embedding | nn.Linear):
                raise ValueError(f"{message}: it is not an nn.Embedding or nn.Linear of this {type(root).__name__}")
            if name in adapted_names:
                raise ValueError(f"{message}: it has an adapter layer; remove it from target_modules")
            if (weight := _get_weight(module)) is None or weight.is_meta or not weight.is_floating_point():
                raise ValueError(f"{message}: its weight is quantized, offloaded or on the meta device")
            if weight.shape != _get_weight(modules[owner]).shape:
                raise ValueError(f"{message}: its weight does not have the shape of {owner}'s")
            if invalid := [index for index in spec.indices if not 0 <= index < len(weight)]:
                raise ValueError(f"{message}: it has {len(weight)} rows, and no row {invalid[0]}; resize it first")
        parameters[join_names(owner, PARAMETER_NAME)] = torch.empty(len(spec.indices), weight.size(1), device="meta")
    return parameters


def install_token_rows(root: nn.Module, specs: Specs) -> None:
    """Give the model exactly these token rows. New parameters start with the rows' current values."""
    modules, groups, parameters = get_named_modules(root), named_tensors.get_token_rows(root), {}
    for name, spec in specs.items():
        if name in groups and list(groups[name].indices) == spec.indices:
            parameters[name] = modules[name].get_parameter(PARAMETER_NAME)
        else:
            dtype = get_accumulation_dtype((weight := _get_weight(modules[name])).dtype)
            weight = groups[name].replace_rows(weight.to(dtype)) if name in groups else weight
            parameters[name] = nn.Parameter(weight.detach()[spec.indices].to(dtype))
    if specs != get_token_row_specs(root):
        remove_token_rows(root)
        _attach_token_rows(root, specs, parameters)
    model_state.get_model_state(root).adapter.token_rows = specs


def _attach_token_rows(root: nn.Module, specs: Specs, parameters: dict[str, nn.Parameter]) -> None:
    modules: dict[str, Any] = get_named_modules(root)
    for owner, spec in specs.items():
        rows = TokenRows(tuple(spec.indices), [modules[name] for name in (owner, *spec.tied)])
        modules[owner].register_parameter(PARAMETER_NAME, parameters[owner])
        for module in rows.modules:
            vars(module)[ATTRIBUTE] = rows
            class_swap.add_mixin(module, select_mixin(module, rows.indices))
        class_swap.add_mixin(modules[owner], TokenSignatureMixin)
        modules[owner].register_signature()


def remove_token_rows(root: nn.Module) -> dict[str, Any]:
    """Remove all token rows from the model, and return their parameters by module name."""
    groups = named_tensors.get_token_rows(root)
    for module in (module for rows in groups.values() for module in rows.modules):
        class_swap.remove_mixin(module, TokenRowsMixin)
        class_swap.remove_mixin(module, TokenSignatureMixin)
        module._buffers.pop(SIGNATURE_KEY, None)
        del vars(module)[ATTRIBUTE]
    return {name: rows.modules[0]._parameters.pop(PARAMETER_NAME) for name, rows in groups.items()}


@contextlib.contextmanager
def detach_token_rows(root: nn.Module) -> Iterator[None]:
    """Remove the token rows inside the block, and then attach them to the modules that have the same names."""
    specs, parameters = get_token_row_specs(root), remove_token_rows(root)
    try:
        yield
    finally:
        _attach_token_rows(root, specs, parameters)


def merge_token_rows(root: nn.Module) -> None:
    """Write the rows into new weights: the old ones may be shared with a module that does not have the rows."""
    for rows in named_tensors.get_token_rows(root).values():
        for weight in dict.fromkeys(map(_get_weight, rows.modules)):
            merged = named_tensors.create_replacement(weight, rows.replace_rows(weight), weight.requires_grad)
            named_tensors.replace_tensors(rows.modules, {weight: merged})


def check_token_rows_installed(root: nn.Module) -> None:
    """Raise ValueError if a module with token rows was replaced, which would silently drop them."""
    for model in model_state.get_adapted_modules(root).values():
        modules = get_named_modules(model)
        for owner, spec in model_state.get_model_state(model).adapter.token_rows.items():
            for name in (name for name in (owner, *spec.tied) if not isinstance(modules.get(name), TokenRowsMixin)):
                raise ValueError(f"{name} was replaced after it received trainable token rows; replace it before adapt")
