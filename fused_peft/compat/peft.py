"""peft's layers, its LoRA config, and the layout of its adapter directories."""

import copy
import dataclasses
import importlib.util
import json
import math
import re
import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

from fused_peft.compat import module_names, transformers

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
PICKLED_WEIGHTS_FILE = "adapter_model.bin"

PREFIX = "base_model.model."
DOWN, UP = "lora_A.weight", "lora_B.weight"
# The attribute in which a peft layer stores the module that it wraps.
BASE_LAYER_NAME = "base_layer"
# The attribute in which peft wraps a module with trainable token rows, and the name of the rows' values.
TOKEN_WRAPPER_NAME, TOKEN_ROWS = "token_adapter", "trainable_tokens_delta"
# Before this release peft added the update of nn.MultiheadAttention's out_proj twice.
VERSION = (0, 22, 0)

# The fields of LoraConfig that `adapt` implements, and those that do not affect the model.
SUPPORTED_FIELDS = (
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("bias", "modules_to_save", "trainable_token_indices", "ensure_weight_tying", "task_type", "inference_mode"),
)
IGNORED_FIELDS = ("fan_in_fan_out", "base_model_name_or_path", "revision", "peft_type", "peft_version", "auto_mapping")
_FIELD_CHOICES = {
    "peft_type": ("LORA",),
    "init_lora_weights": (True, False, "gaussian"),
    "bias": ("none", "all", "lora_only"),
}
# The modules that peft appends to modules_to_save for each task_type.
TASK_HEADS = {
    **dict.fromkeys(["SEQ_CLS", "TOKEN_CLS"], ("classifier", "score", "pre_classifier")),
    "QUESTION_ANS": ("qa_outputs",),
}
# The only names for which ensure_weight_tying has an effect on target_modules and modules_to_save.
EMBEDDING_NAMES = ("embed_tokens", "lm_head")

# A LoraConfig's fields, as in adapter_config.json.
ConfigDict = Mapping[str, Any]


def find_multihead_attention(layer_name: str, modules: dict[str, nn.Module]) -> str | None:
    """Return the name of the ``nn.MultiheadAttention`` that owns this projection, which peft adapts as one module."""
    parent = next(module_names.iter_ancestors(layer_name), "")
    return parent if isinstance(modules.get(parent), nn.MultiheadAttention) else None


def is_peft_layer(module: nn.Module) -> bool:
    """Return whether the module is one of peft's adapter layers."""
    return BASE_LAYER_NAME in module._modules and hasattr(module, "get_base_layer")


def is_peft_config(config: object) -> bool:
    return isinstance(config, getattr(sys.modules.get("peft"), "PeftConfig", ()))


def convert_lora_config(config: Any, model: nn.Module) -> dict[str, Any]:
    """Return the `SUPPORTED_FIELDS` of a ``peft.LoraConfig`` as JSON values, with peft's defaults for this model.

    Raises:
        ValueError: An unsupported field differs from its default, or peft has no default targets for the model.
    """
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING

    _check_supported_fields(config)
    config = copy.deepcopy(config)
    if config.target_modules is None:
        model_type = getattr(getattr(model, "config", None), "model_type", None)
        config.target_modules = TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model_type)
        if config.target_modules is None:
            raise ValueError(f"peft has no default target_modules for {type(model).__name__}; set target_modules")
    fields = json.loads(json.dumps({name: getattr(config, name, None) for name in SUPPORTED_FIELDS}, default=_to_json))
    if task_heads := TASK_HEADS.get(fields["task_type"]):
        fields["modules_to_save"] = list(dict.fromkeys([*(fields["modules_to_save"] or ()), *task_heads]))
    if experts := _find_targeted_experts(config, model):
        raise ValueError(
            f"for these target_modules peft adapts the stacked expert weights {experts}, which is not supported; "
            "target only the attention projections"
        )
    return fields


def _to_json(value: Any) -> Any:
    """Convert a NumPy value, or a collection such as a set or a range."""
    return value.tolist() if hasattr(value, "tolist") else sorted(value)


def _check_supported_fields(config: Any) -> None:
    for name, choices in _FIELD_CHOICES.items():
        if (value := getattr(config, name, None)) not in choices:
            raise ValueError(f"peft's {name}={value!r} is not supported; it must be one of {choices}")
    for field in dataclasses.fields(config):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if field.name not in (*SUPPORTED_FIELDS, *IGNORED_FIELDS) and (value := getattr(config, field.name)) != default:
            raise ValueError(f"peft's {field.name}={value!r} is not supported; leave {field.name} at its default")
    if getattr(config, "_custom_modules", None):
        raise ValueError("peft's custom modules (_register_custom_module) are not supported")


def _find_targeted_experts(config: Any, model: nn.Module) -> list[str]:
    """Newer peft releases rewrite targets such as ``gate_proj`` into parameters of a mixture. Modifies ``config``."""
    converter = "peft.utils.transformers_weight_conversion"
    if not transformers.is_transformers_model(model) or all(tensor.dim() != 3 for tensor in model.parameters()):
        return []
    if importlib.util.find_spec(converter):
        importlib.import_module(converter).convert_peft_config_for_transformers(config, model, conversions=None)
    return sorted(config.target_parameters or ())


def is_in_saved_module(config: ConfigDict, name: str) -> bool:
    """Return whether the named module or tensor is, or is inside, one of ``modules_to_save``."""
    return any(f".{entry}." in f".{name}." for entry in config.get("modules_to_save") or ())


def is_target(config: ConfigDict, name: str) -> bool:
    """Return whether peft adapts the named module. The caller expands ``"all-linear"`` into names first."""
    target_modules = config.get("target_modules")
    if not module_names.matches_patterns(name, target_modules) or is_in_saved_module(config, name):
        return False
    if module_names.matches_patterns(name, config.get("exclude_modules")):
        return False
    indices = config.get("layers_to_transform")
    if indices in (None, []) or isinstance(target_modules, str) or name in (target_modules or ()):
        return True
    return _get_layer_index(name, config.get("layers_pattern")) in ([indices] if isinstance(indices, int) else indices)


def _get_layer_index(name: str, layers_pattern: str | list[str] | None) -> int | None:
    """Without ``layers_pattern``, the index is the first number that has two or more path components before it."""
    containers = [layers_pattern] if layers_pattern and isinstance(layers_pattern, str) else layers_pattern
    expressions = [rf"(?:^|\.)(?:{container})" for container in containers or ()] or [r"\.[^.]*"]
    matches = (re.search(rf"{expression}\.(?P<index>\d+)\.", name) for expression in expressions)
    return next((int(match["index"]) for match in matches if match), None)


def get_layer_options(config: ConfigDict, name: str) -> dict[str, Any]:
    """Return the `SRSAOptions` fields that reproduce peft's LoRA layer on the named module."""

    def get_value(field: str, pattern_field: str) -> Any:
        patterns = (config.get(pattern_field) or {}).items()
        return next((value for key, value in patterns if re.fullmatch(rf"(.*\.)?({key})", name)), config[field])

    rank, alpha = get_value("r", "rank_pattern"), get_value("lora_alpha", "alpha_pattern")
    return {
        "rank": rank,
        "alpha": alpha * math.sqrt(rank) if config.get("use_rslora") else alpha,
        "basis": None,
        "dropout": config.get("lora_dropout") or 0.0,
        "dropout_target": "input",
    }
