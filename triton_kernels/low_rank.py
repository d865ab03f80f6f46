"""Device functions that the kernels of the low-rank paths share."""

import triton
import triton.language as tl

from .operands import HASH_MULTIPLIERS
from .tiles import dot, load_tile

_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, HASH_MULTIPLIERS)


@triton.jit
def apply_input_dropout(tile, seeds_ptr, threshold, gain, tokens, offs_m, mask_m, offs_n, mask_n):
    """Zero the elements whose hash is below ``threshold`` and multiply the others by ``gain``, if there are seeds."""
    if seeds_ptr is not None:
        row_seeds = tl.load(seeds_ptr + offs_m, mask_m, other=0)
        column_seeds = tl.load(seeds_ptr + tokens + offs_n, mask_n, other=0)
        bits = tl.mul(row_seeds[:, None] ^ column_seeds[None, :], _FIRST_MULTIPLIER, sanitize_overflow=False)
        bits = tl.mul(bits ^ (bits >> 16), _SECOND_MULTIPLIER, sanitize_overflow=False)
        tile = tl.where(bits >= threshold, tile.to(tl.float32) * gain, 0.0).to(tile.dtype)
    return tile


@triton.jit
def compute_gelu_gate(z):
    """Return ``Φ(z)`` and its derivative, where ``gelu(z) = z Φ(z)``."""
    return 0.5 + 0.5 * tl.erf(z * 0.7071067811865476), tl.exp(-0.5 * z * z) * 0.3989422804014327


@triton.jit
def up_project_tile(
    acc, t_ptr, weight_ptr, offs_m, mask_m, offs_n, mask_n,
    COLUMNS: tl.constexpr, ROW_STRIDE: tl.constexpr, PRECISION: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Return ``acc`` plus a tile of ``t weight``, for t of ``[tokens, COLUMNS]``."""
    for start in range(0, COLUMNS, BLOCK_K):
        offs_k = start + tl.arange(0, BLOCK_K)
        mask_k = offs_k < COLUMNS
        t = load_tile(t_ptr, offs_m, mask_m, offs_k, mask_k, COLUMNS)
        acc = dot(t, load_tile(weight_ptr, offs_k, mask_k, offs_n, mask_n, ROW_STRIDE), acc, PRECISION)
    return acc


@triton.jit
def add_outer_products(acc, t_ptr, tile, offs_m, mask_m, COLUMNS: tl.constexpr, PRECISION: tl.constexpr):
    """Return ``acc + tᵀ tile`` over the tokens ``offs_m``. ``acc`` has a row for each of t's columns, padded."""
    offs_k = tl.arange(0, acc.shape[0])
    t = load_tile(t_ptr, offs_m, mask_m, offs_k, offs_k < COLUMNS, COLUMNS)
    return dot(tl.trans(t), tile.to(t.dtype), acc, PRECISION)


@triton.jit
def select_pointer(ptrs, index):
    """Return ``ptrs[index]`` for an index that is known only at run time."""
    ptr = ptrs[0]
    for i in tl.static_range(1, len(ptrs)):
        ptr = tl.where(index == i, ptrs[i], ptr)
    return ptr
