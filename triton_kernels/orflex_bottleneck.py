"""The bottleneck of the low-rank paths. The primitives' contracts are in `fused_peft.ops.low_rank.torch_backend`.

A program computes one branch of one path for a block of tokens; LoRA is a path with a single branch. It reads only
the rows of its own modality, and none if its block has none, so nothing is gathered and the host never reads the
mask. The programs of one block are adjacent in the grid, so paths that share x fetch it from device memory once.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import count_blocks, get_block_size, get_dot_precision, launch_kernel
from .low_rank import (
    add_outer_products,
    apply_input_dropout,
    compute_gelu_gate,
    select_pointer,
    up_project_tile,
)
from .operands import Bottleneck, LowRank, get_dropout_constants
from .tile_configs import cache_tile_config, get_gpu_properties, get_tile_config, select_chunk_size
from .tiles import dot, get_block_offsets, load_tile, store_tile

# A token's whole bottleneck stays in registers from the down-projection to the MLP's output.
MAX_RANK = 128
_MANY_TOKENS = 48  # for each multiprocessor


@triton.jit
def _get_branch_rows(image_mask_ptr, offs_m, mask_m, branch):
    if image_mask_ptr is not None:
        mask_m &= (tl.load(image_mask_ptr + offs_m, mask_m, other=0) != 0) == (branch == 1)
    return mask_m


@triton.jit
def _down_project_tile(
    x_ptr, weight_ptr, seeds_ptr, threshold, gain, tokens, offs_m, mask_branch, offs_r, mask_r,
    WIDTH: tl.constexpr, PRECISION: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Return a tile of ``dropout(x) weightᵀ``, which is zero in the rows outside ``mask_branch``."""
    acc = tl.zeros((offs_m.shape[0], offs_r.shape[0]), tl.float32)
    if tl.max(mask_branch.to(tl.int32), 0) != 0:
        for start in range(0, WIDTH, BLOCK_K):
            offs_k = start + tl.arange(0, BLOCK_K)
            mask_k = offs_k < WIDTH
            x = load_tile(x_ptr, offs_m, mask_branch, offs_k, mask_k, WIDTH)
            x = apply_input_dropout(x, seeds_ptr, threshold, 1.0, tokens, offs_m, mask_branch, offs_k, mask_k)
            acc = dot(x, tl.trans(load_tile(weight_ptr, offs_r, mask_r, offs_k, mask_k, WIDTH)), acc, PRECISION)
    return acc * gain


@triton.jit(do_not_specialize=["threshold", "tokens"])
def bottleneck_kernel(
    x_ptr, image_mask_ptr, down_ptrs, scales_ptrs, mlp_ptrs, seeds_ptrs, t_ptrs, z_ptrs, threshold, gain, tokens,
    IN: tl.constexpr, RANK: tl.constexpr, BRANCHES: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_MIX: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One branch's columns of t: the down-projection and, with an MLP, its bias, GELU and second matrix."""
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    JOBS: tl.constexpr = BRANCHES * len(down_ptrs)
    path, branch = tl.program_id(0) % JOBS // BRANCHES, tl.program_id(0) % BRANCHES
    offs_m, offs_r = get_block_offsets(tl.program_id(0) // JOBS, BLOCK_M), tl.arange(0, BLOCK_N)
    mask_m, mask_r, first = offs_m < tokens, offs_r < RANK, branch * RANK
    mask_branch, t_ptr = _get_branch_rows(image_mask_ptr, offs_m, mask_m, branch), select_pointer(t_ptrs, path)
    scale = 1.0 if scales_ptrs is None else tl.load(select_pointer(scales_ptrs, path) + branch)
    z = _down_project_tile(
        x_ptr, select_pointer(down_ptrs, path), None if seeds_ptrs is None else select_pointer(seeds_ptrs, path),
        threshold, gain, tokens, offs_m, mask_branch, first + offs_r, mask_r, IN, PRECISION, BLOCK_K,
    )  # fmt: skip
    if mlp_ptrs is None:
        t = tl.where(mask_branch[:, None], z * scale, 0.0)
        store_tile(t_ptr, offs_m, mask_m, first + offs_r, mask_r, BRANCHES * RANK, t)
    else:
        mlp_ptr = select_pointer(mlp_ptrs, path)
        z += tl.load(mlp_ptr + 2 * RANK * RANK + first + offs_r, mask_r, other=0).to(tl.float32)[None, :]
        store_tile(select_pointer(z_ptrs, path), offs_m, mask_branch, offs_r, mask_r, RANK, z)
        gate, _slope = compute_gelu_gate(z)
        activated = (z * gate).to(DTYPE)
        for start in tl.range(0, RANK, BLOCK_MIX, num_stages=1):
            offs_s = start + tl.arange(0, BLOCK_MIX)
            mask_s = offs_s < RANK
            mix = load_tile(mlp_ptr, first + offs_s, mask_s, offs_r, mask_r, RANK).to(DTYPE)
            t = dot(activated, tl.trans(mix), None, PRECISION)
            t += tl.load(mlp_ptr + (2 * RANK + 2) * RANK + first + offs_s, mask_s, other=0).to(tl.float32)[None, :]
            t = tl.where(mask_branch[:, None], t * scale, 0.0)
            store_tile(t_ptr, offs_m, mask_m, first + offs_s, mask_s, 2 * RANK, t)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["scales_ptr"])
def bottleneck_backward_kernel(
    dy_ptr, image_mask_ptr, up_ptr, scales_ptr, mlp_ptr, z_ptr, dz_ptr, partial_ptr,
    tokens, OUT: tl.constexpr, RANK: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_MIX: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One ORFLEX branch's half of dz, and these tokens' share of the gradient of its MLP."""
    DTYPE: tl.constexpr = dy_ptr.dtype.element_ty
    block, branch = tl.program_id(0) // 2, tl.program_id(0) % 2
    offs_m, offs_r = get_block_offsets(block, BLOCK_M), tl.arange(0, BLOCK_N)
    mask_m, mask_r, first = offs_m < tokens, offs_r < RANK, branch * RANK
    mask_branch = _get_branch_rows(image_mask_ptr, offs_m, mask_m, branch)
    dt = _down_project_tile(
        dy_ptr, up_ptr, None, 0, tl.load(scales_ptr + branch), tokens, offs_m, mask_branch, first + offs_r, mask_r,
        OUT, PRECISION, BLOCK_K,
    )  # fmt: skip
    dt = tl.where(mask_branch[:, None], dt, 0.0)
    if mlp_ptr is None:
        store_tile(dz_ptr, offs_m, mask_m, first + offs_r, mask_r, 2 * RANK, dt)
    else:
        partial_ptr += block.to(tl.int64) * ((2 * RANK + 4) * RANK)
        tl.store(partial_ptr + (2 * RANK + 2) * RANK + first + offs_r, tl.sum(dt, 0), mask_r)
        dt = dt.to(DTYPE)
        for start in tl.range(0, RANK, BLOCK_MIX, num_stages=1):
            offs_s = start + tl.arange(0, BLOCK_MIX)
            mask_s = offs_s < RANK
            z = load_tile(z_ptr, offs_m, mask_branch, offs_s, mask_s, RANK).to(tl.float32)
            gate, slope = compute_gelu_gate(z)
            dmix = dot(tl.trans(dt), (z * gate).to(DTYPE), None, PRECISION)
            store_tile(partial_ptr, first + offs_r, mask_r, offs_s, mask_s, RANK, dmix)
            mix = load_tile(mlp_ptr, first + offs_r, mask_r, offs_s, mask_s, RANK).to(DTYPE)
            dz = tl.where(mask_branch[:, None], dot(dt, mix, None, PRECISION) * (gate + z * slope), 0.0)
            tl.store(partial_ptr + 2 * RANK * RANK + first + offs_s, tl.sum(dz, 0), mask_s)
            store_tile(dz_ptr, offs_m, mask_m, first + offs_s, mask_s, 2 * RANK, dz)


@triton.jit(do_not_specialize=["threshold", "tokens"])
def dropout_backward_kernel(
    x_ptr, dz_ptrs, down_ptrs, seeds_ptrs, dx_ptr, partial_ptr, threshold, gain, tokens,
    IN: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr, PADDED_COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """For a chunk of tokens and a block of features: ``Σ dropout(dz down)``, and each path's ``dzᵀ dropout(x)``."""
    BLOCKS: tl.constexpr = (IN + BLOCK_N - 1) // BLOCK_N
    PATHS: tl.constexpr = len(dz_ptrs)
    chunk, offs_n = (tl.program_id(0) // BLOCKS).to(tl.int64), get_block_offsets(tl.program_id(0) % BLOCKS, BLOCK_N)
    mask_n, ddowns = offs_n < IN, ()
    for _path in tl.static_range(PATHS):
        ddowns += (tl.zeros((PADDED_COLUMNS, BLOCK_N), tl.float32),)  # type: ignore[assignment]
    for start in range(0, CHUNK, BLOCK_M):
        offs_m = chunk * CHUNK + start + tl.arange(0, BLOCK_M)
        mask_m, updated = offs_m < tokens, ()
        x, dx = load_tile(x_ptr, offs_m, mask_m, offs_n, mask_n, IN), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for i in tl.static_range(PATHS):
            kept = apply_input_dropout(x, seeds_ptrs[i], threshold, 1.0, tokens, offs_m, mask_m, offs_n, mask_n)
            updated += (add_outer_products(ddowns[i], dz_ptrs[i], kept, offs_m, mask_m, COLUMNS, PRECISION),)  # type: ignore[assignment]
            if dx_ptr is not None:
                term = up_project_tile(
                    tl.zeros_like(dx), dz_ptrs[i], down_ptrs[i], offs_m, mask_m, offs_n, mask_n,
                    COLUMNS, IN, PRECISION, BLOCK_K,
                )  # fmt: skip
                dx += apply_input_dropout(term, seeds_ptrs[i], threshold, gain, tokens, offs_m, mask_m, offs_n, mask_n)
        ddowns = updated
        if dx_ptr is not None:
            store_tile(dx_ptr, offs_m, mask_m, offs_n, mask_n, IN, dx)
    offs_r = tl.arange(0, PADDED_COLUMNS)
    for i in tl.static_range(PATHS):
        rows = (chunk * PATHS + i) * COLUMNS + offs_r
        store_tile(partial_ptr, rows, offs_r < COLUMNS, offs_n, mask_n, IN, ddowns[i] * gain)


def _get_limited_variant(dtype: torch.dtype, width: int, is_wide: bool) -> str:
    """Return the tile variant for operands that need many registers, or an empty string."""
    return "scalar" if dtype is torch.float32 or width % 8 else "wide" if is_wide else ""


@cache_tile_config
def _plan_bottleneck(
    device: torch.device, dtype: torch.dtype, tokens: int, width: int, rank: int
) -> tuple[int, dict[str, int]]:
    """Return the number of token blocks and the launch constants, for either direction."""
    columns, has_many_tokens = (
        get_block_size(rank),
        tokens >= _MANY_TOKENS * get_gpu_properties(device).multiprocessor_count,
    )
    variant = _get_limited_variant(dtype, width, columns > 32) or ("many_tokens" if has_many_tokens else "few_tokens")
    tile = get_tile_config("bottleneck", variant, device)._replace(block_n=columns)
    block_mix = 16 if variant == "scalar" else min(columns, 32)
    return count_blocks(tokens, tile.block_m), {"BLOCK_MIX": block_mix, **tile.get_launch_constants()}


def compute_bottlenecks(x: Tensor, image_mask: Tensor | None, paths: Sequence[LowRank]) -> list[Bottleneck]:
    """Return each path's bottleneck from one launch. The paths have one method, rank and dropout probability."""
    (tokens, width), first, results = x.shape, paths[0], []
    columns, is_routed, has_mlp = first.down.shape[0], first.scales is not None, first.mlp is not None
    branches = 2 if is_routed else 1
    blocks, constants = _plan_bottleneck(x.device, x.dtype, tokens, width, columns // branches)
    for _ in paths:
        results.append(Bottleneck(x.new_empty(tokens, columns), x.new_empty(tokens, columns // 2) if has_mlp else None))
    (downs, _, scales, mlps, seeds, *_), (ts, zs) = zip(*paths, strict=True), zip(*results, strict=True)
    launch_kernel(
        bottleneck_kernel, (blocks * branches * len(paths),), x.device,
        x, image_mask if is_routed else None, downs, scales if is_routed else None, mlps if has_mlp else None,
        seeds if first.dropout else None, ts, zs if has_mlp else None, *get_dropout_constants(first.dropout), tokens,
        width, columns // branches, branches, get_dot_precision(x.dtype), **constants,
    )  # fmt: skip
    return results


def compute_bottleneck_gradients(
    dy: Tensor, image_mask: Tensor, path: LowRank, z: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Return dz and the gradient of the MLP, for an ORFLEX path."""
    (tokens, width), rank = dy.shape, path.up.shape[0] // 2
    (blocks, constants), dz = _plan_bottleneck(dy.device, dy.dtype, tokens, width, rank), dy.new_empty(tokens, 2 * rank)
    partial = None if path.mlp is None else dy.new_empty(blocks, *path.mlp.shape, dtype=torch.float32)
    launch_kernel(
        bottleneck_backward_kernel, (2 * blocks,), dy.device,
        dy, image_mask, path.up, path.scales, path.mlp, z, dz, partial,
        tokens, width, rank, get_dot_precision(dy.dtype), **constants,
    )  # fmt: skip
    return dz, None if partial is None else partial.sum(0)


@cache_tile_config
def _plan_dropout_backward(
    device: torch.device, dtype: torch.dtype, tokens: int, width: int, columns: int, path_count: int
) -> tuple[int, int, dict[str, int]]:
    """Return the number of token chunks and of feature blocks, and the launch constants."""
    padded_columns = get_block_size(columns)
    is_wide = padded_columns * path_count > (48 if columns % 8 else 96)  # unaligned rows of dz need more registers
    variant = _get_limited_variant(dtype, width, is_wide) or "half"
    tile = get_tile_config("dropout_backward", variant, device)
    blocks = count_blocks(width, tile.block_n)
    chunk = select_chunk_size(tile, device, tokens, blocks)
    tile = tile._replace(block_k=16 if variant == "scalar" else padded_columns)
    constants = {"PADDED_COLUMNS": padded_columns, "CHUNK": chunk, **tile.get_launch_constants()}
    return count_blocks(tokens, chunk), blocks, constants


def compute_dropout_gradients(
    x: Tensor, dzs: Sequence[Tensor], paths: Sequence[LowRank], needs_dx: bool
) -> tuple[Tensor | None, Sequence[Tensor]]:
    """Return dx and each path's ddown from one pass over x. The paths have one rank and dropout probability."""
    (tokens, width), columns = x.shape, dzs[0].shape[1]
    chunks, blocks, constants = _plan_dropout_backward(x.device, x.dtype, tokens, width, columns, len(paths))
    dx = torch.empty_like(x) if needs_dx else None
    partial = x.new_empty(chunks, len(paths), columns, width, dtype=torch.float32)
    downs, _, _, _, seeds, *_ = zip(*paths, strict=True)
    launch_kernel(
        dropout_backward_kernel, (chunks * blocks,), x.device,
        x, tuple(dzs), downs, seeds, dx, partial, *get_dropout_constants(paths[0].dropout), tokens,
        width, columns, get_dot_precision(x.dtype), **constants,
    )  # fmt: skip
    return dx, partial.sum(0).to(x.dtype).unbind()
