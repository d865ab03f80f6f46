"""The direct plan with a dense basis: projects tokens to the bottleneck ``[x L, s·x A]`` and expands it into y."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import count_blocks, get_block_size, get_dot_precision, launch_kernel
from .operands import ParameterGradients, SliceLayout, SRSAOperands
from .tile_configs import cache_tile_config, select_matmul_tile
from .tiles import accumulate_matmul, apply_dropout_mask, get_block_offsets, load_tile, store_tile


@triton.jit
def _store_low_rank_tile(
    x_ptrs, offs_m, mask_m, factor_ptr, dropout_mask_ptr, low_rank_ptr, scale, block_r, first_column,
    K: tl.constexpr, RANK: tl.constexpr, COLUMN_COUNT: tl.constexpr, TOTAL_RANK: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Store one tile of ``s · x factorᵀ`` in the bottleneck's low-rank part, starting at ``first_column``."""
    offs_r = get_block_offsets(block_r, BLOCK_R)
    mask_r, offs_n = offs_r < RANK, first_column + offs_r
    acc = scale * accumulate_matmul(
        tl.zeros((BLOCK_M, BLOCK_R), tl.float32), x_ptrs, mask_m, 1, factor_ptr + offs_r * K, mask_r, 1,
        K, BLOCK_K, low_rank_ptr.dtype.element_ty, PRECISION,
    )  # fmt: skip
    acc = apply_dropout_mask(
        acc, dropout_mask_ptr, offs_m, mask_m, COLUMN_COUNT + offs_n, mask_r, COLUMN_COUNT + TOTAL_RANK
    )
    store_tile(low_rank_ptr, offs_m, mask_m, offs_n, mask_r, TOTAL_RANK, acc)


@triton.jit(do_not_specialize=["token_count"])
def project_kernel(
    x_ptr, left_ptr, down_ptr, dropout_mask_ptr, spectral_ptr, low_rank_ptr, scale, token_count, IN: tl.constexpr,
    COLUMN_COUNT: tl.constexpr, TOTAL_RANK: tl.constexpr, TASK_COUNT: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One tile of the bottleneck. Consecutive programs read the same tokens, which therefore hit the L2 cache."""
    task, offs_m = tl.program_id(0) % TASK_COUNT, get_block_offsets(tl.program_id(0) // TASK_COUNT, BLOCK_M)
    mask_m, x_ptrs = offs_m < token_count, x_ptr + offs_m * IN
    BASIS_TASKS: tl.constexpr = (COLUMN_COUNT + BLOCK_N - 1) // BLOCK_N
    if COLUMN_COUNT > 0:
        if task < BASIS_TASKS:
            offs_n = get_block_offsets(task, BLOCK_N)
            mask_n = offs_n < COLUMN_COUNT
            acc = accumulate_matmul(
                tl.zeros((BLOCK_M, BLOCK_N), tl.float32), x_ptrs, mask_m, 1, left_ptr + offs_n, mask_n, COLUMN_COUNT,
                IN, BLOCK_K, left_ptr.dtype.element_ty, PRECISION,
            )  # fmt: skip
            acc = apply_dropout_mask(acc, dropout_mask_ptr, offs_m, mask_m, offs_n, mask_n, COLUMN_COUNT + TOTAL_RANK)
            store_tile(spectral_ptr, offs_m, mask_m, offs_n, mask_n, COLUMN_COUNT, acc)
    if TOTAL_RANK > 0:
        if task >= BASIS_TASKS:
            _store_low_rank_tile(
                x_ptrs, offs_m, mask_m, down_ptr, dropout_mask_ptr, low_rank_ptr, scale, task - BASIS_TASKS, 0,
                IN, TOTAL_RANK, COLUMN_COUNT, TOTAL_RANK, PRECISION, BLOCK_M, BLOCK_R, BLOCK_K,
            )  # fmt: skip


@cache_tile_config
def _configure_launch(
    kernel: str, device: torch.device, dtype: torch.dtype, precision: str, m: int, n: int, k: int, rank: int | None
) -> tuple[int, int, int, dict[str, Any]]:
    """Return the block counts along m, n and ``rank``, and the constants, for a matmul ``[m, k] × [k, n]``."""
    tile = select_matmul_tile(kernel, device, dtype, precision, m * n, n, k)
    constants, block_r = {"PRECISION": precision, **tile.get_launch_constants()}, get_block_size(rank or 0, limit=32)
    if rank is not None:
        constants["BLOCK_R"] = block_r
    return count_blocks(m, tile.block_m), count_blocks(n, tile.block_n), count_blocks(rank or 0, block_r), constants


def project_tokens(p: SRSAOperands, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """See `Primitives.project_tokens`."""
    (token_count, in_features), column_count, total_rank = x.shape, p.column_count, p.layout.adapter_count * p.rank
    spectral = x.new_empty(token_count, column_count) if column_count else None
    low_rank = x.new_empty(token_count, total_rank) if total_rank else None
    blocks_m, blocks_n, blocks_r, constants = _configure_launch(
        "project", x.device, x.dtype, get_dot_precision(x.dtype), token_count, column_count, in_features, total_rank
    )
    launch_kernel(
        project_kernel, (blocks_m * (blocks_n + blocks_r),), x.device,
        x, p.bases and p.bases.left, p.down, p.dropout_mask, spectral, low_rank, p.scale, token_count,
        in_features, column_count, total_rank, blocks_n + blocks_r, **constants,
    )  # fmt: skip
    return spectral, low_rank


@triton.jit(do_not_specialize=["token_count"])
def expand_kernel(
    spectral_ptr, low_rank_ptr, lam_ptr, basis_ptr, factor_ptr, y_ptr, token_count,
    WIDTH: tl.constexpr, COLUMN_COUNT: tl.constexpr, RANK: tl.constexpr, ADAPTER_COUNT: tl.constexpr,
    SLICE_COUNT: tl.constexpr, FIRST_SLICE: tl.constexpr, SLICE_STEP: tl.constexpr, ACCUMULATE: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One tile of ``spectral diag(λ) basisᵀ + low_rank · factor``, summed in one accumulator and stored in y."""
    BLOCKS_N: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    DTYPE: tl.constexpr = y_ptr.dtype.element_ty
    offs_m = get_block_offsets(tl.program_id(0) // BLOCKS_N, BLOCK_M)
    offs_n = get_block_offsets(tl.program_id(0) % BLOCKS_N, BLOCK_N)
    mask_m, mask_n, adapter = offs_m < token_count, offs_n < WIDTH, tl.program_id(1).to(tl.int64)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    if COLUMN_COUNT > 0:
        if lam_ptr is not None:
            lam_ptr += adapter * COLUMN_COUNT
        acc = accumulate_matmul(
            acc, spectral_ptr + offs_m * COLUMN_COUNT, mask_m, 1, basis_ptr + offs_n * COLUMN_COUNT, mask_n, 1,
            COLUMN_COUNT, BLOCK_K, DTYPE, PRECISION, lam_ptr,
        )  # fmt: skip
    if RANK > 0:
        acc = accumulate_matmul(
            acc, low_rank_ptr + (offs_m * ADAPTER_COUNT + adapter) * RANK, mask_m, 1,
            factor_ptr + adapter * RANK * WIDTH + offs_n, mask_n, WIDTH, RANK, 16, DTYPE, PRECISION,
        )  # fmt: skip
    y_ptr += (FIRST_SLICE + adapter * SLICE_STEP) * WIDTH
    if ACCUMULATE:
        acc += load_tile(y_ptr, offs_m, mask_m, offs_n, mask_n, SLICE_COUNT * WIDTH).to(tl.float32)
    store_tile(y_ptr, offs_m, mask_m, offs_n, mask_n, SLICE_COUNT * WIDTH, acc)


def _launch_expand(y: Tensor, inputs: Any, layout: SliceLayout, column_count: int, rank: int, accumulate: bool) -> None:
    blocks_m, blocks_n, _, constants = _configure_launch(
        "expand", y.device, y.dtype, get_dot_precision(y.dtype), y.shape[0], layout.width, column_count, None
    )
    launch_kernel(
        expand_kernel, (blocks_m * blocks_n, layout.adapter_count), y.device,
        *inputs, y, y.shape[0], layout.width, column_count, rank,
        layout.adapter_count, layout.slice_count, layout.first_slice, layout.slice_step, accumulate, **constants,
    )  # fmt: skip


def expand_bottleneck(p: SRSAOperands, spectral: Tensor | None, low_rank: Tensor | None, y: Tensor) -> None:
    """See `Primitives.expand_bottleneck`."""
    inputs = spectral, low_rank, p.lam, p.bases and p.bases.right, p.up
    _launch_expand(y, inputs, p.layout, p.column_count, p.rank, accumulate=True)


def project_tokens_backward(p: SRSAOperands, dspectral: Tensor | None, dlow_rank: Tensor | None) -> Tensor:
    """`expand_kernel` with the input side's factors as one adapter of the total rank, and without λ."""
    assert p.x is not None
    dx, inputs = p.x.new_empty(p.x.shape), (dspectral, dlow_rank, None, p.bases and p.bases.left, p.down)
    layout = SliceLayout(in_features=0, width=p.layout.in_features, slice_count=1, adapter_count=1)
    _launch_expand(dx, inputs, layout, p.column_count, p.layout.adapter_count * p.rank, accumulate=False)
    return dx


@triton.jit(do_not_specialize=["token_count"])
def expand_backward_kernel(
    dy_ptr, spectral_ptr, lam_ptr, right_ptr, up_ptr, dropout_mask_ptr, dspectral_ptr, dlow_rank_ptr, partial_ptr,
    scale, token_count, WIDTH: tl.constexpr, COLUMN_COUNT: tl.constexpr, RANK: tl.constexpr,
    ADAPTER_COUNT: tl.constexpr, SLICE_COUNT: tl.constexpr, FIRST_SLICE: tl.constexpr, SLICE_STEP: tl.constexpr,
    TASK_COUNT: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One tile of the bottleneck's gradient, and its tokens' partial sum of ``dλ = Σ (x L) ⊙ (dy R)``."""
    task, block_m = tl.program_id(0) % TASK_COUNT, (tl.program_id(0) // TASK_COUNT).to(tl.int64)
    offs_m = get_block_offsets(block_m, BLOCK_M)
    mask_m, dy_ptrs = offs_m < token_count, dy_ptr + offs_m * (SLICE_COUNT * WIDTH) + FIRST_SLICE * WIDTH
    BASIS_TASKS: tl.constexpr = (COLUMN_COUNT + BLOCK_N - 1) // BLOCK_N
    TOTAL_RANK: tl.constexpr = ADAPTER_COUNT * RANK
    if COLUMN_COUNT > 0:
        if task < BASIS_TASKS:
            offs_n = get_block_offsets(task, BLOCK_N)
            mask_n, acc = offs_n < COLUMN_COUNT, tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for i in range(ADAPTER_COUNT):
                rotated = accumulate_matmul(
                    tl.zeros((BLOCK_M, BLOCK_N), tl.float32), dy_ptrs + i * (SLICE_STEP * WIDTH), mask_m, 1,
                    right_ptr + offs_n, mask_n, COLUMN_COUNT, WIDTH, BLOCK_K, right_ptr.dtype.element_ty, PRECISION,
                )  # fmt: skip
                terms = rotated * load_tile(spectral_ptr, offs_m, mask_m, offs_n, mask_n, COLUMN_COUNT).to(tl.float32)
                tl.store(partial_ptr + (block_m * ADAPTER_COUNT + i) * COLUMN_COUNT + offs_n, tl.sum(terms, 0), mask_n)
                acc += rotated * tl.load(lam_ptr + i * COLUMN_COUNT + offs_n, mask_n, other=0).to(tl.float32)[None, :]
            acc = apply_dropout_mask(acc, dropout_mask_ptr, offs_m, mask_m, offs_n, mask_n, COLUMN_COUNT + TOTAL_RANK)
            store_tile(dspectral_ptr, offs_m, mask_m, offs_n, mask_n, COLUMN_COUNT, acc)
    if RANK > 0:
        if task >= BASIS_TASKS:
            adapter = ((task - BASIS_TASKS) % ADAPTER_COUNT).to(tl.int64)
            _store_low_rank_tile(
                dy_ptrs + adapter * (SLICE_STEP * WIDTH), offs_m, mask_m, up_ptr + adapter * RANK * WIDTH,
                dropout_mask_ptr, dlow_rank_ptr, scale, (task - BASIS_TASKS) // ADAPTER_COUNT, adapter * RANK,
                WIDTH, RANK, COLUMN_COUNT, TOTAL_RANK, PRECISION, BLOCK_M, BLOCK_R, BLOCK_K,
            )  # fmt: skip


def expand_bottleneck_backward(p: SRSAOperands, dy: Tensor, spectral: Tensor | None) -> ParameterGradients:
    """See `Primitives.expand_bottleneck_backward`."""
    layout, token_count, width, column_count, rank = p.layout, dy.shape[0], p.layout.width, p.column_count, p.rank
    settings = "expand_backward", dy.device, dy.dtype, get_dot_precision(dy.dtype)
    blocks_m, blocks_n, blocks_r, constants = _configure_launch(*settings, token_count, column_count, width, rank)
    task_count = blocks_n + layout.adapter_count * blocks_r
    dspectral = dy.new_empty(token_count, column_count) if column_count else None
    dlow_rank = dy.new_empty(token_count, layout.adapter_count * rank) if rank else None
    partial = dy.new_empty(blocks_m, layout.adapter_count, column_count, dtype=torch.float32) if column_count else None
    launch_kernel(
        expand_backward_kernel, (blocks_m * task_count,), dy.device,
        dy, spectral, p.lam, p.bases and p.bases.right, p.up, p.dropout_mask, dspectral, dlow_rank, partial,
        p.scale, token_count, width, column_count, rank,
        layout.adapter_count, layout.slice_count, layout.first_slice, layout.slice_step, task_count, **constants,
    )  # fmt: skip
    return dspectral, dlow_rank, None if partial is None else partial[0] if blocks_m == 1 else partial.sum(0)
