"""SRSA's ops: the plans of `plan.py` for ``x (W0 + H* ΔW) + b``, written once over a backend's primitives."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from fused_peft.ops.dense import cast, compute_base_gradients, get_accumulation_dtype, sum_outer_products
from fused_peft.ops.householder.op import reflect_backward, reflect_forward
from fused_peft.ops.op import Gradients, Op
from fused_peft.ops.srsa import torch_backend
from fused_peft.triton_kernels.operands import ParameterGradients, SRSAOperands

Saved = Sequence[Tensor]
NeedsGrad = Collection[str]


class Primitives(NamedTuple):
    """The functions that a backend supplies. Activations are contiguous.

    The bottleneck is ``spectral = x L`` ``[tokens, columns]`` and ``low_rank = scale · x downᵀ``
    ``[tokens, adapters·rank]``. Either may be None.
    """

    # The concatenated weights plus ΔWᵀ, rounded once. Without weights, ΔWᵀ of packed slices in fp32.
    fold_weights: Callable[[SRSAOperands, Sequence[Tensor]], Tensor]
    # The parameters' gradients from G, the gradient of ΔWᵀ of packed slices.
    unfold_gradient: Callable[[SRSAOperands, Tensor], ParameterGradients]
    # The parameters' gradients from x and dy. Those of down and up may be None; the caller then computes them.
    stream_gradients: Callable[[SRSAOperands, Tensor, Tensor], ParameterGradients]
    # The bottleneck from x.
    project_tokens: Callable[[SRSAOperands, Tensor], tuple[Tensor | None, Tensor | None]]
    # Adds the bottleneck's contribution to y in place.
    expand_bottleneck: Callable[[SRSAOperands, Tensor | None, Tensor | None, Tensor], None]
    # The gradients of x L, x downᵀ and lam from dy and spectral.
    expand_bottleneck_backward: Callable[[SRSAOperands, Tensor, Tensor | None], ParameterGradients]
    # The gradient of x from those of x L and x downᵀ.
    project_tokens_backward: Callable[[SRSAOperands, Tensor | None, Tensor | None], Tensor]


@functools.cache
def _load_primitives(use_kernels: bool, is_kronecker: bool) -> Primitives:
    fallback = Primitives(*(getattr(torch_backend, name) for name in Primitives._fields))
    if not use_kernels:
        return fallback
    from fused_peft.triton_kernels import srsa_direct, srsa_fold, srsa_kronecker

    if is_kronecker:  # applying it to the tokens or to G is a batch of small GEMMs, which cuBLAS runs well
        return fallback._replace(
            fold_weights=srsa_kronecker.fold_weights,
            stream_gradients=lambda *args: srsa_kronecker.stream_gradients(*args) or fallback.stream_gradients(*args),
        )
    direct = (getattr(srsa_direct, name) for name in Primitives._fields[3:])
    return Primitives(srsa_fold.fold_weights, srsa_fold.unfold_gradient, fallback.stream_gradients, *direct)


def _get_primitives(p: SRSAOperands) -> Primitives:
    return _load_primitives(p.use_kernels, p.bases is not None and p.bases.left_outer is not None)


def _fold_forward(p: SRSAOperands) -> list[Tensor]:
    weights, fold_weights = p.group_weights if p.weight is None else [p.weight], _get_primitives(p).fold_weights
    if p.reflectors is None and weights:
        return [fold_weights(p, weights)]
    delta = fold_weights(p.pack_slices(), ())
    if p.reflectors is not None:
        rows = _split_by_chain(p.reflectors, delta)
        delta = reflect_forward(p.reflectors, rows, transpose=True, use_kernels=p.use_kernels).view(delta.shape)
    return [torch_backend.add_delta(p, weights, delta) if weights else delta]


def _split_by_chain(reflectors: Tensor, rows: Tensor) -> Tensor:
    """View ``rows`` with a batch axis if ``reflectors`` has one."""
    return rows.view(*reflectors.shape[:-2], -1, reflectors.shape[-1])


def _fold_backward(gradient: Tensor, p: SRSAOperands, saved: Saved = (), needs_grad: NeedsGrad = ()) -> Gradients:
    """``gradient`` is that of the folded weights, or of their adapted rows only."""
    gradient, layout = gradient.contiguous(), p.layout
    if gradient.shape[0] > layout.repeat_count * layout.adapter_count * layout.width:
        gradient = layout.get_adapted_rows(gradient).reshape(-1, layout.in_features).contiguous()
    p, primitives, dreflectors = p.pack_slices(), _get_primitives(p), None
    if p.reflectors is not None:
        delta = _split_by_chain(p.reflectors, primitives.fold_weights(p, ()))
        gradient = cast(gradient, delta.dtype).view(delta.shape)
        dreflectors, gradient = reflect_backward(
            p.reflectors, delta, gradient, transpose=True, use_kernels=p.use_kernels
        )
    dlam, ddown, dup = primitives.unfold_gradient(p, gradient.contiguous())
    return {"reflectors": dreflectors, "lam": dlam, "down": ddown, "up": dup}


def _allocate_folded_weights(p: Any) -> list[Tensor]:
    layout, parameter = p.layout, p.down if p.lam is None else p.lam
    count = layout.repeat_count * (layout.slice_count if p.group_weights else layout.adapter_count)
    dtype = p.dtype if p.group_weights else get_accumulation_dtype(p.dtype)
    return [parameter.new_empty(count * layout.width, layout.in_features, dtype=dtype)]


def _create_grad_proxy(p: Any) -> list[Tensor]:
    layout, zero = p.layout, (p.down if p.lam is None else p.lam).new_zeros((), dtype=torch.float32)
    return [zero.expand(layout.repeat_count * layout.slice_count * layout.width, layout.in_features)]


def _refolded_forward(p: Any) -> list[Tensor]:
    return [linear(p.x, _fold_forward(p)[0], p.bias)]


def _refolded_backward(dy: Tensor, p: Any, saved: Saved, needs_grad: NeedsGrad, streamed: bool = False) -> Gradients:
    x, dy = p.x.contiguous(), dy.contiguous()
    grads = {"x": dy @ _fold_forward(p)[0] if "x" in needs_grad else None, **compute_base_gradients(x, dy, needs_grad)}
    if {"reflectors", "lam", "down", "up"}.isdisjoint(needs_grad):
        return grads
    if streamed:
        dlam, ddown, dup = _get_primitives(p).stream_gradients(p, x, dy)
        if ddown is None and p.rank:
            ddown, dup = torch_backend.stream_low_rank_gradients(p, x, dy)
        return {**grads, "lam": dlam, "down": ddown, "up": dup}
    if p.layout.adapter_count == p.layout.slice_count:
        return {**grads, **_fold_backward(sum_outer_products(dy, x), p)}
    gradient = torch.cat([sum_outer_products(dy_slice, x) for dy_slice in p.layout.get_adapted_columns(dy)])
    return {**grads, **_fold_backward(gradient, p)}


def _allocate_output(p: Any) -> list[Tensor]:
    return [p.x.new_empty(p.x.shape[0], p.layout.slice_count * p.layout.width)]


def _reflect_tokens(p: Any) -> Tensor:
    if p.reflectors is None:
        return p.x.contiguous()
    return reflect_forward(p.reflectors, p.x, transpose=False, use_kernels=p.use_kernels)


def _direct_forward(p: Any) -> list[Tensor]:
    primitives = _get_primitives(p)
    spectral, low_rank = primitives.project_tokens(p, _reflect_tokens(p))
    out_features = p.layout.slice_count * p.layout.width
    y = p.x.new_zeros(p.x.shape[0], out_features) if p.weight is None else linear(p.x, p.weight, p.bias)
    primitives.expand_bottleneck(p, spectral, low_rank, y)
    return [tensor for tensor in (y, spectral, low_rank) if tensor is not None]


def _direct_backward(dy: Tensor, p: Any, saved: Saved, needs_grad: NeedsGrad) -> Gradients:
    dy, primitives, spectral = dy.contiguous(), _get_primitives(p), saved[0] if p.column_count else None
    grads = compute_base_gradients(p.x, dy, needs_grad)
    dspectral, dlow_rank, grads["lam"] = primitives.expand_bottleneck_backward(p, dy, spectral)
    if dlow_rank is not None:
        grads["down"], grads["up"] = torch_backend.compute_factor_gradients(
            p, _reflect_tokens(p), dy, saved[-1], dlow_rank
        )
    if "x" in needs_grad or "reflectors" in needs_grad:
        dx = primitives.project_tokens_backward(p, dspectral, dlow_rank)
        if p.reflectors is not None:
            grads["reflectors"], dx = reflect_backward(
                p.reflectors, p.x, dx, transpose=False, use_kernels=p.use_kernels
            )
        grads["x"] = dx.addmm_(dy, p.weight) if p.weight is not None and "x" in needs_grad else dx
    return grads


def _allocate_direct_outputs(p: Any) -> list[Tensor]:
    widths = p.layout.slice_count * p.layout.width, p.column_count, p.layout.adapter_count * p.rank
    return [p.x.new_empty(p.x.shape[0], width) for width in widths if width]


# A group's folded weights, concatenated. Without weights, (H* ΔW)ᵀ of the adapted rows, in fp32 or fp64.
FOLD = Op("srsa_fold", SRSAOperands, _fold_forward, _fold_backward, _allocate_folded_weights)
# One fp32 zero, broadcast to the shape of those weights, with FOLD's backward: see `ops.linear`.
GRAD_PROXY = Op("srsa_grad_proxy", SRSAOperands, _create_grad_proxy, _fold_backward, _create_grad_proxy)
REFOLDED = Op("srsa_refolded", SRSAOperands, _refolded_forward, _refolded_backward, _allocate_output)
_streamed_backward = functools.partial(_refolded_backward, streamed=True)
STREAMED = Op("srsa_streamed", SRSAOperands, _refolded_forward, _streamed_backward, _allocate_output)
DIRECT = Op("srsa_direct", SRSAOperands, _direct_forward, _direct_backward, _allocate_direct_outputs)
