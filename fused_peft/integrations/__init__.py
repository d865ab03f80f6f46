"""The Hub, peft directories, ``from_pretrained``, ``save_pretrained`` and trainers."""

from fused_peft.integrations import diffusers, peft_methods, transformers
from fused_peft.models.patching.model_patches import MODEL_PATCHES

# A later patch's methods override those of an earlier one.
MODEL_PATCHES.extend([transformers.MODEL_PATCH, diffusers.MODEL_PATCH, peft_methods.MODEL_PATCH])
