"""Fused SRSA, ORFLEX and LoRA fine-tuning for PyTorch."""

from fused_peft import integrations as integrations  # fills MODEL_PATCHES
from fused_peft.backends import backend
from fused_peft.integrations.hub import push_adapter
from fused_peft.integrations.peft_export import export_lora
from fused_peft.integrations.pretrained import from_pretrained
from fused_peft.integrations.sources import load_adapter, read_metadata
from fused_peft.layers.mask_scope import image_mask
from fused_peft.layers.orflex import FusedORFLEXLinear
from fused_peft.layers.srsa import FusedSRSALinear
from fused_peft.models.adapt import adapt
from fused_peft.models.config import LoRAConfig, ORFLEXConfig, SRSAConfig
from fused_peft.models.disabling import disabled
from fused_peft.models.merge import merge
from fused_peft.models.summary import summary
from fused_peft.models.switching import set_adapter, unload
from fused_peft.ops.householder.op import householder_product
from fused_peft.serialization.save import save_adapter

__all__ = [
    "FusedORFLEXLinear",
    "FusedSRSALinear",
    "LoRAConfig",
    "ORFLEXConfig",
    "SRSAConfig",
    "adapt",
    "backend",
    "disabled",
    "export_lora",
    "from_pretrained",
    "householder_product",
    "image_mask",
    "load_adapter",
    "merge",
    "push_adapter",
    "read_metadata",
    "save_adapter",
    "set_adapter",
    "summary",
    "unload",
]
