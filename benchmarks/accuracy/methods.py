"""The methods under comparison. Each classifier method adapts the attention projections q, k, v and o."""

import contextlib
import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

import fused_peft as fp
from fused_peft.models.state.named_tensors import get_adapter_layers


@dataclass(frozen=True)
class Method:
    label: str
    config_class: str | None = None  # the name of a fused_peft or peft config; None trains only the head
    options: dict[str, Any] = field(default_factory=dict)
    use_reference: bool = False
    match_parameters_of: "Method | None" = None  # selects LoRA's layers and rank

    @property
    def is_fused(self) -> bool:
        return self.config_class in ("SRSAConfig", "ORFLEXConfig")

    def build_model(self, base: Any, seed: int) -> nn.Module:
        """Return an adapted copy of `base`, with a trainable head."""
        import peft  # slow to import, and not needed by the process that schedules the runs

        options = self.options
        if self.match_parameters_of:
            options = _match_lora_options(self.match_parameters_of.build_model(base, seed))
        torch.manual_seed(seed)
        model = copy.deepcopy(base).requires_grad_(False)
        if self.config_class and self.is_fused:
            return fp.adapt(model, getattr(fp, self.config_class)(**options, seed=seed))
        if self.config_class:
            seeds = {"projection_prng_key": seed} if self.config_class == "VeraConfig" else {}
            model = peft.get_peft_model(model, getattr(peft, self.config_class)(**options, **seeds))
        _get_head(model).requires_grad_(True)
        return model

    def use_backend(self) -> contextlib.AbstractContextManager:
        return fp.backend("reference") if self.use_reference else contextlib.nullcontext()

    def merge_model(self, model: Any) -> nn.Module:
        if self.config_class is None:
            return model
        return fp.merge(model) if self.is_fused else model.merge_and_unload()


def _get_head(model: Any) -> nn.Module:
    heads = model.get_classifier() if hasattr(model, "get_classifier") else ()  # a distilled model has two
    return nn.ModuleList(heads if isinstance(heads, tuple) else [heads])


def count_parameters(model: nn.Module) -> dict[str, int]:
    head = sum(p.numel() for p in _get_head(model).parameters())
    trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
    return {"adapter_parameters": trainable - head, "head_parameters": head}


def _match_lora_options(model: nn.Module) -> dict[str, Any]:
    """Return LoraConfig's options for the adapted layers of `model`, at the rank closest to its parameter count."""
    layers = get_adapter_layers(model)
    parameters_per_rank = sum(layer.in_features + layer.out_features for layer in layers.values())
    rank = max(1, round(count_parameters(model)["adapter_parameters"] / parameters_per_rank))
    return {"r": rank, "lora_alpha": rank, "target_modules": list(layers)}


_ATTENTION = {"target_modules": ["attn.qkv", "attn.proj"]}
_SRSA = Method("SRSA", "SRSAConfig")
CLASSIFIER_METHODS = {
    "head": Method("Head only"),
    "lora": Method("peft's LoRA, rank 8", "LoraConfig", {"r": 8, "lora_alpha": 8, **_ATTENTION}),
    "lora-matched": Method("peft's LoRA, SRSA's parameter count", "LoraConfig", match_parameters_of=_SRSA),
    "vera": Method("peft's VeRA, rank 256", "VeraConfig", {"r": 256, **_ATTENTION}),
    "hra": Method("peft's HRA, rank 8", "HRAConfig", {"r": 8, **_ATTENTION}),
    "srsa": _SRSA,
    "srsa-kaiming": Method("SRSA, Kaiming basis", "SRSAConfig", {"basis": "kaiming"}),
    "srsa-kronecker": Method("SRSA, Kronecker basis", "SRSAConfig", {"basis": "kronecker"}),
    "srsa-reference": Method("SRSA, reference backend", "SRSAConfig", use_reference=True),
}
DEFAULT_METHODS = ["head", "lora", "lora-matched", "srsa", "srsa-kronecker"]
