"""Describes a timm or transformers base model, and finds the tensors that its checkpoint does not restore."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fused_peft.compat import checkpoint_files, distributed, library_models, module_names, timm, transformers
from fused_peft.models.discovery import heads
from fused_peft.models.state import named_tensors, row_hashes


def describe_base_model(root: nn.Module) -> dict[str, Any] | None:
    """Return the manifest's ``base`` entry, or None if ``root`` is neither a timm nor a transformers model."""
    if timm.is_timm_model(root):
        return _describe_timm_model(root)
    return _describe_transformers_model(root) if transformers.is_transformers_model(root) else None


def find_rows_missing_from_checkpoint(root: nn.Module) -> dict[Tensor, int]:
    """Return the tensors that loading the same checkpoints again may not restore, each with its first such row.

    Everything around a timm or transformers backbone is new. A model without one is pretrained, except for its heads.
    """
    if backbones := library_models.find_library_models(root):
        new = set(named_tensors.get_base_tensors(root).values())
        new = new.difference(*(module_names.get_named_tensors(model).values() for model in backbones))
    else:
        modules = module_names.get_named_modules(root)
        new = {tensor for name in heads.find_task_heads(root) for tensor in modules[name].parameters()}
    start_rows = {tensor: 0 for tensor in new if tensor.is_floating_point()}
    for model in backbones:
        start_rows |= (_find_missing_timm_rows if timm.is_timm_model(model) else _find_missing_transformers_rows)(model)
    return {tensor: start for tensor, start in start_rows.items() if row_hashes.is_readable(tensor)}


def find_untied_parameters(root: nn.Module) -> set[Tensor]:
    """Return the parameters that are separate here, but that a transformers model ties when it is loaded again."""
    models = filter(transformers.is_transformers_model, library_models.find_library_models(root))
    return set[Tensor]().union(*map(transformers.find_untied_parameters, models))


def _describe_timm_model(model: Any) -> dict[str, Any]:
    options = {key: value for key, value in timm.get_model_arguments(model).items() if _is_json_value(value)}
    options |= {key: getattr(model, key) for key in ("num_classes", "in_chans") if hasattr(model, key)}
    labels = getattr(model, "pretrained_cfg", {}).get("label_names")
    labels = [str(label) for label in (labels.values() if isinstance(labels, dict) else labels or ())]
    return {
        "library": "timm",
        "name": timm.get_model_name(model),
        "revision": None,
        "class": type(model).__name__,
        "labels": labels if labels and len(labels) == options.get("num_classes") else None,
        "options": options,
    }


def _is_json_value(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_json_value, value))
    return isinstance(value, bool | int | float | str)


def _describe_transformers_model(model: Any) -> dict[str, Any]:
    name, class_name = model.name_or_path, type(model).__name__
    labels = [str(label) for _, label in sorted((model.config.id2label or {}).items())]
    vocab_sizes, location = transformers.get_resized_vocab_sizes(model), transformers.locate_checkpoint(model)
    return {
        "library": "transformers",
        "name": str(Path(name).resolve()) if name and Path(name).is_dir() else name or None,
        "revision": location.revision,
        "subfolder": location.subfolder,
        "class": class_name.removeprefix("FSDP") if distributed.is_fsdp2_module(model) else class_name,
        "labels": labels if labels and heads.find_task_heads(model) else None,
        "options": transformers.get_config_overrides(model),
        "vocab_size": vocab_sizes[1] if vocab_sizes else None,
    }


def _find_missing_timm_rows(model: Any) -> dict[Tensor, int]:
    class_count = getattr(model, "num_classes", None)
    resized = getattr(model, "pretrained_cfg", {}).get("num_classes", class_count) != class_count
    new_modules = [model.get_submodule(name) for name in heads.find_task_heads(model)] if resized else []
    # A loaded pooling block cannot be distinguished from a newly initialized one.
    pool = getattr(model, "attn_pool", None)
    if "global_pool" in timm.get_model_arguments(model) and isinstance(pool, nn.Module):
        new_modules.append(pool)
    return {tensor: 0 for module in new_modules for tensor in module_names.get_named_tensors(module).values()}


def _find_missing_transformers_rows(model: Any) -> dict[Tensor, int]:
    # from_pretrained marks each parameter that it loads. A deep copy loses the marks, and so does dequantization.
    unmarked = {tensor for tensor in model.parameters() if not getattr(tensor, "_is_hf_initialized", False)}
    pretrained = any(module.name_or_path for module in filter(transformers.is_transformers_model, model.modules()))
    directory = transformers.locate_checkpoint(model).directory
    tensors = set(module_names.get_named_tensors(model).values())
    readable = {tensor for tensor in tensors if row_hashes.is_readable(tensor) and not distributed.is_sharded(tensor)}
    missing = checkpoint_files.find_missing_tensors(directory, model, unmarked & readable)
    if 2 * sum(map(Tensor.numel, missing)) > sum(map(Tensor.numel, readable)):
        # The files are absent, or store the weights in another form.
        missing &= _get_parameters_outside_blocks(model) if pretrained else set()
    start_rows = dict.fromkeys(missing, 0)
    if sizes := transformers.get_resized_vocab_sizes(model):
        for tensor in (tensor for tensor in tensors if tensor.shape[:1] == sizes[1:]):
            # Resizing creates a new head, which is unmarked whether or not its leading rows were loaded.
            loaded = getattr(tensor, "_is_hf_initialized", False) or not (pretrained or tensor in missing)
            loaded = loaded or (tensor in readable and checkpoint_files.has_stored_rows(directory, tensor, sizes[0]))
            start_rows[tensor] = min(sizes) if loaded else 0
    return start_rows


def _get_parameters_outside_blocks(model: nn.Module) -> set[Tensor]:
    """Return the parameters that may be new, such as a pooler's: those outside block stacks and the vocabulary."""
    excluded: list[nn.Module] = [part for part in model.modules() if isinstance(part, nn.ModuleList | nn.Embedding)]
    excluded += [model.get_submodule(name) for name in heads.find_heads(model).others]
    return set[Tensor](model.parameters()).difference(*(part.parameters() for part in excluded))
