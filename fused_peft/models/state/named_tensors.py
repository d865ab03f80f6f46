"""Lists a model's adapter layers and tensors under the names that they have in the base model."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from fused_peft.compat import module_names
from fused_peft.compat.module_names import get_named_modules, get_named_tensors, join_names, unwrap_model
from fused_peft.layers.adapter import AdapterLinear
from fused_peft.layers.token_rows import TokenRows, TokenRowsMixin

Model = TypeVar("Model", bound=nn.Module)
Tensors = dict[str, Tensor]
Layers = dict[str, AdapterLinear]

_BASE_LAYER_PATTERN = re.compile(r"(?:^|\.)base_layer(?=\.)")
_PACKED_PROJECTIONS = ("in_proj", "q_proj", "k_proj", "v_proj")  # of nn.MultiheadAttention


def get_adapter_layers(model: nn.Module) -> Layers:
    """Return each adapter layer under its first canonical name."""
    return {n: part for n, part in get_adapter_parts(unwrap_model(model)).items() if isinstance(part, AdapterLinear)}


def require_adapter_layers(model: nn.Module) -> Layers:
    if not (layers := get_adapter_layers(model)):
        raise ValueError(f"this {type(model).__name__} has no adapter; call adapt or load_adapter first")
    return layers


def get_token_rows(root: nn.Module) -> dict[str, TokenRows]:
    """Return each group of trainable token rows under the first name of the module that holds its parameter."""
    return {name: part for name, part in get_adapter_parts(root).items() if isinstance(part, TokenRows)}


def get_adapter_parts(root: nn.Module) -> dict[str, AdapterLinear | TokenRows]:
    """Return the adapter layers and the token rows."""
    first_names: dict[AdapterLinear | TokenRows, str] = {}
    for name, module in get_named_modules(root).items():
        if isinstance(module, AdapterLinear):
            first_names.setdefault(module, name)
        elif isinstance(module, TokenRowsMixin) and module.trainable_tokens.modules[0] is module:
            first_names.setdefault(module.trainable_tokens, name)
    return {name: part for part, name in first_names.items()}


def get_adapter_parameters(root: nn.Module) -> Tensors:
    return get_adapter_tensors(get_adapter_parts(root))


def get_adapter_tensors(parts: Mapping[str, AdapterLinear | TokenRows]) -> Tensors:
    return {join_names(name, key): t for name in parts for key, t in parts[name].get_adapter_parameters().items()}


def get_base_tensor_name(name: str, modules: dict[str, nn.Module]) -> str:
    """Return the name that a tensor has in the model without its adapter."""
    for match in reversed(list(_BASE_LAYER_PATTERN.finditer(name))) if "base_layer" in name else ():
        if isinstance(modules.get(layer_name := name[: match.start()]), AdapterLinear):
            name = join_names(layer_name, name[match.end() + 1 :])
    owner, _, child = name.removesuffix(".weight").rpartition(".")
    is_packed = child in _PACKED_PROJECTIONS and isinstance(modules.get(owner), nn.MultiheadAttention)
    return join_names(owner, f"{child}_weight") if is_packed else name


def rename_state_dict_keys(root: nn.Module, state_dict: Tensors, prefix: str) -> Tensors:
    """Return the entries without ``prefix``, under the names that they have in the base model."""
    modules = get_named_modules(root)
    names = {key: module_names.get_canonical_name(key.removeprefix(prefix)) for key in state_dict}
    return {get_base_tensor_name(name, modules): state_dict[key] for key, name in names.items()}


def get_base_tensors(root: nn.Module) -> Tensors:
    """Return all tensors except the adapter's parameters, under every name that they have in the base model."""
    modules, excluded = get_named_modules(root), set(get_adapter_parameters(root).values())
    return {get_base_tensor_name(name, modules): t for name, t in get_named_tensors(root).items() if t not in excluded}


def get_base_modules(root: nn.Module) -> dict[str, nn.Module]:
    """Return the named modules, with each adapter layer that has a ``base_layer`` replaced by it."""
    modules = get_named_modules(root)
    for name, layer in list(modules.items()):
        if isinstance(layer, AdapterLinear) and layer.base_layer is not None:
            modules[name] = modules.pop(join_names(name, "base_layer"))
    return modules


def group_names_by_tensor(tensors: Tensors) -> dict[Tensor, list[str]]:
    names: dict[Tensor, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(tensor, []).append(name)
    return names


def get_running_statistic_names(root: nn.Module) -> set[str]:
    """Return the names of the batch norm buffers, which change in training mode even in a frozen backbone."""
    norms = {name: m for name, m in get_named_modules(root).items() if getattr(m, "track_running_stats", False)}
    return {join_names(name, key) for name, norm in norms.items() for key, _ in norm.named_buffers(recurse=False)}


def create_replacement(parameter: Tensor, value: Tensor, requires_grad: bool) -> nn.Parameter:
    """Return a new parameter that holds ``value``, with the attributes that other libraries set on ``parameter``."""
    replacement = nn.Parameter(value.detach(), requires_grad=requires_grad)
    vars(replacement).update(vars(parameter))
    return replacement


def replace_tensors(modules: Iterable[nn.Module], replacements: dict[Tensor, Tensor]) -> None:
    stores: list[Any] = [store for module in modules for store in (module._parameters, module._buffers)]
    for store in stores:
        store.update({key: replacements[tensor] for key, tensor in store.items() if tensor in replacements})
