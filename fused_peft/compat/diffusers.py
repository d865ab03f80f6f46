"""Recognizes diffusers' models."""

import sys

from torch import nn


def is_diffusers_model(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("diffusers.models.modeling_utils"), "ModelMixin", ()))
