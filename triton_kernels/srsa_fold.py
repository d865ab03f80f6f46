"""The folded plan with a dense basis: adds ΔW to the weights, and computes the parameters' gradients from G."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import count_blocks, get_block_size, get_dot_precision, launch_kernel
from .operands import ParameterGradients, SRSAOperands
from .tile_configs import cache_tile_config, select_matmul_tile
from .tiles import accumulate_matmul, get_block_offsets, load_tile, store_tile

TRITON_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
# A fold kernel, the first two axes of its grid, and the constants that are specific to it.
FoldLaunch = tuple[Any, tuple[int, int], dict[str, Any]]


@triton.jit
def get_slice_adapter(slice_index, ADAPTER_COUNT, SLICE_COUNT, FIRST_SLICE, SLICE_STEP):
    """Return the index of a slice's adapter, and whether the slice has one."""
    distance = slice_index % SLICE_COUNT - FIRST_SLICE
    adapter = slice_index // SLICE_COUNT * ADAPTER_COUNT + distance // SLICE_STEP
    is_adapted = (distance >= 0) & (distance % SLICE_STEP == 0) & (distance < ADAPTER_COUNT * SLICE_STEP)
    return adapter.to(tl.int64), is_adapted


@triton.jit
def _get_slice_weight_ptr(slice_index, weight_ptrs, SLICE_ENDS: tl.constexpr, SLICE_SIZE: tl.constexpr):
    """Return the address of a slice's weights, where layer i holds the slices before ``SLICE_ENDS[i]``.

    The addresses are kernel arguments: a table in device memory would need a copy, and could become stale.
    """
    weight_ptr, first_slice = weight_ptrs[0], slice_index * 0
    for i in tl.static_range(1, len(weight_ptrs)):
        weight_ptr = tl.where(slice_index >= SLICE_ENDS[i - 1], weight_ptrs[i], weight_ptr)
        first_slice = tl.where(slice_index >= SLICE_ENDS[i - 1], SLICE_ENDS[i - 1], first_slice)
    return weight_ptr + (slice_index - first_slice).to(tl.int64) * SLICE_SIZE


@triton.jit
def store_folded_tile(
    acc, offs_m, mask_m, offs_n, mask_n, slice_index, adapter, is_adapted,
    weight_ptrs, down_ptr, up_ptr, out_ptr, scale, SLICE_ENDS: tl.constexpr,
    IN: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Add the low-rank term and the base weight to the fp32 tile ``acc`` of ΔWᵀ, round once, and store it."""
    if RANK > 0:
        acc = accumulate_matmul(
            acc, up_ptr + adapter * RANK * WIDTH + offs_m, mask_m & is_adapted, WIDTH,
            down_ptr + adapter * RANK * IN + offs_n, mask_n & is_adapted, IN, RANK, 16, DTYPE, PRECISION, None, scale,
        )  # fmt: skip
    if weight_ptrs is not None:
        weight_ptr = _get_slice_weight_ptr(slice_index, weight_ptrs, SLICE_ENDS, WIDTH * IN)
        acc += load_tile(weight_ptr, offs_m, mask_m, offs_n, mask_n, IN).to(tl.float32)
    store_tile(out_ptr, slice_index * WIDTH + offs_m, mask_m, offs_n, mask_n, IN, acc)


@triton.jit
def fold_kernel(
    weight_ptrs, lam_ptr, down_ptr, up_ptr, left_ptr, right_ptr, out_ptr, scale, SLICE_ENDS: tl.constexpr,
    RANK: tl.constexpr, ADAPTER_COUNT: tl.constexpr, SLICE_COUNT: tl.constexpr, FIRST_SLICE: tl.constexpr,
    SLICE_STEP: tl.constexpr, PRECISION: tl.constexpr, IN: tl.constexpr, WIDTH: tl.constexpr,
    COLUMN_COUNT: tl.constexpr, SYMMETRIC: tl.constexpr, DTYPE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One tile of ``W0 + R diag(λ) Lᵀ + s·BᵀAᵀ``. If L is R, a tile above the diagonal also stores its transpose."""
    block_m, block_n, slice_index = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if SYMMETRIC:
        if block_n < block_m:
            return
    adapter, is_adapted = get_slice_adapter(slice_index, ADAPTER_COUNT, SLICE_COUNT, FIRST_SLICE, SLICE_STEP)
    offs_m, offs_n = get_block_offsets(block_m, BLOCK_M), get_block_offsets(block_n, BLOCK_N)
    mask_m, mask_n = offs_m < WIDTH, offs_n < IN
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    if COLUMN_COUNT > 0:
        if is_adapted:
            acc = accumulate_matmul(
                acc, right_ptr + offs_m * COLUMN_COUNT, mask_m, 1, left_ptr + offs_n * COLUMN_COUNT, mask_n, 1,
                COLUMN_COUNT, BLOCK_K, DTYPE, PRECISION, lam_ptr + adapter * COLUMN_COUNT,
            )  # fmt: skip
    store_folded_tile(
        acc, offs_m, mask_m, offs_n, mask_n, slice_index, adapter, is_adapted,
        weight_ptrs, down_ptr, up_ptr, out_ptr, scale, SLICE_ENDS, IN, WIDTH, RANK, DTYPE, PRECISION,
    )  # fmt: skip
    if SYMMETRIC:
        if block_n > block_m:
            store_folded_tile(
                tl.trans(acc), offs_n, mask_n, offs_m, mask_m, slice_index, adapter, is_adapted,
                weight_ptrs, down_ptr, up_ptr, out_ptr, scale, SLICE_ENDS, IN, WIDTH, RANK, DTYPE, PRECISION,
            )  # fmt: skip


@cache_tile_config
def _configure_fold(
    device: torch.device, dtype: torch.dtype, precision: str, row_count: int, downcasts_weights: bool, *sizes: Any
) -> FoldLaunch:
    in_features, width, column_count, symmetric = sizes
    # The large tile has too few registers for fp32 weights with 16-bit matmuls, as under autocast.
    output_size = 0 if downcasts_weights else row_count * in_features // (2 if symmetric else 1)
    tile = select_matmul_tile("fold", device, dtype, precision, output_size, in_features, width)
    constants = {"IN": in_features, "WIDTH": width, "COLUMN_COUNT": column_count, "DTYPE": TRITON_DTYPES[dtype]}
    constants |= {"SYMMETRIC": symmetric and tile.block_m == tile.block_n, **tile.get_launch_constants()}
    return fold_kernel, (count_blocks(width, tile.block_m), count_blocks(in_features, tile.block_n)), constants


@functools.cache
def _get_slice_ends(weight_sizes: tuple[int, ...], slice_size: int) -> tuple[int, ...]:
    return tuple(total // slice_size for total in itertools.accumulate(weight_sizes))


def fold_weights(
    p: SRSAOperands, weights: Sequence[Tensor], configure: Callable[..., FoldLaunch] = _configure_fold
) -> Tensor:
    """See `Primitives.fold_weights`. ``configure`` selects the kernel, and is cached for each shape."""
    layout, dtype, precision = p.layout, p.dtype, get_dot_precision(p.dtype)
    parameter: Any = p.down if p.lam is None else p.lam
    slice_count = layout.repeat_count * layout.slice_count
    out = parameter.new_empty(slice_count * layout.width, layout.in_features, dtype=dtype if weights else torch.float32)
    bases: Any = (None, None) if p.bases is None else p.bases[: 2 if p.bases.left_outer is None else 4]
    sizes: Any = layout.in_features, layout.width, p.column_count, p.bases is not None and p.bases.symmetric
    if len(bases) == 4:
        sizes = map(Tensor.size, bases)
    downcasts_weights = bool(weights) and weights[0].itemsize > dtype.itemsize
    kernel, grid, constants = configure(out.device, dtype, precision, out.shape[0], downcasts_weights, *sizes)
    launch_kernel(
        kernel, (*grid, slice_count), out.device,
        tuple(map(Tensor.contiguous, weights)) or None, p.lam, p.down, p.up, *bases, out, p.scale,
        _get_slice_ends(tuple(map(Tensor.numel, weights)), layout.width * layout.in_features), p.rank,
        layout.adapter_count, layout.slice_count, layout.first_slice, layout.slice_step, precision, **constants,
    )  # fmt: skip
    return out


@triton.jit
def _store_factor_gradient_tile(
    g_ptr, other_factor_ptr, grad_ptr, scale, block_m, block_r,
    M: tl.constexpr, G_STRIDE_M: tl.constexpr, K: tl.constexpr, G_STRIDE_K: tl.constexpr, RANK: tl.constexpr,
    DTYPE: tl.constexpr, PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One tile of a low-rank factor's gradient ``[RANK, M]``: G or Gᵀ times the other factor ``[RANK, K]``."""
    offs_m, offs_r = get_block_offsets(block_m, BLOCK_M), get_block_offsets(block_r, BLOCK_R)
    mask_m, mask_r = offs_m < M, offs_r < RANK
    acc = accumulate_matmul(
        tl.zeros((BLOCK_M, BLOCK_R), tl.float32), g_ptr + offs_m * G_STRIDE_M, mask_m, G_STRIDE_K,
        other_factor_ptr + offs_r * K, mask_r, 1, K, BLOCK_K, DTYPE, PRECISION,
    )  # fmt: skip
    store_tile(grad_ptr, offs_r, mask_r, offs_m, mask_m, M, tl.trans(acc * scale))


@triton.jit
def unfold_kernel(
    g_ptr, down_ptr, up_ptr, left_ptr, right_ptr, partial_ptr, ddown_ptr, dup_ptr, scale, IN: tl.constexpr,
    WIDTH: tl.constexpr, COLUMN_COUNT: tl.constexpr, RANK: tl.constexpr, ADAPTER_COUNT: tl.constexpr,
    DTYPE: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """``dB = s·AᵀGᵀ``, ``dA = s·BG`` and partial sums of ``dλ = diag(RᵀGL)``, in this order along grid axis 1."""
    block_m, task, adapter = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    g_ptr += adapter * WIDTH * IN
    RANK_BLOCKS: tl.constexpr = (RANK + BLOCK_R - 1) // BLOCK_R
    if RANK > 0:
        if task < RANK_BLOCKS:
            if block_m * BLOCK_M < WIDTH:
                _store_factor_gradient_tile(
                    g_ptr, down_ptr + adapter * RANK * IN, dup_ptr + adapter * RANK * WIDTH, scale, block_m, task,
                    WIDTH, IN, IN, 1, RANK, DTYPE, PRECISION, BLOCK_M, BLOCK_R, BLOCK_K,
                )  # fmt: skip
        elif (task < 2 * RANK_BLOCKS) & (block_m * BLOCK_M < IN):
            _store_factor_gradient_tile(
                g_ptr, up_ptr + adapter * RANK * WIDTH, ddown_ptr + adapter * RANK * IN, scale, block_m,
                task - RANK_BLOCKS, IN, 1, WIDTH, IN, RANK, DTYPE, PRECISION, BLOCK_M, BLOCK_R, BLOCK_K,
            )  # fmt: skip
    if COLUMN_COUNT > 0:
        if (task >= 2 * RANK_BLOCKS) & (block_m * BLOCK_M < WIDTH):
            offs_m, offs_n = get_block_offsets(block_m, BLOCK_M), get_block_offsets(task - 2 * RANK_BLOCKS, BLOCK_N)
            mask_m, mask_n = offs_m < WIDTH, offs_n < COLUMN_COUNT
            acc = accumulate_matmul(
                tl.zeros((BLOCK_M, BLOCK_N), tl.float32), g_ptr + offs_m * IN, mask_m, 1,
                left_ptr + offs_n, mask_n, COLUMN_COUNT, IN, BLOCK_K, DTYPE, PRECISION,
            )  # fmt: skip
            acc *= load_tile(right_ptr, offs_m, mask_m, offs_n, mask_n, COLUMN_COUNT).to(tl.float32)
            tl.store(partial_ptr + (block_m * ADAPTER_COUNT + adapter) * COLUMN_COUNT + offs_n, tl.sum(acc, 0), mask_n)


@cache_tile_config
def _configure_unfold(
    device: torch.device, gradient_dtype: torch.dtype, dtype: torch.dtype, precision: str, *sizes: int
) -> tuple[int, tuple[int, int, int], dict[str, Any]]:
    """Return the number of partial sums of dλ, the grid and the constants."""
    in_features, width, column_count, rank, adapter_count = sizes
    output_size = adapter_count * width * column_count
    tile = select_matmul_tile("unfold", device, gradient_dtype, precision, output_size, in_features, width)
    block_r = get_block_size(rank, limit=32)
    task_count = 2 * count_blocks(rank, block_r) + count_blocks(column_count, tile.block_n)
    # An fp16 G would overflow under loss scaling. TF32 has the precision of fp16 and the range of fp32.
    dot_dtype = tl.float32 if dtype is torch.float16 else TRITON_DTYPES[dtype]
    constants = {"DTYPE": dot_dtype, "PRECISION": precision, "BLOCK_R": block_r, **tile.get_launch_constants()}
    grid = count_blocks(max(width, in_features), tile.block_m), task_count, adapter_count
    return count_blocks(width, tile.block_m), grid, constants


def unfold_gradient(p: SRSAOperands, gradient: Tensor) -> ParameterGradients:
    """See `Primitives.unfold_gradient`."""
    layout, rank, device, count = p.layout, p.rank, gradient.device, p.layout.adapter_count
    sizes = layout.in_features, layout.width, p.column_count, rank, count
    sum_count, grid, constants = _configure_unfold(device, gradient.dtype, p.dtype, get_dot_precision(p.dtype), *sizes)
    partial = gradient.new_empty(sum_count, count, p.column_count, dtype=torch.float32) if p.column_count else None
    ddown = gradient.new_empty(count, rank, layout.in_features, dtype=torch.float32) if rank else None
    dup = gradient.new_empty(count, rank, layout.width, dtype=torch.float32) if rank else None
    tensors = gradient, p.down, p.up, *(p.bases or (None, None))[:2], partial, ddown, dup
    launch_kernel(unfold_kernel, grid, device, *tensors, p.scale, *sizes, **constants)
    return None if partial is None else partial.sum(0), ddown, dup
