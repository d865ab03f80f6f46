"""Arranges LoRA factors as peft's target modules: their tensors, their names and their fields of the config."""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from fused_peft.compat import layer_layouts, module_names, peft
from fused_peft.integrations.lora_factors import LoRAFactors
from fused_peft.models.state.manifest import LayerSpec
from fused_peft.models.state.named_tensors import Tensors

Modules = dict[str, Any]
# For each module that peft wraps, its factors by tensor prefix. Only nn.MultiheadAttention has two.
Targets = dict[str, dict[str, LoRAFactors]]


def create_zero_lora(layers: dict[str, LayerSpec], modules: Modules) -> dict[str, LoRAFactors]:
    """peft requires at least one LoRA layer, so one layer gets factors of zeros."""
    for name, spec in layers.items():
        if peft.find_multihead_attention(name, modules) is None:
            return {name: LoRAFactors(torch.zeros(spec.out_features, 1), torch.zeros(1, spec.in_features))}
    raise ValueError("peft cannot adapt an nn.MultiheadAttention with kdim or vdim; use merge")


def group_by_target(loras: dict[str, LoRAFactors], modules: Modules) -> Targets:
    targets: Targets = {}
    for name, factors in loras.items():
        if (attention := peft.find_multihead_attention(name, modules)) is None:
            targets[name] = {name: factors}
            continue
        width = modules[attention].embed_dim
        targets[attention] = {
            key: loras.get(f"{attention}.{child}")
            or LoRAFactors(torch.zeros(row_count, 0), torch.zeros(0, width), factors.scale)
            for key, child, row_count in (
                (attention, "in_proj", 3 * width),
                (f"{attention}.{peft.BASE_LAYER_NAME}.out_proj", "out_proj", width),
            )
        }
    return targets


def build_lora_tensors(
    targets: Targets, modules: Modules, use_one_rank: bool, use_one_scale: bool
) -> tuple[Tensors, dict[str, Any]]:
    """Return the targets' matrices, and the config fields that give their ranks and scales."""

    def get_rank_and_scale(group: Collection[LoRAFactors]) -> tuple[int, float]:
        scales = {factors.scale for factors in group}
        return max(factors.rank for factors in group), scales.pop() if len(scales) == 1 else 1.0

    max_rank, common_scale = get_rank_and_scale([factors for group in targets.values() for factors in group.values()])
    tensors, ranks, alphas = {}, {}, {}
    for target, group in targets.items():
        rank, scale = get_rank_and_scale(group.values())
        rank, scale = max_rank if use_one_rank else rank, common_scale if use_one_scale else scale
        pattern = f"^{re.escape(target)}"
        ranks[pattern], alphas[pattern] = rank, scale * rank
        kernel_size = (1,) * (-1 - _get_layout(modules[target]).channel_dim)
        for key, factors in group.items():
            up, down, _ = factors.convert(rank, scale)
            tensors[f"{key}.{peft.UP}"] = up.reshape(*up.shape, *kernel_size)
            tensors[f"{key}.{peft.DOWN}"] = down.reshape(*down.shape, *kernel_size)
    alpha = alphas[max(ranks, key=ranks.__getitem__)]
    return tensors, {
        "r": max_rank,
        "lora_alpha": alpha,
        "rank_pattern": {pattern: value for pattern, value in ranks.items() if value != max_rank},
        "alpha_pattern": {pattern: value for pattern, value in alphas.items() if value != alpha},
    }


def _get_layout(target: nn.Module) -> layer_layouts.Layout:
    return getattr(target, "layout", layer_layouts.LINEAR_LAYOUT)


def get_peft_tensor_name(name: str, targets: Targets, row_modules: Collection[str], modules: Modules) -> str:
    """Return the name that a base tensor has after peft has wrapped the ``targets`` and ``row_modules``."""
    owner, _, key = name.rpartition(".")
    if owner in row_modules:
        return f"{owner}.{peft.TOKEN_WRAPPER_NAME}.{peft.BASE_LAYER_NAME}.{key}"
    if not (target := module_names.find_enclosing(name, targets)):
        return name
    suffix = name.removeprefix(f"{target}.")
    if isinstance(modules[target], nn.MultiheadAttention):
        suffix = suffix.replace("out_proj.", f"out_proj.{peft.BASE_LAYER_NAME}.")
    return f"{target}.{peft.BASE_LAYER_NAME}.{suffix}"


def build_config(base: dict[str, Any], targets: Targets, modules: Modules) -> dict[str, Any]:
    class_name = base.get("class") if base.get("library") == "transformers" else None
    is_causal = bool(class_name and class_name.endswith(("ForCausalLM", "LMHeadModel")))
    # Any other task type would make peft expect a head in the directory; its Auto classes read this mapping instead.
    auto_mapping = {"base_model_class": class_name, "parent_library": "transformers"}
    # peft would also adapt the modules whose names end with a target's name.
    suffix_matches = {name for name in modules for suffix in _list_suffixes(name) if suffix in targets}
    return {
        "peft_type": "LORA",
        "peft_version": ".".join(map(str, peft.VERSION)),
        "task_type": "CAUSAL_LM" if is_causal else None,
        "auto_mapping": auto_mapping if class_name and not is_causal else None,
        "base_model_name_or_path": base.get("name"),
        "revision": base.get("revision"),
        "bias": "none",
        "fan_in_fan_out": any(_get_layout(modules[name]).transposed for name in targets),
        "target_modules": list(targets),
        "exclude_modules": sorted(suffix_matches.difference(targets)) or None,
    }


def _list_suffixes(name: str) -> list[str]:
    return [name.split(".", count)[-1] for count in range(name.count(".") + 1)]
