"""Converts peft's LoRA directory into an adapter of SRSA layers with ``basis=None``."""

import collections
import math
import operator
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fused_peft.compat import distributed, module_names, peft
from fused_peft.integrations import peft_files
from fused_peft.integrations.export_metadata import read_export_metadata
from fused_peft.layers import base_layers
from fused_peft.layers.token_rows import PARAMETER_NAME as TOKEN_ROWS_NAME
from fused_peft.models.state import model_state, named_tensors
from fused_peft.models.state.manifest import LayerSpec, Manifest, TokenRowsSpec
from fused_peft.models.state.named_tensors import Tensors


def read_lora(root: nn.Module, directory: Path) -> tuple[Manifest, Tensors]:
    """Return the directory's adapter, under the module and tensor names of ``root``."""
    config, stored = peft_files.read_config(directory), peft_files.read_tensors(directory)
    try:
        manifest, tensors = _convert_lora(root, config, stored, peft_files.read_non_lora_tensors(directory).keys())
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"{directory / peft.CONFIG_FILE} is damaged: {error!r}") from error
    except ValueError as error:
        raise ValueError(f"cannot load the adapter in {directory}: {error}") from error
    manifest.config = {"method": "lora", "peft_config": config}
    manifest.metadata = read_export_metadata(directory).metadata
    return manifest, tensors


def list_tensor_names(root: nn.Module, directory: Path) -> set[str]:
    """Return the names that the directory's tensors have in ``root``."""
    return set(map(_create_key_renamer(root, named_tensors.get_base_tensors(root)), peft_files.read_tensors(directory)))


def _convert_lora(
    root: nn.Module, config: dict[str, Any], stored: Tensors, non_lora_keys: Collection[str]
) -> tuple[Manifest, Tensors]:
    modules, state = module_names.get_named_modules(root), model_state.get_model_state(root)
    base_tensors = model_state.apply_base_ties(state, named_tensors.get_base_tensors(root))
    rename_key = _create_key_renamer(root, base_tensors)
    layers: dict[str, LayerSpec] = {}
    tensors: Tensors = {}
    for target in [key.removesuffix(f".{peft.DOWN}") for key in stored if key.endswith(f".{peft.DOWN}")]:
        down, up = _pop_lora_matrices(stored, target)
        name = rename_key(f"{target}.weight").removesuffix(".weight")
        if isinstance(modules.get(name), nn.MultiheadAttention):
            name = f"{name}.in_proj"
        attention = peft.find_multihead_attention(name, modules)
        options = peft.get_layer_options(config, attention or target)
        if options["rank"] != len(down):
            raise ValueError(f"{target} has rank {len(down)}, and {peft.CONFIG_FILE} declares {options['rank']!r}")
        if attention:
            options["dropout"] = 0.0  # the module computes with its weights, to which dropout cannot apply
            options["alpha"] *= 2 if name.endswith(".out_proj") and _is_out_proj_doubled(config) else 1
        layers[name] = LayerSpec("srsa", down.shape[1], len(up), options)
        tensors |= {f"{name}.down": down[None], f"{name}.up": up.T[None]}
    token_rows = _convert_token_rows(config, stored, modules, base_tensors, rename_key)
    tensors |= {f"{name}.{TOKEN_ROWS_NAME}": values for name, (_, values) in token_rows.items()}
    if unsupported_key := next((key for key in stored if ".lora_" in key), None):
        raise ValueError(f"it holds {unsupported_key}, and only LoRA on linear layers is supported")
    # After a renaming, the targets can match other stacks of blocks than in training, such as a vision tower's.
    stacks = set(map(_get_stack_name, layers))
    if missing := [
        name for name in _find_targets(config, root) if name not in layers and _get_stack_name(name) in stacks
    ]:
        raise ValueError(f"it has no weights for its target {missing[0]}; was it trained on another base model?")

    full_tensors, frozen, overwritten = {}, set(), state.adapter.base_rows
    for key, value in stored.items():
        if (name := rename_key(key)) not in base_tensors and key in non_lora_keys:
            raise ValueError(f"{peft_files.NON_LORA_FILE} holds {key}, which this {type(root).__name__} does not have")
        if key not in non_lora_keys and not _is_trainable(config, key):
            # peft also stores the unchanged embeddings whenever it adapts the output head.
            if name in base_tensors and name not in overwritten and _has_value(base_tensors[name], value):
                continue
            frozen.add(name)
        full_tensors[name] = value
    copied = (
        () if config.get("ensure_weight_tying") else full_tensors.keys() - frozen - set(map(rename_key, non_lora_keys))
    )
    tied, untied = _resolve_ties(base_tensors, full_tensors, copied)
    _check_copies_are_equal({name: full_tensors[name] for name in untied}, modules)
    full_tensors = {name: value for name, value in full_tensors.items() if name not in tied}
    fields: dict[str, Any] = {"tied": tied, "untied": untied, "frozen": sorted(frozen - tied.keys())}
    fields["token_rows"] = {name: spec for name, (spec, _) in token_rows.items()}
    return Manifest(layers=layers, whole=list(full_tensors), **fields), tensors | full_tensors


def _convert_token_rows(
    config: dict[str, Any],
    stored: Tensors,
    modules: dict[str, nn.Module],
    base_tensors: Tensors,
    rename_key: Callable[[str], str],
) -> dict[str, tuple[TokenRowsSpec, Tensor]]:
    """Remove the trained token rows from ``stored``, and return them with their specs by module name."""
    indices, rows = config.get("trainable_token_indices") or [], {}
    for target in [key.removesuffix(f".{peft.TOKEN_ROWS}") for key in stored if key.endswith(f".{peft.TOKEN_ROWS}")]:
        matches = [v for end, v in indices.items() if target.endswith(end)] if isinstance(indices, dict) else [indices]
        name = rename_key(f"{target}.weight").removesuffix(".weight")
        spec = TokenRowsSpec([operator.index(index) for index in next(iter(matches), ())], [])
        rows[name] = spec, stored.pop(f"{target}.{peft.TOKEN_ROWS}")
    if indices and not rows:
        raise ValueError(f"it sets trainable_token_indices, and holds no {peft.TOKEN_ROWS}")
    # peft applies an embedding's rows to the modules that are tied to it, and may store a duplicate for each.
    for owner in [name for name in rows if isinstance(modules.get(name), nn.Embedding)]:
        if owner not in rows:
            continue
        spec, values = rows[owner]
        for name, module in modules.items():
            if module is modules[owner] or base_tensors.get(f"{name}.weight") is not base_tensors[f"{owner}.weight"]:
                continue
            if name not in rows or (rows[name][0].indices in ([], spec.indices) and torch.equal(rows[name][1], values)):
                spec.tied.append(name)
                rows.pop(name, None)
    return rows


def _get_stack_name(name: str) -> str:
    """Return the part of a module's name before its first block index."""
    return re.split(r"\.\d+\.", name)[0]


def _find_targets(config: dict[str, Any], root: nn.Module) -> list[str]:
    names = (name for name, module in root.named_modules() if base_layers.get_feature_counts(module))
    return [name for name in map(module_names.get_canonical_name, names) if peft.is_target(config, name)]


def _has_value(tensor: Tensor, value: Tensor) -> bool:
    return not tensor.is_meta and not distributed.is_sharded(tensor) and torch.equal(tensor, value.to(tensor))


def _resolve_ties(tensors: Tensors, stored: Iterable[str], copied: Collection[str]) -> tuple[dict[str, str], list[str]]:
    """Return the manifest's ``tied`` and ``untied`` fields. peft unties the ``copied`` names, and no others."""
    name_counts = collections.Counter(tensors.values())
    untied = [name for name in tensors if name in copied and name_counts[tensors[name]] > 1]
    stored_names = {tensors[name]: name for name in stored if name in tensors and name not in untied}
    aliases = [name for name in tensors if name not in untied and stored_names.get(tensors[name], name) != name]
    return {name: stored_names[tensors[name]] for name in aliases}, untied


def _check_copies_are_equal(copies: Tensors, modules: dict[str, nn.Module]) -> None:
    """peft trains a copy of a module for each of its names, as for the embedding of a resized BART or T5."""
    first_names: dict[tuple[nn.Module | None, str], str] = {}
    for name, value in copies.items():
        owner, _, key = name.rpartition(".")
        first = first_names.setdefault((modules.get(owner), key), name)
        if first != name and not value.equal(copies[first]):
            raise ValueError(f"it holds different values for {first} and {name}, which belong to one module here")


def _pop_lora_matrices(stored: Tensors, target: str) -> tuple[Tensor, Tensor]:
    """Remove and return ``lora_A`` as ``[rank, in_features]`` and ``lora_B`` as ``[out_features, rank]``."""
    if f"{target}.{peft.UP}" not in stored:
        raise ValueError(f"{target}.{peft.UP} is missing")
    down, up = stored.pop(f"{target}.{peft.DOWN}"), stored.pop(f"{target}.{peft.UP}")
    if min(down.dim(), up.dim()) < 2 or not down.numel() or len(down) != up.shape[1]:
        raise ValueError(f"the LoRA of {target} has the shapes {tuple(down.shape)} and {tuple(up.shape)}")
    if math.prod(down.shape[2:]) != 1:
        raise ValueError(f"{target} is a convolution with a kernel larger than 1×1, which cannot be adapted")
    return down.flatten(1), up.flatten(1)


def _is_out_proj_doubled(config: dict[str, Any]) -> bool:
    return tuple(map(int, re.findall(r"\d+", config.get("peft_version") or "")[:3])) < peft.VERSION


def _is_trainable(config: dict[str, Any], key: str) -> bool:
    return peft.is_in_saved_module(config, key) or (key.endswith("bias") and config.get("bias", "none") != "none")


def _create_key_renamer(root: nn.Module, base_tensors: Tensors) -> Callable[[str], str]:
    """Return a function that maps the tensor names of earlier transformers releases to those of ``root``."""
    if not hasattr(root, "base_model_prefix"):
        return lambda key: key
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [step for step in get_model_conversion_mapping(root) if isinstance(step, WeightRenaming)]

    def rename_key(key: str) -> str:
        if key in base_tensors:
            return key
        renamed = rename_source_key(key, renamings, [], root.base_model_prefix, base_tensors)[0]
        return renamed if renamed in base_tensors else key

    return rename_key
