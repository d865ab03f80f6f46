"""The public path of `AdapterTrainer`. `fused_peft` does not export it, because it imports transformers."""

from fused_peft.integrations.trainer import AdapterTrainer

__all__ = ["AdapterTrainer"]
