"""Finds the timm and transformers models in a module tree: the modules that a checkpoint can fill."""

from torch import nn

from fused_peft.compat.timm import is_timm_model
from fused_peft.compat.transformers import is_transformers_model


def is_library_model(module: nn.Module) -> bool:
    return is_timm_model(module) or is_transformers_model(module)


def find_library_models(root: nn.Module) -> list[nn.Module]:
    """Return the outermost timm and transformers models: ``root`` itself, or the backbones inside it."""
    if is_library_model(root):
        return [root]
    return [model for child in root.children() for model in find_library_models(child)]
