"""Distinguishes a model's language model from the towers that encode images or audio for it."""

import re

from torch import nn

from fused_peft.compat import module_names
from fused_peft.compat.image_text_families import get_placeholders

_TOWER_KEYWORD = (
    r"vision|visual|image_|img_|(?<![a-z])vit(?![a-z])|vqmodel|audio|connector|projector|perceiver|resampler|qformer"
    r"|aligner|merger|talker|2wav"
)
_LANGUAGE_MODEL_NAMES = ("language_model", "text_model", "llm")
_LANGUAGE_MODULE_NAMES = (*_LANGUAGE_MODEL_NAMES, "lm_head", "embed_tokens")


def contains_language_model(model: nn.Module) -> bool:
    """Return whether the model generates text, as opposed to an encoder such as CLIP."""
    return any(
        name.rpartition(".")[2] in ("lm_head", "language_model", "llm") or get_placeholders(module)
        for name, module in module_names.get_named_modules(model).items()
    )


def find_towers(model: nn.Module) -> list[str]:
    """Return the outermost modules that encode, project or decode images or audio for a language model."""
    modules, towers = module_names.get_named_modules(model), list[str]()
    language = [name for name in modules if name.rpartition(".")[2] in _LANGUAGE_MODULE_NAMES]
    non_towers = {"", *language, *(ancestor for name in language for ancestor in module_names.iter_ancestors(name))}
    for name, module in modules.items():
        if name in non_towers or module_names.find_enclosing(name, towers):
            continue
        parent, _, label = name.rpartition(".")
        config_name = type(vars(module).get("config")).__name__.lower()
        identifiers = label if "textconfig" in config_name else f"{label} {config_name}"  # Granite4VisionTextConfig
        if re.search(_TOWER_KEYWORD, identifiers) or _is_multimodal_container(modules[parent]):
            towers.append(name)
    return towers


def _is_multimodal_container(module: nn.Module) -> bool:
    """Return whether the module passes image tokens to a language-model child. Its other children are then towers."""
    return any(label in module._modules for label in _LANGUAGE_MODEL_NAMES) and bool(get_placeholders(module))


def is_tower_named(entry: str, tower: str) -> bool:
    """Return whether an entry of ``target_modules`` contains the tower's attribute name or a keyword in it."""
    label = tower.rpartition(".")[2]
    return any(word in entry for word in [label, *re.findall(_TOWER_KEYWORD, label)])
