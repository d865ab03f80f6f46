"""Computes ``down``, ``up`` and ``scales`` of `LowRank` for a group of ORFLEX layers.

``down`` is ``(H* Q_c R_c)ᵀ`` for both branches c, where ``R_c`` is the first matrix of the branch's MLP.

A token's zeros in the other branch are multiplied by that branch's ``down`` and ``up``, and 0 · NaN is NaN. A
non-finite weight is therefore replaced by 0 and its branch's scale by NaN, which affects only that branch's tokens.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_peft.ops.dense import get_accumulation_dtype
from fused_peft.ops.householder.op import reflect_backward, reflect_forward
from fused_peft.ops.op import Gradients, Op
from fused_peft.reference import NORM_EPSILON


class Operands(NamedTuple):
    """All tensors are contiguous, and all except ``reflectors`` are in the dtype of the matmuls."""

    up: Tensor  # [layers, 2, rank, out]
    down: Tensor | None  # [layers, 2, rank, columns]
    reflectors: Tensor | None  # [layers, reflections, in]
    bases: Tensor | None  # [2, columns, in]
    signs: Tensor | None  # [layers, in]
    scale: float
    use_kernels: bool


def _get_kernel_launcher(p: Operands) -> Callable[..., list[Any]] | None:
    """Return None for operands that the kernels do not support."""
    if not p.use_kernels or p.down is None or p.bases is None or p.reflectors is None:
        return None
    from fused_peft.triton_kernels import orflex_weights

    _, k, in_features = p.reflectors.shape
    # Many reflectors in few dimensions need the fp64 solve of the Householder op.
    return orflex_weights.reflect_weights if k <= min(orflex_weights.MAX_REFLECTIONS, in_features // 8) else None


def _apply_bases(down: Tensor, bases: Tensor) -> Tensor:
    """Return ``down @ bases`` for all layers from one batched matmul, as ``[2, layers · rank, in]``."""
    return torch.bmm(down.transpose(0, 1).flatten(1, 2), bases)


def _view_by_layer(rows: Tensor, p: Operands) -> Tensor:
    return rows.unflatten(1, (p.up.shape[0], -1)).transpose(0, 1)


def _compute_unreflected_down(p: Any) -> Tensor:
    """Return ``(Q_c R_c)ᵀ``, ``[layers, 2, rank, in]``."""
    down: Any = p.down if p.down is None else p.down.nan_to_num(0, 0, 0)
    if p.bases is None:
        return down
    unsigned = p.bases if down is None else _view_by_layer(_apply_bases(down, p.bases), p)
    # An explicit output is contiguous; torch.mul would keep the branch-major strides.
    return torch.mul(unsigned, p.signs[:, None, None], out=p.up.new_empty(*p.up.shape[:3], p.bases.shape[2]))


def _forward(p: Any) -> list[Tensor]:
    if launcher := _get_kernel_launcher(p):
        return launcher(_apply_bases(p.down, p.bases), None, p.reflectors, p.signs, p.up, p.scale, NORM_EPSILON)
    down, dtype = _compute_unreflected_down(p), get_accumulation_dtype(p.up.dtype)
    if p.reflectors is not None:
        rows = reflect_forward(p.reflectors, down.flatten(1, 2), transpose=True, use_kernels=p.use_kernels)
        down = rows.view(down.shape)
    total = p.up.sum((2, 3), dtype=dtype)
    if p.down is not None:
        total += p.down.sum((2, 3), dtype=dtype)
    return [down, p.up.nan_to_num(0, 0, 0), total.mul_(0).add_(p.scale)]


def _backward(dys: tuple[Tensor, ...], p: Any, saved: Sequence[Tensor], needs_grad: Collection[str]) -> Gradients:
    (ddown, dup, _), dreflectors = dys, None
    p = p._replace(up=dup)  # only its shape and dtype are used
    if launcher := _get_kernel_launcher(p):
        x = _apply_bases(p.down, p.bases)
        dx, dreflectors = launcher(x, ddown.contiguous(), p.reflectors, p.signs, None, 0.0, NORM_EPSILON)
        return {"up": dup, "down": _view_by_layer(torch.bmm(dx, p.bases.mT), p).contiguous(), "reflectors": dreflectors}
    if p.reflectors is not None:
        rows, drows = _compute_unreflected_down(p).flatten(1, 2), ddown.flatten(1, 2)
        dreflectors, drows = reflect_backward(p.reflectors, rows, drows, transpose=True, use_kernels=p.use_kernels)
        ddown = drows.view(ddown.shape)
    if "down" in needs_grad and p.bases is not None:
        # Autograd would copy each layer's slice of a non-contiguous gradient.
        ddown = _view_by_layer(_apply_bases(ddown * p.signs[:, None, None], p.bases.mT), p).contiguous()
    return {"up": dup, "down": ddown, "reflectors": dreflectors}


def _allocate_outputs(p: Any) -> list[Tensor]:
    down = p.up.new_empty(*p.up.shape[:3], (p.down if p.bases is None else p.bases).shape[-1])
    return [down, p.up.new_empty(p.up.shape), p.up.new_empty(p.up.shape[:2], dtype=get_accumulation_dtype(p.up.dtype))]


WEIGHTS = Op("orflex_weights", Operands, _forward, _backward, _allocate_outputs, output_count=3, unsaved_operand="up")
