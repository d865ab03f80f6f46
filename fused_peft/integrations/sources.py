"""Resolves an adapter's source: a local path, a Hub repository or peft's LoRA directory."""

import dataclasses
from pathlib import Path
from typing import Any

from torch import nn

from fused_peft.compat import module_names, peft
from fused_peft.integrations import export_metadata, hub, merged_model, peft_files, peft_import
from fused_peft.models.state.manifest import Manifest, get_token_row_specs
from fused_peft.models.state.named_tensors import Model, Tensors, get_adapter_layers
from fused_peft.serialization import adapter_file, load
from fused_peft.serialization.adapter_file import PathLike

_ADAPTER_FILES = (adapter_file.FILE_NAME, export_metadata.FILE_NAME, merged_model.CONFIG_FILE, *peft_files.FILE_NAMES)


def resolve_source(source: PathLike) -> Path:
    """Return the local path of ``source``. A Hub id that is not also a path is downloaded first."""
    hub_id = hub.parse_hub_id(source)
    return hub.download_files(*hub_id, _ADAPTER_FILES) if hub_id else Path(source)


def is_peft_directory(path: Path) -> bool:
    """Return whether ``path`` is read as peft's format. An adapter file in the same directory takes precedence."""
    return (path / peft.CONFIG_FILE).is_file() and not adapter_file.get_adapter_path(path).exists()


def is_merged_directory(path: Path) -> bool:
    """Return whether ``path`` holds a merged model and no adapter."""
    has_adapter = (path / peft.CONFIG_FILE).is_file() or adapter_file.get_adapter_path(path).exists()
    return not has_adapter and merged_model.describe_merged_model(path) is not None


def read_metadata(source: PathLike) -> dict[str, Any]:
    """Read the ``metadata`` that was given to `save_adapter`, without loading any tensor.

    Args:
        source: As for `load_adapter`, or a merged export.

    Returns:
        The metadata; empty if none was saved.

    Raises:
        FileNotFoundError: If ``source`` holds no adapter.
        ValueError: If the file is damaged.
    """
    path = resolve_source(source)
    if is_peft_directory(path) or is_merged_directory(path):
        return export_metadata.read_export_metadata(path).metadata
    return adapter_file.read_manifest(path).metadata


def load_adapter(model: Model, source: PathLike, name: str | None = None, check_base: bool = True) -> Model:
    """Load an adapter into ``model`` in place. On an error the model is unchanged.

    Args:
        model: The base model, with or without an adapter. If it already has the same adapter layers, only their
            values change, so optimizers and wrappers stay valid.
        source: An adapter's directory or file, peft's LoRA directory, or a Hub id (``user/name[@revision]``).
        name: With a name, the active adapter is kept for `set_adapter`. Without one, it is replaced.
        check_base: False accepts base weights other than those that the adapter was trained on.

    Returns:
        ``model``.

    Raises:
        FileNotFoundError: If ``source`` holds no adapter.
        ValueError: If the adapter is damaged, or does not match the model.
    """
    root, path = module_names.unwrap_model(model), resolve_source(source)
    if is_merged_directory(path):
        raise ValueError(f"{source} is a merged model and has no adapter; load it with fused_peft.from_pretrained")
    contents = peft_import.read_lora(root, path) if is_peft_directory(path) else adapter_file.read_adapter(path)
    try:
        return load.load_adapter_tensors(model, *contents, name, check_base)
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot load the adapter in {source}: {error}") from error


def resume_adapter(model: nn.Module, manifest: Manifest, tensors: Tensors) -> None:
    """Load a training checkpoint's values. Other layers are refused: an optimizer may hold the model's parameters."""
    layers, message = get_adapter_layers(model), "cannot resume: the checkpoint was trained with another adapter config"
    if names := {(name, spec.method) for name, spec in manifest.layers.items()}.symmetric_difference(
        (name, layer.method) for name, layer in layers.items()
    ):
        raise ValueError(f"{message}, which differs in {min(names)[0]}")
    for name, layer in layers.items():
        saved_options = dataclasses.asdict(layer.options_class(**manifest.layers[name].options))
        for key, value in dataclasses.asdict(layer.options).items():
            if saved_options[key] != value:
                raise ValueError(f"{message}: {name} had {key}={saved_options[key]!r}, and here it is {value!r}")
    if manifest.token_rows != get_token_row_specs(module_names.unwrap_model(model)):
        raise ValueError(f"{message}, which differs in trainable_token_indices")
    try:
        load.load_adapter_tensors(model, manifest, tensors)
    except ValueError as error:
        raise ValueError(f"cannot resume from the checkpoint: {error}") from error
