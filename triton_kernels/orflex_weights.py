"""ORFLEX's weight preparation after the matmul with the bases: signs, reflections and the non-finite check.

With X the signed rows, the reflectors as the rows of V, and every sum in fp32::

    forward    Y  = X - P V      P from X Vᵀ and V Vᵀ, last reflection first
    backward   dX = dY - Q V     Q from dY Vᵀ and V Vᵀ, first reflection first
               dV = M V - Pᵀ dY - Qᵀ X, where M is the symmetric matrix with the lower triangle of Pᵀ Q

The first launch computes those dot products for chunks of the features, and the second sums the chunks in a fixed
order. ``x`` and ``dx`` are ``[2, layers · rank, in]``, as one batched matmul returns them; ``y`` and ``dy`` are
``[layers, 2, rank, in]``.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import count_blocks, launch_kernel
from .tile_configs import cache_tile_config, get_tile_config
from .tiles import get_block_offsets, load_tile, store_tile

# The size of the tile that holds V Vᵀ.
MAX_REFLECTIONS = 16


@triton.jit
def _zero_nonfinite(tile):
    """Return the tile in fp32 with NaN and infinity replaced by 0, and the number of replacements in each row."""
    tile = tile.to(tl.float32)
    is_nonfinite = (tile.to(tl.int32, bitcast=True) & 0x7F800000) == 0x7F800000
    return tl.where(is_nonfinite, 0.0, tile), tl.sum(is_nonfinite.to(tl.float32), 1)


@triton.jit
def _get_x_rows(offs_m, layer, layer_count, RANK: tl.constexpr):
    return (offs_m // RANK * layer_count + layer) * RANK + offs_m % RANK


@triton.jit
def _load_x(x_ptr, signs, offs_m, offs_n, layer, layer_count, IN: tl.constexpr, RANK: tl.constexpr):
    rows = _get_x_rows(offs_m, layer, layer_count, RANK)
    x, nonfinite_counts = _zero_nonfinite(load_tile(x_ptr, rows, offs_m < 2 * RANK, offs_n, offs_n < IN, IN))
    return x * signs[None, :], nonfinite_counts


@triton.jit
def _load_reflectors_and_signs(v_ptr, signs_ptr, offs_n, layer, IN: tl.constexpr, K: tl.constexpr):
    offs_k = tl.arange(0, 16)
    v = load_tile(v_ptr, layer * K + offs_k, offs_k < K, offs_n, offs_n < IN, IN).to(tl.float32)
    return v, tl.load(signs_ptr + layer * IN + offs_n, offs_n < IN, other=0).to(tl.float32)


@triton.jit(do_not_specialize=["layer_count"])
def orflex_dots_kernel(
    x_ptr, dy_ptr, v_ptr, signs_ptr, up_ptr, finite_up_ptr, dots_ptr, nonfinite_ptr, layer_count,
    IN: tl.constexpr, OUT: tl.constexpr, RANK: tl.constexpr, K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Partial sums of ``X Vᵀ``, ``dY Vᵀ`` and ``V Vᵀ`` over BLOCK_K features. The remaining chunks copy ``up``."""
    CHUNK_COUNT: tl.constexpr = (IN + BLOCK_K - 1) // BLOCK_K
    M: tl.constexpr = 2 * RANK
    chunk, offs_m, layer = tl.program_id(0), get_block_offsets(tl.program_id(1), BLOCK_M), tl.program_id(2).to(tl.int64)
    mask_m, offs_k, nonfinite_counts = offs_m < M, tl.arange(0, 16), tl.zeros((BLOCK_M,), tl.float32)
    if chunk < CHUNK_COUNT:
        x_dots, dy_dots = tl.zeros((BLOCK_M, 16), tl.float32), tl.zeros((BLOCK_M, 16), tl.float32)
        gram = tl.zeros((16, 16), tl.float32)
        for start in range(0, min(BLOCK_K, IN), BLOCK_N):
            offs_n = chunk * BLOCK_K + start + tl.arange(0, BLOCK_N)
            v, signs = _load_reflectors_and_signs(v_ptr, signs_ptr, offs_n, layer, IN, K)
            x, x_counts = _load_x(x_ptr, signs, offs_m, offs_n, layer, layer_count, IN, RANK)
            nonfinite_counts += x_counts
            x_dots = tl.dot(x, tl.trans(v), x_dots, input_precision="ieee")
            gram = tl.dot(v, tl.trans(v), gram, input_precision="ieee")
            if dy_ptr is not None:
                dy = load_tile(dy_ptr, layer * M + offs_m, mask_m, offs_n, offs_n < IN, IN).to(tl.float32)
                dy_dots = tl.dot(dy, tl.trans(v), dy_dots, input_precision="ieee")
        chunk_ptr = dots_ptr + (layer * CHUNK_COUNT + chunk) * ((2 * M + K) * K)
        store_tile(chunk_ptr, offs_m, mask_m, offs_k, offs_k < K, K, x_dots)
        store_tile(chunk_ptr, M + offs_m, mask_m, offs_k, offs_k < K, K, dy_dots)
        store_tile(chunk_ptr, 2 * M + offs_k, (offs_k < K) & (tl.program_id(1) == 0), offs_k, offs_k < K, K, gram)
    elif up_ptr is not None:
        for up_start in range(0, min(BLOCK_K, OUT), BLOCK_N):
            offs_o = (chunk - CHUNK_COUNT) * BLOCK_K + up_start + tl.arange(0, BLOCK_N)
            up, up_counts = _zero_nonfinite(load_tile(up_ptr, layer * M + offs_m, mask_m, offs_o, offs_o < OUT, OUT))
            store_tile(finite_up_ptr, layer * M + offs_m, mask_m, offs_o, offs_o < OUT, OUT, up)
            nonfinite_counts += up_counts
    if nonfinite_ptr is not None:
        tl.store(nonfinite_ptr + (layer * tl.num_programs(0) + chunk) * M + offs_m, nonfinite_counts, mask_m)


@triton.jit
def _sum_chunks(dots_ptr, offs_m, mask_m, CHUNK_COUNT: tl.constexpr, M: tl.constexpr, K: tl.constexpr):
    offs_k, total = tl.arange(0, 16), tl.zeros((offs_m.shape[0], 16), tl.float32)
    for chunk in range(CHUNK_COUNT):
        total += load_tile(dots_ptr + chunk * ((2 * M + K) * K), offs_m, mask_m, offs_k, offs_k < K, K)
    return total


@triton.jit
def _solve_coefficients(dots, gram, epsilon, K: tl.constexpr, REVERSE: tl.constexpr):
    """Return P or Q by substitution: each reflection updates a row's dot products with the remaining reflectors."""
    offs_k, coefficients = tl.arange(0, 16), tl.zeros(dots.shape, tl.float32)
    for step in range(K):
        is_current = offs_k == (K - 1 - step if REVERSE else step)
        gram_row = tl.sum(tl.where(is_current[:, None], gram, 0.0), 0)
        squared_norm = tl.sum(tl.where(is_current, gram_row, 0.0), 0) + epsilon
        coefficient = 2 * tl.sum(tl.where(is_current[None, :], dots, 0.0), 1) / squared_norm
        dots -= coefficient[:, None] * gram_row[None, :]
        coefficients = tl.where(is_current[None, :], coefficient[:, None], coefficients)
    return coefficients


@triton.jit(do_not_specialize=["layer_count"])
def orflex_reflect_kernel(
    x_ptr, dy_ptr, v_ptr, signs_ptr, dots_ptr, nonfinite_ptr, out_ptr, scales_ptr, dv_ptr, scale, epsilon, layer_count,
    IN: tl.constexpr, RANK: tl.constexpr, K: tl.constexpr, CHUNK_COUNT: tl.constexpr, TOTAL_CHUNK_COUNT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """BLOCK_N columns of Y, and each branch's scale. With ``dy_ptr``, BLOCK_N columns of dX and dV."""
    M: tl.constexpr = 2 * RANK
    offs_n, layer = get_block_offsets(tl.program_id(0), BLOCK_N), tl.program_id(1).to(tl.int64)
    mask_n, offs_k = offs_n < IN, tl.arange(0, 16)
    dots_ptr += layer * (CHUNK_COUNT * (2 * M + K) * K)
    v, signs = _load_reflectors_and_signs(v_ptr, signs_ptr, offs_n, layer, IN, K)
    gram = _sum_chunks(dots_ptr, 2 * M + offs_k, offs_k < K, CHUNK_COUNT, M, K)
    dv, pq = tl.zeros((16, BLOCK_N), tl.float32), tl.zeros((16, 16), tl.float32)
    for start in range(0, M, BLOCK_M):
        offs_m = start + tl.arange(0, BLOCK_M)
        mask_m = offs_m < M
        x, _ = _load_x(x_ptr, signs, offs_m, offs_n, layer, layer_count, IN, RANK)
        p = _solve_coefficients(_sum_chunks(dots_ptr, offs_m, mask_m, CHUNK_COUNT, M, K), gram, epsilon, K, True)
        if dy_ptr is None:
            y = x - tl.dot(p, v, input_precision="ieee")
            store_tile(out_ptr, layer * M + offs_m, mask_m, offs_n, mask_n, IN, y)
        else:
            dy = load_tile(dy_ptr, layer * M + offs_m, mask_m, offs_n, mask_n, IN).to(tl.float32)
            dy_dots = _sum_chunks(dots_ptr, M + offs_m, mask_m, CHUNK_COUNT, M, K)
            q = _solve_coefficients(dy_dots, gram, epsilon, K, False)
            dx = (dy - tl.dot(q, v, input_precision="ieee")) * signs[None, :]
            store_tile(out_ptr, _get_x_rows(offs_m, layer, layer_count, RANK), mask_m, offs_n, mask_n, IN, dx)
            dv = tl.dot(tl.trans(q), x, tl.dot(tl.trans(p), dy, dv, input_precision="ieee"), input_precision="ieee")
            pq = tl.dot(tl.trans(p), q, pq, input_precision="ieee")
    if dy_ptr is not None:
        m = tl.where(offs_k[:, None] >= offs_k[None, :], pq, tl.trans(pq))
        dv = tl.dot(m, v, input_precision="ieee") - dv
        store_tile(dv_ptr, layer * K + offs_k, offs_k < K, offs_n, mask_n, IN, dv)
    elif tl.program_id(0) == 0:
        branch, nonfinite_counts = tl.arange(0, 2), tl.zeros((2, BLOCK_M), tl.float32)
        for chunk in range(TOTAL_CHUNK_COUNT):
            for rank_start in range(0, RANK, BLOCK_M):
                rows, offs_r = (layer * TOTAL_CHUNK_COUNT + chunk) * 2 + branch, rank_start + tl.arange(0, BLOCK_M)
                nonfinite_counts += load_tile(nonfinite_ptr, rows, branch < 2, offs_r, offs_r < RANK, RANK)
        tl.store(scales_ptr + 2 * layer + branch, tl.where(tl.sum(nonfinite_counts, 1) > 0, float("nan"), scale))


@cache_tile_config
def _configure_launches(device: torch.device, in_features: int, out_features: int, rank: int) -> tuple[Any, ...]:
    """Return the chunk counts without and with ``up``, both kernels' block counts, and both kernels' constants."""
    dots, reflect = (get_tile_config(kernel, "default", device) for kernel in ("orflex_dots", "orflex_reflect"))
    chunk_count = count_blocks(in_features, dots.block_k)
    chunk_counts = chunk_count, chunk_count + count_blocks(out_features, dots.block_k)
    reflect_constants = {"BLOCK_M": reflect.block_m, "BLOCK_N": reflect.block_n, **reflect.get_launch_options()}
    block_counts = count_blocks(2 * rank, dots.block_m), count_blocks(in_features, reflect.block_n)
    return chunk_counts, *block_counts, dots.get_launch_constants(), reflect_constants


def reflect_weights(
    x: Tensor, dy: Tensor | None, v: Tensor, signs: Tensor, up: Tensor | None, scale: float, epsilon: float
) -> list[Any]:
    """Run the forward if ``dy`` is None, and the backward otherwise.

    Args:
        x: ``[2, layers · rank, in]``.
        dy: In the backward, the gradient of y, ``[layers, 2, rank, in]``.
        v: The reflectors, ``[layers, k, in]``, with k at most `MAX_REFLECTIONS`.
        signs: ``[layers, in]``.
        up: In the forward, ``[layers, 2, rank, out]``.
        scale: The scale of a branch whose ``x`` and ``up`` are finite. Any other branch gets NaN.
        epsilon: Added to the squared norm of each reflector.

    Returns:
        In the forward: y, ``up`` with non-finite values replaced by 0, and the fp32 scales ``[layers, 2]``.
        In the backward: dx, and dv in fp32.
    """
    (layer_count, k, in_features), rank = v.shape, x.shape[1] // v.shape[0]
    out_features = 0 if up is None else up.shape[3]
    chunk_counts, blocks_m, blocks_n, dots_constants, reflect_constants = _configure_launches(
        x.device, in_features, out_features, rank
    )
    dots = x.new_empty(layer_count, chunk_counts[0], 4 * rank + k, k, dtype=torch.float32)
    finite_up = nonfinite_counts = scales = dv = None
    if up is None:
        out, dv = x.new_empty(x.shape), dots.new_empty(v.shape)
    else:
        out, finite_up = x.new_empty(layer_count, 2, rank, in_features), up.new_empty(up.shape)
        nonfinite_counts = dots.new_empty(layer_count, chunk_counts[1], 2 * rank)
        scales = dots.new_empty(layer_count, 2)
    launch_kernel(
        orflex_dots_kernel, (chunk_counts[1], blocks_m, layer_count), x.device, x, dy, v, signs, up, finite_up, dots,
        nonfinite_counts, layer_count, in_features, out_features, rank, k, **dots_constants,
    )  # fmt: skip
    launch_kernel(
        orflex_reflect_kernel, (blocks_n, layer_count), x.device, x, dy, v, signs, dots, nonfinite_counts, out, scales,
        dv, scale, epsilon, layer_count, in_features, rank, k, *chunk_counts, **reflect_constants,
    )  # fmt: skip
    return [out, dv] if up is None else [out, finite_up, scales]
