"""Patches an adapted diffusers model, whose own ``from_pretrained`` would discard the adapter's tensors."""

import sys
from typing import Any

from torch import nn

from fused_peft.models.patching import class_swap
from fused_peft.models.patching.model_patches import ModelPatch
from fused_peft.models.state import named_tensors
from fused_peft.serialization import save
from fused_peft.serialization.adapter_file import PathLike


class _DiffusersMixin(nn.Module):
    def save_pretrained(self, save_directory: PathLike, is_main_process: bool = True, **options: Any) -> None:
        """Write the adapter file alone, so that diffusers cannot load the directory as the untrained base."""
        if not named_tensors.get_adapter_layers(self):  # a new instance of an adapted model's class
            super().save_pretrained(save_directory, is_main_process, **options)  # type: ignore[misc]
        elif options.get("push_to_hub"):
            raise ValueError("push_to_hub=True is not supported for an adapted model; use fused_peft.push_adapter")
        elif is_main_process:
            save.save_adapter(self, save_directory)


def _patch_model(model: nn.Module) -> None:
    if isinstance(model, getattr(sys.modules.get("diffusers.models.modeling_utils"), "ModelMixin", ())):
        class_swap.add_mixin(model, _DiffusersMixin)


MODEL_PATCH = ModelPatch(_patch_model, lambda module: class_swap.remove_mixin(module, _DiffusersMixin))
