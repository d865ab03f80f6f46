"""Finds the attention blocks whose q, k and v projections read the same input.

Each call verifies that they do, so a wrong entry here costs time and never changes a result.
"""

import collections
import inspect

from torch import nn

from fused_peft.compat import module_names
from fused_peft.layers.adapter import AdapterLinear
from fused_peft.models.discovery import projections

# A forward with one of these parameters can compute its keys and values from another tensor than its queries.
_CROSS_ATTENTION_PARAMETERS = frozenset(
    {"context", "cross_attention_states", "encoder_hidden_states", "k", "key", "key_value_states", "keys", "kv"}
)


def find_shared_inputs(root: nn.Module) -> dict[nn.Module, tuple[str, ...]]:
    """Return each self-attention block under ``root`` with the names of its two or three LoRA or ORFLEX inputs."""
    modules, children = module_names.get_named_modules(root), collections.defaultdict[str, list[str]](list)
    if not any(isinstance(module, AdapterLinear) and module.has_low_rank_path for module in modules.values()):
        return {}
    for target in projections.find_projections(root):
        parent, _, name = target.name.rpartition(".")
        has_path = isinstance(target.linear, AdapterLinear) and target.linear.has_low_rank_path
        if has_path and target.roles in (("q",), ("k",), ("v",), ("k", "v")):
            children[parent].append(name)
    return {
        modules[parent]: tuple(names)
        for parent, names in children.items()
        if 2 <= len(names) <= 3 and _is_self_attention(modules[parent])
    }


def _is_self_attention(block: nn.Module) -> bool:
    parameters = inspect.signature(type(block).forward).parameters
    # In Gemma 3n such a block reuses the keys and values of an earlier one.
    return _CROSS_ATTENTION_PARAMETERS.isdisjoint(parameters) and not getattr(block, "is_kv_shared_layer", False)
