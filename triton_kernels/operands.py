"""The operands of the ops, shared by the layers and both backends. Imports no Triton."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class SliceLayout(NamedTuple):
    """The output slices of a layer that have an adapter: adapter i acts on slice ``first_slice + i·slice_step``.

    A group of layers is folded as one concatenated layer, in which this pattern occurs ``repeat_count`` times.
    """

    in_features: int
    width: int  # output features per slice
    slice_count: int
    adapter_count: int
    first_slice: int = 0
    slice_step: int = 1
    repeat_count: int = 1

    def get_adapted_columns(self, y: Tensor) -> tuple[Tensor, ...]:
        """Return one view ``[tokens, width]`` of ``y`` ``[tokens, out]`` for each adapter."""
        return y.chunk(self.slice_count, 1)[self.first_slice :: self.slice_step][: self.adapter_count]

    def get_adapted_rows(self, weight: Tensor) -> Tensor:
        """Return a view ``[repeats, adapters, width, in]`` of a group's contiguous ``weight`` ``[rows, in]``."""
        slices = weight.view(self.repeat_count, self.slice_count, self.width, self.in_features)
        if self.adapter_count == self.slice_count:
            return slices
        return slices[:, self.first_slice :: self.slice_step][:, : self.adapter_count]


class Bases(NamedTuple):
    """The frozen bases L and R. For a Kronecker basis, L is ``left_outer ⊗ left`` and R is ``right_outer ⊗ right``."""

    left: Tensor  # [in, columns]
    right: Tensor  # [width, columns]
    left_outer: Tensor | None = None
    right_outer: Tensor | None = None
    symmetric: bool = False  # L is R


class SRSAOperands(NamedTuple):
    """``ΔW_i = scale · down_iᵀ up_i + L diag(lam_i) Rᵀ``, ``[in, width]``, for each adapter i.

    The bases are in ``dtype`` and the parameters in any dtype; all are contiguous. Either term of ΔW may be absent.
    """

    lam: Tensor | None  # [repeats·adapters, columns]
    down: Tensor | None  # [repeats·adapters, rank, in]
    up: Tensor | None  # [repeats·adapters, rank, width]
    reflectors: Tensor | None  # [k, in], or in a group [repeats·adapters, k, in]
    bases: Bases | None
    layout: SliceLayout
    column_count: int  # of L and R; 0 without bases
    rank: int
    scale: float
    dtype: torch.dtype  # of the matmuls
    use_kernels: bool
    x: Tensor | None = None  # [tokens, in], in dtype; None for ops that only fold weights
    weight: Tensor | None = None  # [out, in]; without it, the direct plan returns only the adapter's output
    bias: Tensor | None = None
    dropout_mask: Tensor | None = None  # bool [tokens, columns + adapters·rank]; False drops a bottleneck element
    group_weights: Sequence[Tensor] = ()  # of a group's layers, each [out, in], all in one dtype

    def pack_slices(self) -> "SRSAOperands":
        """Return the operands of one layer that consists of the adapted slices only."""
        layout = self.layout
        count = layout.repeat_count * layout.adapter_count
        if layout.repeat_count == 1 and layout.slice_count == count:
            return self
        return self._replace(layout=SliceLayout(layout.in_features, layout.width, count, count))


# The gradients of lam, down and up.
ParameterGradients = tuple[Tensor | None, Tensor | None, Tensor | None]


# The odd multipliers of the hash that maps a token's seed and a feature's seed to dropout's decision.
HASH_MULTIPLIERS = 0x7FEB352D, 0x2C1B3C6D


class LowRank(NamedTuple):
    """A low-rank path ``t up``. ``down`` and ``up`` are contiguous and in the dtype of the products.

    For LoRA, ``t = dropout(x) downᵀ`` has ``rank`` columns, and ``up`` includes the scale.

    For ORFLEX, ``t = scales_c · R_c(dropout(x) downᵀ)`` for a token of branch c: 0 for text, 1 for image. The
    branches lie side by side in ``2·rank`` columns, and the half of a token's other branch is zero, so ``down`` and
    ``up`` must be finite. ``R_c`` is the identity, or bias, GELU and a second linear map.
    """

    down: Tensor  # [columns, in]
    up: Tensor  # [columns, out]
    scales: Tensor | None = None  # ORFLEX: fp32 [2]
    mlp: Tensor | None = None  # ORFLEX: [2·rank + 4, rank], both second matrices, first biases and second biases
    dropout_seeds: Tensor | None = None  # int32 [tokens + in]; None without dropout on x
    bottleneck_mask: Tensor | None = None  # LoRA: [tokens, columns], the factors of dropout on t
    dropout: float = 0.0  # the probability that belongs to dropout_seeds


class Bottleneck(NamedTuple):
    """The token side of a `LowRank` path."""

    t: Tensor  # [tokens, columns]
    z: Tensor | None = None  # [tokens, rank]: the input of ORFLEX's GELU


class Activation(NamedTuple):
    """``h = function(g + t_gate up_gate) ⊙ (u + t_up up_up)``. All tensors are contiguous.

    Where one layer gives gate and up, ``u`` is None, and ``g`` and ``up_gate`` hold gate's columns and then up's.
    """

    function: str
    g: Tensor  # [tokens, width]
    t_gate: Tensor | None = None  # None if the layer has no path
    up_gate: Tensor | None = None
    u: Tensor | None = None
    t_up: Tensor | None = None
    up_up: Tensor | None = None


class ActivationGradients(NamedTuple):
    """The result of the activation's backward. Sums over tokens that a backend leaves to the caller are None."""

    g: Tensor
    u: Tensor | None
    h: Tensor | None = None  # dropout(h), if the gradient of the down layer's ``down`` is needed and left to the caller
    up_gate: Tensor | None = None
    up_up: Tensor | None = None
    down: Tensor | None = None


@functools.cache
def get_dropout_constants(dropout: float) -> tuple[int, float]:
    """Return the int32 hash below which dropout zeroes an element, and the factor for the other elements."""
    return int(dropout * 2**32) - 2**31, 1 / (1 - dropout)
