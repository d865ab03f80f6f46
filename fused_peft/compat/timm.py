"""Recognizes timm's models and reads their configuration."""

from typing import Any

from torch import nn


def is_timm_model(module: nn.Module) -> bool:
    """Return whether the module is a whole timm model, as opposed to one of its blocks."""
    if "pretrained_cfg" in vars(module):
        return True
    module_class = type(module)
    return hasattr(module_class, "get_classifier") and any(
        c.__module__.startswith("timm.") for c in module_class.__mro__
    )


def get_model_arguments(model: Any) -> dict[str, Any]:
    """Return the keyword arguments of ``create_model``. Before timm 1.1, only a changed image size can be recovered."""
    if hasattr(model, "_model_args"):
        return model._model_args
    size = getattr(getattr(model, "patch_embed", None), "img_size", None)
    default_size = getattr(model, "pretrained_cfg", {}).get("input_size", ())[1:]
    return {"img_size": size} if size and tuple(size) != tuple(default_size) else {}


def get_model_name(model: Any) -> str | None:
    """Return the name under which ``create_model`` loads this model's checkpoint."""
    config = getattr(model, "pretrained_cfg", {})
    source = config.get("source")
    if source in ("hf-hub", "local-dir"):
        return f"{source}:{config['hf_hub_id' if source == 'hf-hub' else 'file']}"
    return ".".join(config[key] for key in ("architecture", "tag") if config.get(key)) or None
