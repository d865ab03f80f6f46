"""The streamed plan: folds a Kronecker basis, and computes every gradient in one pass over x and dy.

A width factors as ``outer × inner``. Indices a, b run over the output's two factors, c, d over the input's,
and i, j over λ's: ``ΔWᵀ[ab, cd] = Σ_ij R_outer[a, i] L_outer[c, i] λ[i, j] R[b, j] L[d, j]``.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import srsa_fold
from .launch import count_blocks, get_block_size, get_dot_precision, launch_kernel
from .operands import ParameterGradients, SRSAOperands
from .srsa_fold import FoldLaunch, get_slice_adapter, store_folded_tile
from .tile_configs import cache_tile_config, get_gpu_properties, get_tile_config
from .tiles import dot, get_block_offsets, load_tile, store_tile

# Each rank reads x and dy again from the L2 cache; above this rank, skinny GEMMs on the tensor cores are faster.
MAX_STREAMED_RANK = 4
# The largest padded token that fits in registers, in elements, for each element size in bytes.
MAX_TOKEN_SIZE = {2: 8192, 4: 2048}


@triton.jit
def kronecker_fold_kernel(
    weight_ptrs, lam_ptr, down_ptr, up_ptr, left_ptr, right_ptr, left_outer_ptr, right_outer_ptr, out_ptr, scale,
    SLICE_ENDS: tl.constexpr, RANK: tl.constexpr, ADAPTER_COUNT: tl.constexpr, SLICE_COUNT: tl.constexpr,
    FIRST_SLICE: tl.constexpr, SLICE_STEP: tl.constexpr, PRECISION: tl.constexpr,
    A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, D: tl.constexpr, I: tl.constexpr, J: tl.constexpr,  # noqa: E741
    BLOCK_B: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_I: tl.constexpr, BLOCK_J: tl.constexpr,
):  # fmt: skip
    """Block (a, c) of ΔWᵀ is ``R diag(m) Lᵀ``, with ``m[j] = Σ_i R_outer[a, i] L_outer[c, i] λ[i, j]``."""
    DTYPE: tl.constexpr = left_ptr.dtype.element_ty
    BLOCKS_B: tl.constexpr = (B + BLOCK_B - 1) // BLOCK_B
    c, a, slice_index = tl.program_id(0), tl.program_id(1) // BLOCKS_B, tl.program_id(2)
    adapter, is_adapted = get_slice_adapter(slice_index, ADAPTER_COUNT, SLICE_COUNT, FIRST_SLICE, SLICE_STEP)
    offs_b = get_block_offsets(tl.program_id(1) % BLOCKS_B, BLOCK_B)
    offs_d, offs_i = tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_I)
    mask_b, mask_d, mask_i = offs_b < B, offs_d < D, (offs_i < I) & is_adapted
    outer = tl.load(right_outer_ptr + a * I + offs_i, mask_i, other=0).to(tl.float32)
    outer *= tl.load(left_outer_ptr + c * I + offs_i, mask_i, other=0).to(tl.float32)
    acc = tl.zeros((BLOCK_B, BLOCK_D), tl.float32)
    for start in range(0, J, BLOCK_J):
        offs_j = start + tl.arange(0, BLOCK_J)
        mask_j = offs_j < J
        lam = load_tile(lam_ptr + adapter * I * J, offs_i, mask_i, offs_j, mask_j, J).to(tl.float32)
        right = load_tile(right_ptr, offs_b, mask_b, offs_j, mask_j, J)
        left = load_tile(left_ptr, offs_d, mask_d, offs_j, mask_j, J) * tl.sum(lam * outer[:, None], 0)[None, :]
        acc = dot(right, tl.trans(left.to(DTYPE)), acc, PRECISION)
    store_folded_tile(
        acc, a * B + offs_b, mask_b, c * D + offs_d, mask_d, slice_index, adapter, is_adapted,
        weight_ptrs, down_ptr, up_ptr, out_ptr, scale, SLICE_ENDS, C * D, A * B, RANK, DTYPE, PRECISION,
    )  # fmt: skip


@cache_tile_config
def _configure_fold(
    device: torch.device, dtype: torch.dtype, precision: str, row_count: int, downcasts_weights: bool, *shapes: Any
) -> FoldLaunch:
    (d, j), (b, _), (c, i), (a, _) = shapes
    variant = "fp32" if dtype is torch.float32 else "half_wide" if d > 64 else "half"
    tile = get_tile_config("kronecker_fold", variant, device)
    block_b, block_j = get_block_size(b, tile.block_m), get_block_size(j, tile.block_k)
    blocks = {"BLOCK_B": block_b, "BLOCK_D": get_block_size(d), "BLOCK_I": get_block_size(i), "BLOCK_J": block_j}
    constants = dict(A=a, B=b, C=c, D=d, I=i, J=j, **blocks, **tile.get_launch_options())
    return kronecker_fold_kernel, (c, a * count_blocks(b, block_b)), constants


fold_weights = functools.partial(srsa_fold.fold_weights, configure=_configure_fold)


@triton.jit
def _rotate_tokens(
    x_ptr, first_token, token_count, outer_t, inner,
    STRIDE: tl.constexpr, P: tl.constexpr, Q: tl.constexpr, PRECISION: tl.constexpr, BLOCK_T: tl.constexpr,
):  # fmt: skip
    """Return ``outerᵀ X inner`` for BLOCK_T tokens X of shape ``[P, Q]``, as ``[i · token, j]``.

    The first matmul concatenates the tokens along its columns, so the second needs a reshape but no transpose.
    """
    BLOCK_I: tl.constexpr = outer_t.shape[0]
    BLOCK_P: tl.constexpr = outer_t.shape[1]
    BLOCK_Q: tl.constexpr = inner.shape[0]
    offs_p, offs_tq = tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_T * BLOCK_Q)
    offs_t, offs_q = first_token + offs_tq // BLOCK_Q, offs_tq % BLOCK_Q
    x = load_tile(x_ptr, offs_p, offs_p < P, offs_t * STRIDE + offs_q, (offs_t < token_count) & (offs_q < Q), Q)
    outer_rotated = dot(outer_t, x, None, PRECISION).to(x.dtype)
    return dot(tl.reshape(outer_rotated, (BLOCK_I * BLOCK_T, BLOCK_Q)), inner, None, PRECISION)


@triton.jit
def _load_factors(
    outer_ptr, inner_ptr, offs_i, offs_j, P: tl.constexpr, Q: tl.constexpr, I: tl.constexpr, J: tl.constexpr,  # noqa: E741
    BLOCK_P: tl.constexpr, BLOCK_Q: tl.constexpr,
):  # fmt: skip
    offs_p, offs_q = tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_Q)
    outer = load_tile(outer_ptr, offs_p, offs_p < P, offs_i, offs_i < I, I)
    return tl.trans(outer), load_tile(inner_ptr, offs_q, offs_q < Q, offs_j, offs_j < J, J)


@triton.jit
def _store_rank_gradients(
    x_ptr, dy_ptr, down_ptr, up_ptr, ddown_ptr, dup_ptr, scale, first_token, token_count,
    IN: tl.constexpr, WIDTH: tl.constexpr, OUT: tl.constexpr, CHUNK_SIZE: tl.constexpr,
    BLOCK_IN: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK_T: tl.constexpr,
):  # fmt: skip
    """Store a chunk's partial sums of one rank's ``dA = s Σ (dy·B) x`` and ``dB = s Σ (x·A) dy``."""
    offs_in, offs_out = tl.arange(0, BLOCK_IN), tl.arange(0, BLOCK_WIDTH)
    mask_in, mask_out = offs_in < IN, offs_out < WIDTH
    down = tl.load(down_ptr + offs_in, mask_in, other=0).to(tl.float32)
    up = tl.load(up_ptr + offs_out, mask_out, other=0).to(tl.float32)
    # The reduction over BLOCK_T runs once, after the loop.
    ddown, dup = tl.zeros((BLOCK_T, BLOCK_IN), tl.float32), tl.zeros((BLOCK_T, BLOCK_WIDTH), tl.float32)
    for step in tl.range(0, CHUNK_SIZE, BLOCK_T, num_stages=2):
        offs_t = first_token + step + tl.arange(0, BLOCK_T)
        x = load_tile(x_ptr, offs_t, offs_t < token_count, offs_in, mask_in, IN).to(tl.float32)
        dy = load_tile(dy_ptr, offs_t, offs_t < token_count, offs_out, mask_out, OUT).to(tl.float32)
        ddown += tl.sum(dy * up[None, :], 1)[:, None] * x
        dup += tl.sum(x * down[None, :], 1)[:, None] * dy
    tl.store(ddown_ptr + offs_in, tl.sum(ddown, 0) * scale, mask_in)
    tl.store(dup_ptr + offs_out, tl.sum(dup, 0) * scale, mask_out)


@triton.jit(do_not_specialize=["token_count"])
def kronecker_stream_kernel(
    x_ptr, dy_ptr, down_ptr, up_ptr, left_ptr, right_ptr, left_outer_ptr, right_outer_ptr, partial_ptr, scale,
    token_count, RANK: tl.constexpr, ADAPTER_COUNT: tl.constexpr, SLICE_COUNT: tl.constexpr, FIRST_SLICE: tl.constexpr,
    SLICE_STEP: tl.constexpr, TASK_COUNT: tl.constexpr, SYMMETRIC: tl.constexpr, PRECISION: tl.constexpr,
    A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, D: tl.constexpr, I: tl.constexpr, J: tl.constexpr,  # noqa: E741
    CHUNK_SIZE: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_A: tl.constexpr, BLOCK_B: tl.constexpr,
    BLOCK_C: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_I: tl.constexpr, BLOCK_J: tl.constexpr,
):  # fmt: skip
    """A token chunk's partial sum of one rank of dA and dB, or of one tile of ``dλ = Σ (x L) ⊙ (dy R)``.

    Consecutive programs process the same chunk, so it is read from device memory once.
    """
    IN: tl.constexpr = C * D
    WIDTH: tl.constexpr = A * B
    OUT: tl.constexpr = SLICE_COUNT * WIDTH
    BLOCKS_J: tl.constexpr = (J + BLOCK_J - 1) // BLOCK_J
    task, adapter = tl.program_id(0) % TASK_COUNT, tl.program_id(0) // TASK_COUNT % ADAPTER_COUNT
    chunk = (tl.program_id(0) // (TASK_COUNT * ADAPTER_COUNT)).to(tl.int64)
    dy_ptr += (FIRST_SLICE + adapter * SLICE_STEP) * WIDTH
    partial_ptr += chunk * (ADAPTER_COUNT * (I * J + RANK * (IN + WIDTH)))
    if task >= RANK:
        offs_i = get_block_offsets((task - RANK) // BLOCKS_J, BLOCK_I)
        offs_j = get_block_offsets((task - RANK) % BLOCKS_J, BLOCK_J)
        left_outer, left = _load_factors(left_outer_ptr, left_ptr, offs_i, offs_j, C, D, I, J, BLOCK_C, BLOCK_D)
        if SYMMETRIC:
            right_outer, right = left_outer, left
        else:
            right_outer, right = _load_factors(right_outer_ptr, right_ptr, offs_i, offs_j, A, B, I, J, BLOCK_A, BLOCK_B)
        acc = tl.zeros((BLOCK_I * BLOCK_T, BLOCK_J), tl.float32)
        for step in range(0, CHUNK_SIZE, BLOCK_T):
            start = chunk * CHUNK_SIZE + step
            x = _rotate_tokens(x_ptr, start, token_count, left_outer, left, IN, C, D, PRECISION, BLOCK_T)
            acc += x * _rotate_tokens(dy_ptr, start, token_count, right_outer, right, OUT, A, B, PRECISION, BLOCK_T)
        dlam = tl.sum(tl.reshape(acc, (BLOCK_I, BLOCK_T, BLOCK_J)), 1)
        store_tile(partial_ptr + adapter * (I * J), offs_i, offs_i < I, offs_j, offs_j < J, J, dlam)
    elif RANK > 0:
        row, ddown_ptr = adapter * RANK + task, partial_ptr + ADAPTER_COUNT * I * J
        _store_rank_gradients(
            x_ptr, dy_ptr, down_ptr + row * IN, up_ptr + row * WIDTH,
            ddown_ptr + row * IN, ddown_ptr + ADAPTER_COUNT * RANK * IN + row * WIDTH, scale, chunk * CHUNK_SIZE,
            token_count, IN, WIDTH, OUT, CHUNK_SIZE, BLOCK_C * BLOCK_D, BLOCK_A * BLOCK_B, BLOCK_T,
        )  # fmt: skip


@cache_tile_config
def _configure_stream(device: torch.device, element_size: int, *shapes: Any) -> tuple[int, dict[str, int]] | None:
    """Return the number of tiles of dλ and the constants, or None if a token does not fit in registers."""
    (d, j), (b, _), (c, i), (a, _) = shapes
    constants = {"A": a, "B": b, "C": c, "D": d}
    constants |= {f"BLOCK_{axis}": get_block_size(size) for axis, size in constants.items()}
    token_size = max(constants["BLOCK_A"] * constants["BLOCK_B"], constants["BLOCK_C"] * constants["BLOCK_D"])
    if token_size > MAX_TOKEN_SIZE[element_size]:
        return None
    variant = "half" if element_size == 2 else "fp32_wide" if token_size > 1024 else "fp32"
    tile = get_tile_config("kronecker_stream", variant, device)
    block_i, block_j = get_block_size(i, tile.block_m), get_block_size(j, tile.block_n)
    block_t = max(1, min(8, tile.block_k // token_size))
    constants |= dict(I=i, J=j, BLOCK_I=block_i, BLOCK_J=block_j, BLOCK_T=block_t, **tile.get_launch_options())
    return count_blocks(i, block_i) * count_blocks(j, block_j), constants


def stream_gradients(p: SRSAOperands, x: Tensor, dy: Tensor) -> ParameterGradients | None:
    """See `Primitives.stream_gradients`. Returns None if a token is larger than `MAX_TOKEN_SIZE`."""
    bases: Any = p.bases
    if (configuration := _configure_stream(x.device, x.itemsize, *map(Tensor.size, bases[:4]))) is None:
        return None
    layout, token_count, count = p.layout, x.shape[0], p.layout.adapter_count
    rank = p.rank if p.rank <= MAX_STREAMED_RANK else 0
    task_count = rank + configuration[0]
    # About two programs per multiprocessor, with only three chunk sizes to limit the number of compilations.
    tokens_per_program = token_count * task_count * count // (2 * get_gpu_properties(x.device).multiprocessor_count)
    chunk_size = 256 if tokens_per_program >= 256 else 64 if tokens_per_program >= 40 else 16
    sizes = [count * p.column_count, count * rank * layout.in_features, count * rank * layout.width]
    partial = x.new_empty(count_blocks(token_count, chunk_size), sum(sizes), dtype=torch.float32)
    launch_kernel(
        kronecker_stream_kernel, (partial.shape[0] * count * task_count,), x.device,
        x, dy, p.down, p.up, *bases[:4], partial, p.scale, token_count,
        rank, count, layout.slice_count, layout.first_slice, layout.slice_step, task_count, bases.symmetric,
        get_dot_precision(x.dtype), CHUNK_SIZE=chunk_size, **configuration[1],
    )  # fmt: skip
    dlam, ddown, dup = partial.sum(0).split_with_sizes(sizes)
    if not rank:
        return dlam.view(count, -1), None, None
    return dlam.view(count, -1), ddown.view(count, rank, -1), dup.view(count, rank, -1)
