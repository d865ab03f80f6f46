"""The bottleneck of the low-rank paths in PyTorch. The Triton kernels have the same contracts; see `LowRank`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear

from fused_peft.ops.dense import get_accumulation_dtype
from fused_peft.triton_kernels.operands import HASH_MULTIPLIERS, Bottleneck, LowRank, get_dropout_constants


def draw_dropout_seeds(tokens: int, width: int, device: torch.device) -> Tensor:
    """Return int32 ``[tokens + width]``: a seed for each token and each feature.

    They come from torch's generator, so a recomputation repeats them and each replay of a CUDA graph draws new ones.
    """
    return torch.randint(-(2**31), 2**31, (tokens + width,), dtype=torch.int32, device=device)


def apply_input_dropout(x: Tensor, seeds: Tensor | None, dropout: float) -> Tensor:
    """Return ``dropout(x)`` for x of ``[tokens, width]``, with the mask that ``seeds`` determine; x without seeds."""
    if seeds is None:
        return x
    tokens, (threshold, gain) = x.shape[0], get_dropout_constants(dropout)
    bits = (seeds[:tokens, None] ^ seeds[tokens:]) * HASH_MULTIPLIERS[0]
    return torch.where((bits ^ (bits >> 16)) * HASH_MULTIPLIERS[1] >= threshold, x * gain, 0)


def compute_bottlenecks(x: Tensor, image_mask: Tensor | None, paths: Sequence[LowRank]) -> list[Bottleneck]:
    """Return each path's bottleneck for x of ``[tokens, in]``, before any ``bottleneck_mask``."""
    return [_compute_bottleneck(x, image_mask, path) for path in paths]


def _compute_bottleneck(x: Tensor, image_mask: Tensor | None, path: LowRank) -> Bottleneck:
    z = linear(apply_input_dropout(x, path.dropout_seeds, path.dropout), path.down)
    if path.scales is None:
        return Bottleneck(z)
    assert image_mask is not None
    if path.mlp is None:
        return Bottleneck(_select_branch(z, image_mask, path.scales))
    mix, down_bias, mix_bias = path.mlp.to(x.dtype).split([z.shape[1], 2, 2])
    text, image = z.add_(down_bias.flatten()).chunk(2, 1)
    z = torch.where(image_mask[:, None], image, text)
    return Bottleneck(_select_branch(linear(gelu(z), mix, mix_bias.flatten()), image_mask, path.scales), z)


def compute_bottleneck_gradients(
    dy: Tensor, image_mask: Tensor, path: LowRank, z: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """For an ORFLEX path, return dz, the gradient of ``dropout(x) downᵀ``, and the gradient of ``path.mlp``."""
    dt = _select_branch(linear(dy, path.up), image_mask, path.scales)
    if path.mlp is None or z is None:
        return dt, None
    rank, sum_dtype = z.shape[1], get_accumulation_dtype(dy.dtype)
    dt, z = dt.unflatten(1, (2, rank)), _select_branch(z.repeat(1, 2), image_mask)
    dactivated = torch.einsum("ncr,crs->ncs", dt, path.mlp[:-4].view(2, rank, rank).to(dy.dtype))
    dz = _select_branch(torch.ops.aten.gelu_backward(dactivated.flatten(1), z), image_mask)
    dmix = torch.einsum("ncr,ncs->crs", dt, gelu(z).view(dt.shape))
    return dz, torch.cat([dmix.flatten(0, 1), dz.sum(0, dtype=sum_dtype).view(2, rank), dt.sum(0, dtype=sum_dtype)])


def compute_dropout_gradients(
    x: Tensor, dzs: Sequence[Tensor], paths: Sequence[LowRank], needs_dx: bool
) -> tuple[Tensor | None, Sequence[Tensor]]:
    """Return the gradient of x, summed over the paths, and that of each path's ``down``, from each path's dz."""
    dx, ddowns = None, []
    for dz, path in zip(dzs, paths, strict=True):
        ddowns.append(dz.T @ apply_input_dropout(x, path.dropout_seeds, path.dropout))
        if needs_dx:
            term = apply_input_dropout(dz @ path.down, path.dropout_seeds, path.dropout)
            dx = term if dx is None else term.add_(dx)
    return dx, ddowns


def _select_branch(both: Tensor, image_mask: Tensor, scales: Tensor | None = None) -> Tensor:
    """Zero each token's other branch in ``[tokens, 2·rank]``. A multiplication by zero would propagate NaN."""
    halves = both.unflatten(1, (2, both.shape[1] // 2))
    if scales is not None:
        halves = (halves * scales[:, None]).to(both.dtype)
    return torch.where(torch.stack([~image_mask, image_mask], 1)[..., None], halves, 0).flatten(1).contiguous()
