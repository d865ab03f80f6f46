"""SRSA's primitives in PyTorch. `fused_peft.ops.srsa.op.Primitives` specifies their arguments and results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from fused_peft.ops.dense import cast, get_accumulation_dtype, sum_outer_products
from fused_peft.triton_kernels.operands import Bases, ParameterGradients, SRSAOperands

Bottleneck = tuple[Tensor | None, Tensor | None]


def fold_weights(p: SRSAOperands, weights: Sequence[Tensor]) -> Tensor:
    delta = _compute_delta(p).flatten(0, 1)
    # ΔW is rounded at its own magnitude, and therefore only once at the magnitude of the weight.
    return add_delta(p, weights, delta) if weights else cast(delta, get_accumulation_dtype(p.dtype))


def add_delta(p: SRSAOperands, weights: Sequence[Tensor], delta: Tensor) -> Tensor:
    """Return the concatenated ``weights`` in ``p.dtype``, with ``delta`` added to their adapted rows."""
    total = cast(torch.cat(list(weights)), torch.promote_types(weights[0].dtype, p.dtype))
    rows = p.layout.get_adapted_rows(total)
    rows += delta.view(rows.shape)
    return cast(total, p.dtype)


def _compute_delta(p: SRSAOperands) -> Tensor:
    """Return ``ΔW_iᵀ`` for every adapter i, ``[adapters, width, in]``."""
    delta: Any = None
    dtype, bases = p.dtype, p.bases
    if p.lam is not None and bases is not None:
        lam = p.lam[:, None]
        if bases.left_outer is None:
            scaled = bases.right * cast(lam, dtype)
        else:
            outer = _multiply_outer_factors(bases, get_accumulation_dtype(dtype))  # [a, c, i]
            diagonals = outer @ cast(lam, outer.dtype).unflatten(2, (outer.shape[2], -1))  # [adapters, a, c, j]
            scaled = cast(diagonals, dtype)[:, :, None] * bases.right[:, None]  # [adapters, a, b, c, j]
        delta = linear(scaled, bases.left).view(-1, p.layout.width, p.layout.in_features)
    if p.down is not None and p.up is not None:
        up, down = cast(p.up, dtype).mT, cast(p.down, dtype)
        delta = (up * p.scale) @ down if delta is None else delta.baddbmm_(up, down, alpha=p.scale)
    return delta


def unfold_gradient(p: SRSAOperands, gradient: Tensor) -> ParameterGradients:
    slices, dtype, magnitude = gradient.view(-1, p.layout.width, p.layout.in_features), p.dtype, None
    if dtype is torch.float16:
        # Division by a power of two brings the fp32 sums into the range of fp16 without loss of precision.
        magnitude = slices.float().abs().amax((1, 2), keepdim=True).clamp_min(1e-30).log2().ceil().exp2()
        slices = slices / magnitude
    slices, accumulation_dtype = cast(slices, dtype), get_accumulation_dtype(dtype)
    dlam = ddown = dup = None
    if p.bases is not None:
        dlam = _compute_diagonals(p.bases, slices, accumulation_dtype)
        dlam = dlam if magnitude is None else dlam * magnitude[:, 0]
    if p.down is not None and p.up is not None:
        scale = p.scale if magnitude is None else magnitude * p.scale
        ddown = cast(torch.bmm(cast(p.up, dtype), slices), accumulation_dtype).mul_(scale)
        dup = cast(torch.bmm(cast(p.down, dtype), slices.mT), accumulation_dtype).mul_(scale)
    return dlam, ddown, dup


def _compute_diagonals(bases: Bases, slices: Tensor, dtype: torch.dtype) -> Tensor:
    """Return ``diag(Rᵀ G L)`` in ``dtype`` for each G in ``slices`` ``[adapters, width, in]``."""
    if bases.right_outer is None:
        return (slices @ bases.left).mul_(bases.right).sum(1, dtype=dtype)
    shape = len(slices), len(bases.right_outer), len(bases.right), -1, len(bases.left)
    return _apply_outer_factors(bases, (slices.view(shape) @ bases.left).mul_(bases.right[:, None]).sum(2, dtype=dtype))


def _multiply_outer_factors(bases: Any, dtype: torch.dtype) -> Tensor:
    return cast(bases.right_outer, dtype)[:, None] * cast(bases.left_outer, dtype)


def _apply_outer_factors(bases: Bases, inner: Tensor) -> Tensor:
    """Return a Kronecker dλ from ``inner[..., a, c, j]``, to which the inner factors are already applied."""
    return (_multiply_outer_factors(bases, inner.dtype).flatten(0, 1).T @ inner.flatten(-3, -2)).flatten(-2)


def stream_gradients(p: SRSAOperands, x: Tensor, dy: Tensor) -> ParameterGradients:
    if p.bases is None:
        return None, None, None
    # With the inner factors applied, the sum over tokens is a small Gram matrix for each inner column,
    # which saves two of the four rotations and the elementwise pass.
    rotated_x, dtype, dlams = _apply_inner_factor(x, p.bases.left), get_accumulation_dtype(x.dtype), []
    for dy_slice in p.layout.get_adapted_columns(dy):
        gram = sum_outer_products(_apply_inner_factor(dy_slice, p.bases.right), rotated_x)
        dlams.append(_apply_outer_factors(p.bases, cast(gram, dtype).permute(1, 2, 0)))
    return torch.stack(dlams), None, None


def stream_low_rank_gradients(p: SRSAOperands, x: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of ``down`` and ``up`` from ``x`` and ``dy``, recomputing the bottleneck."""
    return compute_factor_gradients(p, x, dy, _project_down(p, x), _project_up_backward(p, dy))


def _apply_inner_factor(x: Tensor, inner: Tensor) -> Tensor:
    """Return ``[j, tokens, a]`` from ``x[tokens, a·b]`` and ``inner[b, j]``."""
    size, column_count = inner.shape
    return (inner.T @ x.reshape(-1, size).T).view(column_count, len(x), x.shape[1] // size)


def project_tokens(p: SRSAOperands, x: Tensor) -> Bottleneck:
    spectral = None if p.bases is None else _apply_basis(x, p.bases.left, p.bases.left_outer)
    return _apply_dropout(p, spectral, None if p.down is None else _project_down(p, x))


def expand_bottleneck(p: SRSAOperands, spectral: Tensor | None, low_rank: Tensor | None, y: Tensor) -> None:
    delta, layout, count = None, p.layout, p.layout.adapter_count
    if spectral is not None and p.lam is not None and p.bases is not None:
        # One matmul computes (spectral ⊙ λ_i) Rᵀ for every adapter i.
        scaled = (spectral.unsqueeze(1) * cast(p.lam, spectral.dtype)).flatten(0, 1)
        delta = _apply_transposed_basis(scaled, p.bases.right, p.bases.right_outer).view(len(y), count * layout.width)
    if low_rank is not None and p.up is not None:
        outputs = layout.get_adapted_columns(y) if delta is None else delta.chunk(count, 1)
        for output, bottleneck, up in zip(outputs, low_rank.chunk(count, 1), cast(p.up, y.dtype), strict=True):
            output.addmm_(bottleneck, up)
    # The two terms are summed first, so that y is rounded once.
    if delta is not None and count == layout.slice_count:
        y.add_(delta)
    elif delta is not None:
        for y_slice, delta_slice in zip(layout.get_adapted_columns(y), delta.chunk(count, 1), strict=True):
            y_slice.add_(delta_slice)


def expand_bottleneck_backward(p: SRSAOperands, dy: Tensor, spectral: Tensor | None) -> ParameterGradients:
    layout, dspectral, dlam = p.layout, None, None
    if spectral is not None and p.lam is not None and p.bases is not None:
        packed = dy if layout.adapter_count == layout.slice_count else torch.cat(layout.get_adapted_columns(dy), 1)
        rotated = _apply_basis(packed.view(-1, layout.width), p.bases.right, p.bases.right_outer)
        rotated = rotated.view(len(dy), layout.adapter_count, p.column_count)
        # In fp16 the sum would overflow under loss scaling.
        dlam = ((rotated.float() if dy.dtype is torch.float16 else rotated) * spectral.unsqueeze(1)).sum(0)
        first_term, *other_terms = rotated.mul_(cast(p.lam, dy.dtype)).unbind(1)
        dspectral = sum(other_terms, first_term)
    return *_apply_dropout(p, dspectral, None if p.up is None else _project_up_backward(p, dy)), dlam


def project_tokens_backward(p: SRSAOperands, dspectral: Tensor | None, dlow_rank: Tensor | None) -> Tensor:
    dx: Any = None
    if dspectral is not None and p.bases is not None:
        dx = _apply_transposed_basis(dspectral, p.bases.left, p.bases.left_outer)
    if dlow_rank is not None and p.down is not None:
        down = cast(p.down, dlow_rank.dtype).flatten(0, 1)
        dx = dlow_rank @ down if dx is None else dx.addmm_(dlow_rank, down)
    return dx


def compute_factor_gradients(
    p: SRSAOperands, x: Tensor, dy: Tensor, low_rank: Tensor, dlow_rank: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients of ``down`` and ``up``. They are skinny GEMMs, which both backends leave to BLAS."""
    layout, count = p.layout, p.layout.adapter_count
    ddown = sum_outer_products(dlow_rank, x).view(count, p.rank, layout.in_features)
    dups = list(map(sum_outer_products, low_rank.chunk(count, 1), layout.get_adapted_columns(dy)))
    return ddown, (dups[0] if count == 1 else torch.cat(dups)).view(count, p.rank, layout.width)


def _project_down(p: Any, x: Tensor) -> Tensor:
    low_rank = x @ cast(p.down, x.dtype).flatten(0, 1).T
    return low_rank if p.scale == 1 else low_rank.mul_(p.scale)


def _project_up_backward(p: Any, dy: Tensor) -> Tensor:
    parts = list(map(linear, p.layout.get_adapted_columns(dy), cast(p.up, dy.dtype).unbind()))
    dlow_rank = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
    return dlow_rank if p.scale == 1 else dlow_rank.mul_(p.scale)


def _apply_dropout(p: SRSAOperands, spectral: Tensor | None, low_rank: Tensor | None) -> Bottleneck:
    if p.dropout_mask is not None and spectral is not None:
        spectral.mul_(p.dropout_mask[:, : p.column_count])
    if p.dropout_mask is not None and low_rank is not None:
        low_rank.mul_(p.dropout_mask[:, p.column_count :])
    return spectral, low_rank


def _apply_basis(x: Tensor, inner: Tensor, outer: Tensor | None) -> Tensor:
    """Return ``x (outer ⊗ inner)``, or ``x inner`` if ``outer`` is None."""
    if outer is None:
        return x.mm(inner)
    token_count, (size, column_count) = x.shape[0], inner.shape
    inner_rotated = x.reshape(-1, size).mm(inner).view(token_count, outer.shape[0], column_count)
    return torch.bmm(outer.t().expand(token_count, -1, -1), inner_rotated).flatten(1)


def _apply_transposed_basis(x: Tensor, inner: Tensor, outer: Tensor | None) -> Tensor:
    return linear(x, inner) if outer is None else _apply_basis(x, inner.t(), outer.t())
