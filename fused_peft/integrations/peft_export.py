"""Writes an SRSA or LoRA adapter as a directory that peft and vLLM load."""

import dataclasses
import json
import math
import numbers
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor, nn

from fused_peft.compat import distributed, library_models, module_names, peft, transformers
from fused_peft.integrations import merged_model, peft_targets
from fused_peft.integrations.export_metadata import ExportMetadata, select_data_config, write_export_metadata
from fused_peft.integrations.lora_factors import LoRAFactors, compute_exact_factors
from fused_peft.integrations.peft_targets import Modules, Targets
from fused_peft.layers.srsa import FusedSRSALinear
from fused_peft.layers.token_rows import PARAMETER_NAME as TOKEN_ROWS_NAME
from fused_peft.models.state import named_tensors
from fused_peft.models.state.manifest import LayerSpec, Manifest, replace_name_prefix
from fused_peft.models.state.named_tensors import Tensors
from fused_peft.ops.dense import get_accumulation_dtype
from fused_peft.serialization import save
from fused_peft.serialization.adapter_file import PathLike, write_file_atomically


class LoRAExport(NamedTuple):
    """The contents of peft's adapter directory."""

    config: dict[str, Any]
    tensors: Tensors
    metadata: ExportMetadata
    relative_error: float

    def write_files(self, directory: PathLike) -> None:
        tensors = {peft.PREFIX + key: value.contiguous() for key, value in self.tensors.items()}
        write_file_atomically(Path(directory, peft.WEIGHTS_FILE), safetensors.torch.save(tensors, {"format": "pt"}))
        write_file_atomically(Path(directory, peft.CONFIG_FILE), json.dumps(self.config, indent=2).encode())
        write_export_metadata(directory, self.metadata)


def export_lora(model: nn.Module, folder: PathLike, rank: int | None = None) -> float:
    """Write the adapter in peft's LoRA format. Under FSDP2 every rank must make this call.

    Args:
        model: A model with an SRSA or LoRA adapter.
        folder: The output directory.
        rank: If given, each layer keeps the nearest update of at most this rank. By default the export is exact.

    Returns:
        The relative error of the weight updates, in the Frobenius norm over all layers.

    Raises:
        ValueError: If ``rank`` is not a positive integer, or the adapter has no LoRA form. Nothing is written.
    """
    if rank is not None and (isinstance(rank, bool) or not isinstance(rank, numbers.Integral) or rank < 1):
        raise ValueError(f"rank must be a positive integer or None, got {rank!r}")
    root = module_names.unwrap_model(model)
    # vLLM ignores alpha_pattern.
    lora = convert_to_lora(root, *save.collect_adapter_tensors(root), rank=rank and int(rank), use_one_scale=True)
    lora.write_files(folder)
    return lora.relative_error


def get_peft_config(adapter_config: Any) -> dict[str, Any]:
    """Return the fields of the ``peft.LoraConfig`` that a manifest's ``config`` came from; empty if there was none."""
    return adapter_config.get("peft_config") or {} if isinstance(adapter_config, dict) else {}


def convert_to_lora(
    root: nn.Module,
    manifest: Manifest,
    values: Tensors,
    *,
    rank: int | None = None,
    use_one_scale: bool = False,
    gathered: Tensors | None = None,
) -> LoRAExport:
    """Convert the result of `collect_adapter_tensors`, which was given the same ``root`` and ``gathered``."""
    if manifest.base and not library_models.is_library_model(root):  # a wrapper, such as a LightningModule
        root, gathered = root.get_submodule(manifest.inner), None
        manifest, values = replace_name_prefix(manifest, values, manifest.inner, "")
    if any(spec.method != "srsa" for spec in manifest.layers.values()):
        raise ValueError(
            "ORFLEX cannot be exported as a LoRA: its update differs between image and text tokens, and is not linear"
        )
    modules: Modules = module_names.get_named_modules(root)
    base_tensors, peft_config = named_tensors.get_base_tensors(root), get_peft_config(manifest.config)
    names_by_tensor = named_tensors.group_names_by_tensor(base_tensors)

    def read_tensor(name: str) -> Tensor:
        aliases = [alias for alias in names_by_tensor[base_tensors[name]] if alias in (gathered or ())]
        return distributed.gather_to_cpu(gathered[aliases[0]] if gathered and aliases else base_tensors[name])

    changed_names = manifest.get_stored_names().keys() | merged_model.find_merged_tensor_names(root)
    # peft's base model may tie the head to the embedding, so a head with values of its own must be a separate module.
    may_tie = (manifest.untied or transformers.may_tie_head(root)) and not _is_embedding_copied(peft_config, modules)
    own_heads = [
        name
        for name in _find_head_names(modules)
        if may_tie and f"{name}.weight" in changed_names and len(names_by_tensor[base_tensors[f"{name}.weight"]]) == 1
    ]
    loras, adapted_weights, relative_error = _factorize_layers(manifest, values, modules, own_heads, rank, read_tensor)
    if own_heads:  # peft would apply the embedding's token rows to such a head too
        adapted_weights |= _merge_token_rows(manifest, values, read_tensor)
        manifest = dataclasses.replace(manifest, token_rows={})
    row_modules = {name for owner, spec in manifest.token_rows.items() for name in (owner, *spec.tied)}
    targets = peft_targets.group_by_target(loras or peft_targets.create_zero_lora(manifest.layers, modules), modules)
    has_basis = any(spec.options["basis"] for spec in manifest.layers.values())
    tensors, config = peft_targets.build_lora_tensors(targets, modules, has_basis, use_one_scale)

    if peft_config:
        candidates = [name for name in own_heads if not peft.is_in_saved_module(peft_config, name)]
        config |= {key: peft_config[key] for key in ("task_type", "bias") if peft_config.get(key)}
    else:
        parameter_names = [n for n in (*changed_names, *adapted_weights) if isinstance(base_tensors[n], nn.Parameter)]
        candidates = _select_modules_to_save(parameter_names, targets, modules)
    added_modules = [name for name in candidates if modules[name] not in map(modules.get, row_modules)]

    def is_saved(name: str) -> bool:
        return peft.is_in_saved_module(peft_config, name) or bool(module_names.find_enclosing(name, added_modules))

    config["modules_to_save"] = [*(peft_config.get("modules_to_save") or ()), *added_modules] or None
    config["ensure_weight_tying"] = any(is_saved(name) for name in manifest.tied)
    for name in base_tensors:
        if name in adapted_weights or name in changed_names or is_saved(name):
            value = adapted_weights[name] if name in adapted_weights else read_tensor(name)
            tensors[peft_targets.get_peft_tensor_name(name, targets, row_modules, modules)] = value

    row_tensors, config["trainable_token_indices"] = _convert_token_rows(manifest, values, modules)
    config["lora_dropout"] = _get_input_dropout(manifest.layers, modules)
    base = dict(manifest.base or {})
    if base.get("library") == "timm":
        base["data_config"] = select_data_config(getattr(root, "pretrained_cfg", {}))
    config = peft_targets.build_config(base, targets, modules) | config
    return LoRAExport(config, tensors | row_tensors, ExportMetadata(base, manifest.metadata), relative_error)


def _find_head_names(modules: Modules) -> list[str]:
    head = modules[""].get_output_embeddings() if hasattr(modules[""], "get_output_embeddings") else None
    return [name for name, module in modules.items() if module is head]


def _is_embedding_copied(peft_config: dict[str, Any], modules: Modules) -> bool:
    """Return whether the input embedding is in ``modules_to_save``, so that peft gives it a weight of its own."""
    if not peft_config.get("modules_to_save") or not _find_head_names(modules):
        return False
    embedding = modules[""].get_input_embeddings()
    return all(peft.is_in_saved_module(peft_config, name) for name, module in modules.items() if module is embedding)


def _factorize_layers(
    manifest: Manifest,
    values: Tensors,
    modules: Modules,
    own_heads: Collection[str],
    rank: int | None,
    read_tensor: Callable[[str], Tensor],
) -> tuple[dict[str, LoRAFactors], Tensors, float]:
    """Return each layer's factors, the adapted weights of the layers that peft cannot adapt, and the relative error."""
    loras, adapted_weights, squared_norm, squared_error = {}, {}, 0.0, 0.0
    head_names = _find_head_names(modules)
    for name, spec in manifest.layers.items():
        factors = compute_exact_factors(_build_unsharded_layer(name, spec, values, modules[name]))
        squared_norm += factors.compute_squared_norm()
        if name not in own_heads and (name in head_names or _can_export_as_lora(name, modules)):
            (up, down, scale), error = factors.truncate_to_rank(rank or factors.rank)
            loras[name], squared_error = LoRAFactors(up.cpu(), down.cpu(), scale), squared_error + error
        else:
            weight = read_tensor(key := named_tensors.get_base_tensor_name(f"{name}.weight", modules))
            update = modules[name].layout.to_weight_shape((factors.scale * factors.up @ factors.down).cpu(), weight)
            adapted_weights[key] = (weight + update).to(weight.dtype)
    return loras, adapted_weights, math.sqrt(squared_error / squared_norm) if squared_error else 0.0


def _convert_token_rows(manifest: Manifest, values: Tensors, modules: Modules) -> tuple[Tensors, Any]:
    """Return the rows under peft's names, and its ``trainable_token_indices``."""
    tensors, indices = {}, {}
    for owner, spec in manifest.token_rows.items():
        # peft follows ties from the input embedding only.
        name = next((name for name in (owner, *spec.tied) if isinstance(modules[name], nn.Embedding)), owner)
        indices[name] = spec.indices
        tensors[f"{name}.{peft.TOKEN_WRAPPER_NAME}.{peft.TOKEN_ROWS}"] = values[f"{owner}.{TOKEN_ROWS_NAME}"]
    return tensors, indices or None


def _merge_token_rows(manifest: Manifest, values: Tensors, read_tensor: Callable[[str], Tensor]) -> Tensors:
    """Return the weights that have token rows, with the rows' values written into them."""
    weights = {}
    for owner, spec in manifest.token_rows.items():
        for key in (f"{name}.weight" for name in (owner, *spec.tied)):
            weights[key] = read_tensor(key)
            weights[key][spec.indices] = values[f"{owner}.{TOKEN_ROWS_NAME}"].to(weights[key].dtype)
    return weights


def _build_unsharded_layer(name: str, spec: LayerSpec, values: Tensors, model_layer: Any) -> FusedSRSALinear:
    """Return a layer with the gathered ``values`` of ``model_layer``'s adapter, and no base weight."""
    layer = FusedSRSALinear(spec.in_features, spec.out_features, device="meta", **spec.options)
    for key, parameter in model_layer.get_adapter_parameters().items():
        value = values[f"{name}.{key}"].to(parameter.device, get_accumulation_dtype(parameter.dtype))
        setattr(layer, key, nn.Parameter(value))
    return layer


def _can_export_as_lora(name: str, modules: Modules) -> bool:
    """peft's LoRA has an effect only when its layer is called. Any other layer is exported as its adapted weight."""
    if (attention_name := peft.find_multihead_attention(name, modules)) is not None:
        attention = modules[attention_name]
        return attention.kdim == attention.vdim == attention.embed_dim
    layer = modules[name]
    return not (layer.weight_is_read or layer.weight_was_read) or bool(layer.get_merge_unsupported_reason())


def _get_input_dropout(layers: dict[str, LayerSpec], modules: Modules) -> float:
    """peft has one rate, which it applies to the inputs. Return 0 unless all layers do the same."""
    rates = {
        spec.options["dropout"] if spec.options["dropout_target"] == "input" else 0.0
        for name, spec in layers.items()
        if peft.find_multihead_attention(name, modules) is None
    }
    return rates.pop() if len(rates) == 1 else 0.0


def _select_modules_to_save(parameter_names: Collection[str], targets: Targets, modules: Modules) -> list[str]:
    """Return the parameters' owners that peft can copy. It loads any other tensor directly into the base model."""

    def can_copy(owner: str) -> bool:
        is_leaf = isinstance(modules[owner], FusedSRSALinear) or not list(modules[owner].children())
        is_unique = sum(module_names.matches_suffix(name, owner) for name in modules) == 1  # peft matches suffixes
        return is_leaf and is_unique and not module_names.find_enclosing(owner, targets)

    return sorted(filter(can_copy, {name.rpartition(".")[0] for name in parameter_names}))
