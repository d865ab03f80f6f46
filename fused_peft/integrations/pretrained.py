"""Builds the timm or transformers model that an adapter file describes.

The file is untrusted input: it selects among the models of those two libraries, and never sets a loader option.
"""

import copy
import functools
import inspect
import os
from pathlib import Path
from typing import Any

from torch import nn

from fused_peft.compat import peft
from fused_peft.integrations import export_metadata, hub, merged_model, peft_files, peft_import, sources
from fused_peft.integrations.declared_sizes import check_declared_sizes
from fused_peft.serialization import adapter_file
from fused_peft.serialization.adapter_file import PathLike

_DOWNLOAD_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_MANUAL_LOAD_ADVICE = "build the base model yourself, and call load_adapter"


def from_pretrained(
    source: PathLike, *, base: PathLike | None = None, check_base: bool = True, **loader_options: Any
) -> Any:
    """Build the adapter's base model, and load the adapter into it.

    Args:
        source: As for `load_adapter`, or a merged export, which is loaded by itself.
        base: The directory or name of the base model, if it has moved.
        check_base: As for `load_adapter`.
        **loader_options: Passed to transformers' ``from_pretrained`` or timm's ``create_model``, such as ``dtype``.

    Returns:
        The adapted or merged model, in eval mode.

    Raises:
        FileNotFoundError: If ``source`` holds no adapter.
        ValueError: If ``source`` names no timm or transformers model, or the adapter does not match that model.
    """
    path = sources.resolve_source(source)
    if sources.is_merged_directory(path):
        return _load_merged_model(source, path, loader_options).eval()
    description = _read_base_description(path)
    if base is not None:
        description |= {"name": os.fspath(base), "revision": None, "subfolder": None}
    if description.get("library") not in ("timm", "transformers") or not isinstance(description.get("name"), str):
        raise ValueError(f"{source} does not name a timm or transformers base model; {_MANUAL_LOAD_ADVICE}")
    files = [path] if path.is_file() else [path / name for name in (adapter_file.FILE_NAME, *peft_files.FILE_NAMES)]
    adapter_bytes = sum(file.stat().st_size for file in files if file.is_file())
    if description["library"] == "timm":
        model = _build_timm_model(description, loader_options, adapter_bytes)
    else:
        model, uninitialized = _build_transformers_model(description, loader_options, adapter_bytes)
        # An adapter file holds every tensor that the checkpoint lacks, and peft's directory may not.
        if uninitialized and sources.is_peft_directory(path):
            _check_tensors_are_stored(model, uninitialized, path)
    return sources.load_adapter(model, path, check_base=check_base).eval()


def _load_merged_model(source: PathLike, path: Path, options: dict[str, Any]) -> nn.Module:
    description = merged_model.describe_merged_model(path) or {}
    name, revision = hub.parse_hub_id(source) or (str(path), None)
    if description["library"] == "transformers":
        return _build_transformers_model(description | {"name": name, "revision": revision}, options)[0]
    return _build_timm_model({"name": name if Path(source).exists() else f"hf-hub:{source}"}, options)


def _read_base_description(path: Path) -> dict[str, Any]:
    if sources.is_peft_directory(path):
        return peft_files.describe_base_model(path)
    description = dict(adapter_file.read_manifest(path).base or {})
    # save_pretrained writes the base model beside the adapter, but transformers would add peft's adapter to it.
    has_base = any(path.glob("model*.safetensors")) and not (path / peft.CONFIG_FILE).exists()
    if description.get("library") == "transformers" and has_base:
        return description | {"name": str(path), "revision": None, "subfolder": None}
    return description


def _check_tensors_are_stored(model: nn.Module, uninitialized: set[str], path: Path) -> None:
    missing = (uninitialized & dict(model.named_parameters()).keys()) - peft_import.list_tensor_names(model, path)
    # A backbone without a head has its own pooler, on which its hidden states do not depend.
    if missing := {name for name in missing if not name.startswith("pooler.")}:
        raise ValueError(
            f"neither {path} nor its base model's checkpoint holds {', '.join(sorted(missing)[:4])}, which would be "
            f"random: the LoRA was saved without them in modules_to_save. If you have them, {_MANUAL_LOAD_ADVICE}"
        )


def _build_transformers_model(
    description: dict[str, Any], options: dict[str, Any], adapter_bytes: int = 0
) -> tuple[nn.Module, set[str]]:
    """Return the model, and the names of the tensors that its checkpoint did not supply."""
    import transformers

    name = description["name"]
    location = {key: value for key in ("revision", "subfolder") if (value := description.get(key))}
    options = location | {"trust_remote_code": False} | options
    config_options = {key: options[key] for key in (*_DOWNLOAD_OPTIONS, "trust_remote_code") if key in options}
    model_class = _get_model_class(description.get("class") or "AutoModel")
    is_auto = not hasattr(model_class, "config_class")
    config = (transformers.AutoConfig if is_auto else model_class.config_class).from_pretrained(name, **config_options)
    if is_auto:
        model_class = _select_model_class(description, model_class, config)
    if hasattr(config, "transformers_weights") and Path(name, adapter_file.FILE_NAME).exists():
        del config.transformers_weights  # the entry prevents transformers from loading the base without its adapter

    def build_architecture(overrides: dict[str, Any]) -> nn.Module:
        _update_config(new_config := copy.deepcopy(config), overrides)
        _update_config(new_config.get_text_config(), {key: overrides[key] for key in overrides.keys() & {"vocab_size"}})
        if hasattr(model_class, "config_class"):
            return model_class(new_config)
        return model_class.from_config(new_config, trust_remote_code=options["trust_remote_code"])

    # Setting num_labels creates that many labels, so it is taken from the labels or the head that the file holds.
    overrides = {key: value for key, value in (description.get("options") or {}).items() if key != "num_labels"}
    vocab_size = description.get("vocab_size")
    check_declared_sizes(
        build_architecture, overrides | ({"vocab_size": vocab_size} if vocab_size else {}), adapter_bytes
    )
    checkpoint_label_count, labels = config.num_labels, description.get("labels")
    checkpoint_stop_token = getattr(config.get_text_config(), "eos_token_id", None)
    _update_config(config, overrides)
    if label_count := len(labels or ()) or min(description.get("label_count") or 0, adapter_bytes):
        config.num_labels = label_count  # some configs, such as PVT's, store it separately from the labels
    if labels:
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: index for index, label in enumerate(labels)}
    defaults = {"config": config, "ignore_mismatched_sizes": config.num_labels != checkpoint_label_count}
    model, report = model_class.from_pretrained(name, **defaults | options | {"output_loading_info": True})
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    _update_stop_tokens(model, checkpoint_stop_token)
    return model, {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}


def _update_stop_tokens(model: Any, checkpoint_stop_token: Any) -> None:
    """If training changed ``eos_token_id``, as a chat template does, ``generate`` must stop at the new token too."""
    stop_token = getattr(model.config.get_text_config(), "eos_token_id", None)
    if stop_token != checkpoint_stop_token and model.can_generate():
        entries = [stop_token, model.generation_config.eos_token_id]
        tokens = [token for entry in entries for token in (entry if isinstance(entry, list) else [entry])]
        model.generation_config.eos_token_id = [token for token in dict.fromkeys(tokens) if token is not None] or None


def _get_model_class(class_name: Any) -> Any:
    import transformers

    model_class = getattr(transformers, class_name, None) if str(class_name).isidentifier() else None
    is_pretrained_model = transformers.PreTrainedModel in getattr(model_class, "__mro__", ())
    if model_class is None or not (is_pretrained_model or class_name.startswith("AutoModel")):
        raise ValueError(f"the base model's class, {class_name}, is not a transformers model; {_MANUAL_LOAD_ADVICE}")
    return model_class


def _select_model_class(description: dict[str, Any], auto_class: Any, config: Any) -> Any:
    """peft's ``task_type`` is only approximate: image-text models are marked CAUSAL_LM, and Whisper SEQ_2_SEQ_LM."""
    import transformers

    is_generative = description.get("class") in ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM")
    is_image_text = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    is_supported = type(config) in auto_class._model_mapping or auto_class.__name__ in getattr(config, "auto_map", ())
    if is_generative and is_image_text and (description.get("has_language_model") or not is_supported):
        return transformers.AutoModelForImageTextToText
    if description.get("class") and (is_supported or not is_generative):
        return auto_class
    return _get_model_class(next(iter(config.architectures or ()), None))


def _update_config(config: Any, values: dict[str, Any]) -> None:
    """Set those of ``values`` that are public data attributes of ``config`` or of its nested configs."""
    for key, value in values.items():
        if key.startswith("_") or not hasattr(config, key) or callable(current := getattr(config, key)):
            continue
        if hasattr(current, "model_type") and isinstance(value, dict):
            _update_config(current, value)
        else:
            setattr(config, key, value)


def _build_timm_model(description: dict[str, Any], options: dict[str, Any], adapter_bytes: int = 0) -> nn.Module:
    import timm

    name, loader_parameters = description["name"], inspect.signature(timm.create_model).parameters
    arguments = {
        key: value
        for key, value in (description.get("options") or {}).items()
        if key not in loader_parameters and not key.startswith("pretrained") and key != "device"
    }
    download_options = {key: options[key] for key in options.keys() & {"cache_dir"}}
    create_model = functools.partial(timm.create_model, f"local-dir:{name}" if Path(name).is_dir() else name)
    try:
        check_declared_sizes(lambda overrides: create_model(**overrides, **download_options), arguments, adapter_bytes)
        model = create_model(**{"pretrained": True} | arguments | options)
    except RuntimeError as error:
        raise ValueError(f"timm cannot build the base model {name}: {error}") from error
    if labels := description.get("labels"):
        model.pretrained_cfg["label_names"] = labels
    model.pretrained_cfg |= export_metadata.select_data_config(description.get("data_config") or {})
    return model
