"""The weight side of plain LoRA: each layer's two factors in the dtype of the products, with the scale in ``up``."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_peft.backends import Backend
from fused_peft.layers.layer_group import Operands, Preparer
from fused_peft.ops.dense import cast


class LoRAFactors(Preparer):
    """Each layer's ``down`` of ``[adapters·rank, in]`` and scaled ``up`` of ``[adapters·rank, out]``.

    Any number of `FusedSRSALinear` layers with one scale take the same few launches.
    """

    is_small = True

    @staticmethod
    def get_compatibility_key(layer: Any, device: torch.device, token_count: int) -> Any:
        is_used = layer.is_in_gated_mlp or layer.uses_low_rank_op(device, token_count) or not torch.is_grad_enabled()
        return Preparer.get_compatibility_key(layer, device, token_count) if is_used else None

    @staticmethod
    def count_bytes(layer: Any, dtype: torch.dtype) -> int:
        return layer.options.rank * (layer.in_features + layer.out_features) * dtype.itemsize

    @staticmethod
    def prepare(
        layers: Sequence[Any], tensors: Sequence[Mapping[str, Any]], dtype: torch.dtype, backend: Backend
    ) -> Sequence[Operands]:
        downs = _cast_together([own["down"] for own in tensors], dtype, 1)
        ups = _cast_together([own["up"] for own in tensors], dtype, layers[0].options.scale)
        return [
            (down.view(-1, layer.in_features), _spread_over_slices(up, layer))
            for layer, down, up in zip(layers, downs, ups, strict=True)
        ]


def _cast_together(tensors: list[Tensor], dtype: torch.dtype, scale: float) -> Sequence[Tensor]:
    flat = [tensor.reshape(-1) for tensor in tensors]
    joined = flat[0] if len(flat) == 1 else torch.cat(flat)
    joined = cast(joined if scale == 1 else joined * scale, dtype)
    return [joined.contiguous()] if len(flat) == 1 else joined.split_with_sizes([part.shape[0] for part in flat])


def _spread_over_slices(up: Tensor, layer: Any) -> Tensor:
    """Each adapter's rows are zero outside the columns of its slice."""
    options = layer.options
    if options.slices == 1:
        return up.view(options.rank, layer.out_features)
    width = layer.out_features // options.slices
    blocks = dict(zip(options.chosen_slices, up.view(-1, options.rank, width), strict=True))
    return torch.block_diag(*(blocks.get(index, up.new_empty(0, width)) for index in range(options.slices)))
