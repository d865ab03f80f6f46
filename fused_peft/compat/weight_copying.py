"""Methods of other libraries' modules that copy a layer's weight into a new layer, and so would drop its adapter."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn


class WeightCopyingMethod(NamedTuple):
    find_layers: Callable[[Any], list[nn.Module]]  # given the module, returns the layers that the method copies
    is_no_op: Callable[..., bool] = lambda module, *args, **kwargs: False  # also given the call's arguments


def _find_qkv_projections(module: nn.Module) -> list[nn.Module]:
    names = {"to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj"}
    return [child for parent in module.modules() for name, child in parent.named_children() if name in names]


def _keeps_vocabulary_size(
    model: Any, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, *args: Any, **kwargs: Any
) -> bool:
    size = model.get_output_embeddings().out_features
    requested = size if new_num_tokens is None else new_num_tokens
    return requested + -requested % (pad_to_multiple_of or 1) == size


WEIGHT_COPYING_METHODS = {
    # transformers
    "resize_token_embeddings": WeightCopyingMethod(
        lambda model: [model.get_output_embeddings()], _keeps_vocabulary_size
    ),
    # diffusers
    "fuse_qkv_projections": WeightCopyingMethod(_find_qkv_projections),
    "fuse_projections": WeightCopyingMethod(_find_qkv_projections),
}
