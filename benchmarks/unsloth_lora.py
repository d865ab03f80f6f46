"""Unsloth's own LoRA functions on a peft model, without the rest of Unsloth."""

import functools
import importlib
import importlib.util
import os
import sys
import traceback
import types
from typing import Any

import torch
from torch import Tensor

# Their __init__ files patch transformers, peft and torch for the whole process, and so for every other contender.
_PACKAGES = "unsloth", "unsloth.kernels", "unsloth_zoo", "unsloth_zoo.temporary_patches"


@functools.cache
def import_lora_functions() -> Any:
    """Import ``unsloth.kernels.fast_lora`` without running the packages' ``__init__``. None if that is impossible."""
    if not (importlib.util.find_spec("unsloth") and importlib.util.find_spec("unsloth_zoo")):
        return None
    if not torch.cuda.is_available():
        os.environ["UNSLOTH_ALLOW_CPU"] = "1"  # enough for counting on the meta device
    try:
        for name in _PACKAGES:
            sys.modules.setdefault(name, importlib.util.module_from_spec(importlib.util.find_spec(name)))  # type: ignore[arg-type]
        return importlib.import_module("unsloth.kernels.fast_lora")
    except Exception:  # Unsloth supports a narrow range of versions of its dependencies
        print(f"Unsloth is left out, because it does not import:\n{traceback.format_exc()}", file=sys.stderr)
        return None


def install_lora_functions(model: Any) -> Any:
    """Route the seven projections of each Llama block through ``apply_lora_qkv``, ``_o`` and ``_mlp_swiglu``."""
    fast_lora = import_lora_functions()
    for block in model.model.layers:
        block.mlp.forward = functools.partial(fast_lora.apply_lora_mlp_swiglu, block.mlp)
        _route_attention(block.self_attn, fast_lora)
    return model


def _route_attention(attention: Any, fast_lora: types.ModuleType) -> None:
    """transformers calls q_proj, k_proj and v_proj in that order, so the first call computes all three."""
    pending: list[Tensor] = []

    def project_query(x: Tensor) -> Tensor:
        query, *pending[:] = fast_lora.apply_lora_qkv(attention, x)
        return query

    attention.q_proj.forward = project_query
    attention.k_proj.forward = attention.v_proj.forward = lambda x: pending.pop(0)
    attention.o_proj.forward = functools.partial(fast_lora.apply_lora_o, attention)
