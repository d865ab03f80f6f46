"""Reads the config and the tensors in peft's LoRA directory, and describes its base model."""

import json
import pickle
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from fused_peft.compat import peft
from fused_peft.integrations.export_metadata import read_export_metadata
from fused_peft.models.state.named_tensors import Tensors

# Any other field that is set selects a variant of LoRA and is refused, including fields of later peft releases.
_KNOWN_FIELDS = (
    *(peft.SUPPORTED_FIELDS + peft.IGNORED_FIELDS),
    *("eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
)
_VARIANT_NAMES = {"use_dora": "DoRA", "use_qalora": "QA-LoRA", "alora_invocation_tokens": "aLoRA"}
# The other initializations, such as PiSSA and LoftQ, also change the base model's weights.
_SUPPORTED_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# LLaVA's training scripts write the other trained tensors, such as the projector's, to this file.
NON_LORA_FILE = "non_lora_trainables.bin"
FILE_NAMES = (peft.CONFIG_FILE, peft.WEIGHTS_FILE, peft.PICKLED_WEIGHTS_FILE, NON_LORA_FILE)
# The parts of a key that name peft's wrappers, and the keys under which it stores resized embeddings a second time.
_WRAPPER_PATTERN = rf"\.({peft.BASE_LAYER_NAME}|{peft.TOKEN_WRAPPER_NAME})(?=\.)"
_DUPLICATE_PATTERN = rf"\.(original_module|modules_to_save|{peft.TOKEN_ROWS})\."
_AUTO_CLASS_BY_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "FEATURE_EXTRACTION": "AutoModel",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
}


def describe_base_model(directory: Path) -> dict[str, Any]:
    """Return the directory's base model, in the form of a manifest's ``base`` field."""
    config, tensors = read_config(directory), read_tensors(directory)

    def count_rows(pattern: str, prefix: str = r"(.*\.)?") -> int | None:
        weights = (tensor for key, tensor in tensors.items() if re.fullmatch(rf"{prefix}({pattern})\.weight", key))
        return next((len(weight) for weight in weights if weight.dim() and weight.numel()), None)

    location = {"name": config.get("base_model_name_or_path") or None, "revision": config.get("revision")}
    if exported_base := read_export_metadata(directory).base:
        return exported_base | location
    # peft's config records neither the label count nor the vocabulary size.
    auto_mapping = config.get("auto_mapping") or {}
    if str(auto_mapping.get("parent_library")).startswith("timm."):
        class_count = count_rows("head|head.fc|fc|classifier", prefix="")
        return location | {"library": "timm", "options": {"num_classes": class_count} if class_count else {}}
    label_count = count_rows(r"score|classifier|classifier\.out_proj")
    return location | {
        "library": "transformers",
        "class": _AUTO_CLASS_BY_TASK.get(str(config.get("task_type"))) or auto_mapping.get("base_model_class"),
        "label_count": label_count,
        "vocab_size": count_rows("embed_tokens|word_embeddings|wte|lm_head"),
        "has_language_model": any("language_model." in key for key in tensors),
    }


def read_config(directory: Path) -> dict[str, Any]:
    path = directory / peft.CONFIG_FILE
    try:
        config = dict(json.loads(path.read_bytes()))
    except (RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error
    if variant := _find_unsupported_variant(config):
        raise ValueError(f"cannot load the adapter in {directory}: it uses {variant}, and only plain LoRA is supported")
    return config


def _find_unsupported_variant(config: dict[str, Any]) -> str:
    if (peft_type := config.get("peft_type")) != "LORA":
        return f"peft_type={peft_type!r}"
    if (initialization := config.get("init_lora_weights", True)) not in _SUPPORTED_INITIALIZATIONS:
        return f"init_lora_weights={initialization!r}, which changes the base model's weights"
    field = next((field for field, value in config.items() if value and field not in _KNOWN_FIELDS), "")
    return f"{_VARIANT_NAMES[field]} ({field})" if field in _VARIANT_NAMES else field


def read_tensors(directory: Path) -> Tensors:
    paths = [path for name in (peft.WEIGHTS_FILE, peft.PICKLED_WEIGHTS_FILE) if (path := directory / name).is_file()]
    if not paths:
        raise FileNotFoundError(f"no adapter in {directory}: {peft.WEIGHTS_FILE} is missing")
    return _read_tensor_file(paths[0]) | read_non_lora_tensors(directory)


def read_non_lora_tensors(directory: Path) -> Tensors:
    return _read_tensor_file(path) if (path := directory / NON_LORA_FILE).is_file() else {}


def _read_tensor_file(path: Path) -> Tensors:
    """Return the file's tensors under their names in the base model."""
    try:
        is_pickled = path.suffix == ".bin"
        tensors = torch.load(path, "cpu", weights_only=True) if is_pickled else safetensors.torch.load_file(path)
        return {
            re.sub(_WRAPPER_PATTERN, "", key.removeprefix(peft.PREFIX)): value.detach()
            for key, value in tensors.items()
            if not re.search(_DUPLICATE_PATTERN, key)
        }
    except (safetensors.SafetensorError, pickle.UnpicklingError, AttributeError, EOFError, RuntimeError) as error:
        raise ValueError(f"{path} is truncated or holds objects other than tensors: {error}") from error
