"""A gated MLP's activation with its low-rank paths inside. See `fused_peft.ops.gated_mlp.torch_backend`.

The tensors are as wide as the MLP, so each pass over one is the main cost of an adapter. Where the ranks fit in
registers, the kernels therefore also compute the skinny products that would read h, dg and du again. ORFLEX's
branches lie side by side in t and dz, so the kernels are independent of modalities.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import count_blocks, get_block_size, get_dot_precision, launch_kernel
from .low_rank import add_outer_products, apply_input_dropout, compute_gelu_gate, up_project_tile
from .operands import Activation, ActivationGradients, LowRank, get_dropout_constants
from .tile_configs import cache_tile_config, get_tile_config, select_chunk_size
from .tiles import dot, get_block_offsets, load_tile, store_tile

# The most columns of t for which the kernels hold the accumulators of the skinny products.
MAX_FUSED_COLUMNS = 32
# With fewer tokens the launches that add the partial sums cost more than the passes that they replace.
MIN_FUSED_TOKENS = 1024


@triton.jit
def _compute_gate(g, FUNCTION: tl.constexpr):
    """Return ``Φ(g)`` and its derivative, where the activation is ``g Φ(g)``."""
    if FUNCTION == "gelu":
        gate, slope = compute_gelu_gate(g)
    elif FUNCTION == "gelu_tanh":  # (1 + tanh y) / 2 is sigmoid(2y)
        gate = tl.sigmoid(1.5957691216057308 * g * (1 + 0.044715 * g * g))
        slope = gate * (1 - gate) * 1.5957691216057308 * (1 + 0.134145 * g * g)
    else:
        gate = tl.sigmoid(g)
        slope = gate * (1 - gate)
    return gate, slope


@triton.jit
def _add_path(
    base, t_ptr, up_ptr, offs_m, mask_m, offs_n, mask_n,
    COLUMNS: tl.constexpr, STRIDE: tl.constexpr, PRECISION: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Return ``base + t up`` in fp32, or ``base`` alone for a layer without a path."""
    total = base.to(tl.float32)
    if t_ptr is not None:
        total = up_project_tile(
            total, t_ptr, up_ptr, offs_m, mask_m, offs_n, mask_n, COLUMNS, STRIDE, PRECISION, BLOCK_K
        )
    return total


@triton.jit(do_not_specialize=["threshold", "tokens"])
def activate_kernel(
    g_ptr, t_gate_ptr, up_gate_ptr, u_ptr, t_up_ptr, up_up_ptr, down_ptr, seeds_ptr, h_ptr, partial_ptr,
    threshold, gain, tokens, WIDTH: tl.constexpr, U_OFFSET: tl.constexpr,
    G_COLUMNS: tl.constexpr, U_COLUMNS: tl.constexpr, H_COLUMNS: tl.constexpr, FUNCTION: tl.constexpr,
    PRECISION: tl.constexpr, CHUNK: tl.constexpr, STAGES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """h for a block of tokens and a chunk of columns; with ``partial_ptr``, their share of ``dropout(h) downᵀ``."""
    CHUNKS: tl.constexpr = (WIDTH + CHUNK - 1) // CHUNK
    STRIDE: tl.constexpr = WIDTH + U_OFFSET
    chunk, offs_m = tl.program_id(0) % CHUNKS, get_block_offsets(tl.program_id(0) // CHUNKS, BLOCK_M)
    mask_m, offs_k = offs_m < tokens, tl.arange(0, BLOCK_K)
    t_down = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    # Without the loop's own num_stages, Triton prefetches only the A and B operands of dots, and not g and u.
    for start in tl.range(0, CHUNK, BLOCK_N, num_stages=STAGES):
        offs_n = chunk * CHUNK + start + tl.arange(0, BLOCK_N)
        mask_n = offs_n < WIDTH
        offs_u = U_OFFSET + offs_n
        g = load_tile(g_ptr, offs_m, mask_m, offs_n, mask_n, STRIDE)
        u = load_tile(u_ptr, offs_m, mask_m, offs_u, mask_n, STRIDE)
        g = _add_path(g, t_gate_ptr, up_gate_ptr, offs_m, mask_m, offs_n, mask_n, G_COLUMNS, STRIDE, PRECISION, BLOCK_K)
        u = _add_path(u, t_up_ptr, up_up_ptr, offs_m, mask_m, offs_u, mask_n, U_COLUMNS, STRIDE, PRECISION, BLOCK_K)
        gate, _slope = _compute_gate(g, FUNCTION)
        h = g * gate * u
        store_tile(h_ptr, offs_m, mask_m, offs_n, mask_n, WIDTH, h)
        if partial_ptr is not None:
            h = apply_input_dropout(h, seeds_ptr, threshold, gain, tokens, offs_m, mask_m, offs_n, mask_n)
            down = load_tile(down_ptr, offs_k, offs_k < H_COLUMNS, offs_n, mask_n, WIDTH)
            t_down = dot(h.to(down.dtype), tl.trans(down), t_down, PRECISION)
    if partial_ptr is not None:
        store_tile(
            partial_ptr, chunk.to(tl.int64) * tokens + offs_m, mask_m, offs_k, offs_k < H_COLUMNS, H_COLUMNS, t_down
        )


@triton.jit(do_not_specialize=["threshold", "tokens"])
def activate_backward_kernel(
    g_ptr, t_gate_ptr, up_gate_ptr, u_ptr, t_up_ptr, up_up_ptr, dh_ptr, dz_ptr, down_ptr, seeds_ptr,
    dg_ptr, du_ptr, h_ptr, partial_ptr, threshold, gain, tokens, WIDTH: tl.constexpr, U_OFFSET: tl.constexpr,
    G_COLUMNS: tl.constexpr, U_COLUMNS: tl.constexpr, H_COLUMNS: tl.constexpr, FUNCTION: tl.constexpr,
    PRECISION: tl.constexpr, CHUNK: tl.constexpr, STAGES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """dg and du for a chunk of tokens and a block of columns; and either h or the chunk's share of three sums.

    Those are ``t_gateᵀ dg``, ``t_upᵀ du`` and ``dzᵀ dropout(h)``, each laid out like the matrix whose gradient it is.
    """
    BLOCKS: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    STRIDE: tl.constexpr = WIDTH + U_OFFSET
    chunk = (tl.program_id(0) // BLOCKS).to(tl.int64)
    offs_n = tl.program_id(0) % BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)
    mask_n, offs_u = offs_n < WIDTH, U_OFFSET + offs_n
    dup_gate = tl.zeros((BLOCK_K, BLOCK_N), tl.float32)
    dup_up, ddown = tl.zeros_like(dup_gate), tl.zeros_like(dup_gate)
    for start in tl.range(0, CHUNK, BLOCK_M, num_stages=STAGES):
        offs_m = chunk * CHUNK + start + tl.arange(0, BLOCK_M)
        mask_m = offs_m < tokens
        g = load_tile(g_ptr, offs_m, mask_m, offs_n, mask_n, STRIDE)
        u = load_tile(u_ptr, offs_m, mask_m, offs_u, mask_n, STRIDE)
        dh = load_tile(dh_ptr, offs_m, mask_m, offs_n, mask_n, WIDTH)
        g = _add_path(g, t_gate_ptr, up_gate_ptr, offs_m, mask_m, offs_n, mask_n, G_COLUMNS, STRIDE, PRECISION, BLOCK_K)
        u = _add_path(u, t_up_ptr, up_up_ptr, offs_m, mask_m, offs_u, mask_n, U_COLUMNS, STRIDE, PRECISION, BLOCK_K)
        gate, slope = _compute_gate(g, FUNCTION)
        if seeds_ptr is None:
            dh = _add_path(dh, dz_ptr, down_ptr, offs_m, mask_m, offs_n, mask_n, H_COLUMNS, WIDTH, PRECISION, BLOCK_K)
            h = g * gate * u
        else:
            keep = apply_input_dropout(
                tl.full(g.shape, 1, tl.float32), seeds_ptr, threshold, gain, tokens, offs_m, mask_m, offs_n, mask_n
            )
            path = _add_path(
                tl.zeros_like(g), dz_ptr, down_ptr, offs_m, mask_m, offs_n, mask_n, H_COLUMNS, WIDTH, PRECISION, BLOCK_K
            )
            dh, h = dh.to(tl.float32) + keep * path, keep * g * gate * u
        dg, du = dh * u * (gate + g * slope), dh * g * gate
        # The outputs may overwrite g, u and dh. dg depends on all three, so it is stored first.
        store_tile(dg_ptr, offs_m, mask_m, offs_n, mask_n, STRIDE, dg)
        store_tile(du_ptr, offs_m, mask_m, offs_u, mask_n, STRIDE, du)
        if h_ptr is not None:
            store_tile(h_ptr, offs_m, mask_m, offs_n, mask_n, WIDTH, h)
        if partial_ptr is not None:
            if t_gate_ptr is not None:
                dup_gate = add_outer_products(dup_gate, t_gate_ptr, dg, offs_m, mask_m, G_COLUMNS, PRECISION)
            if t_up_ptr is not None:
                dup_up = add_outer_products(dup_up, t_up_ptr, du, offs_m, mask_m, U_COLUMNS, PRECISION)
            if dz_ptr is not None:
                ddown = add_outer_products(ddown, dz_ptr, h, offs_m, mask_m, H_COLUMNS, PRECISION)
    if partial_ptr is not None:
        offs_k = tl.arange(0, BLOCK_K)
        partial_ptr += chunk * ((G_COLUMNS + U_COLUMNS + H_COLUMNS) * WIDTH)
        dup_up_ptr = partial_ptr + (0 if U_OFFSET else G_COLUMNS * WIDTH)
        store_tile(partial_ptr, offs_k, offs_k < G_COLUMNS, offs_n, mask_n, STRIDE, dup_gate)
        store_tile(dup_up_ptr, offs_k, offs_k < U_COLUMNS, offs_u, mask_n, STRIDE, dup_up)
        store_tile(partial_ptr, G_COLUMNS + U_COLUMNS + offs_k, offs_k < H_COLUMNS, offs_n, mask_n, WIDTH, ddown)


def _get_kernel_inputs(p: Activation, down: LowRank | None) -> tuple[tuple[Any, ...], int, int, tuple[int, int, int]]:
    """Return the kernels' first six arguments, WIDTH, U_OFFSET, and the columns of the three paths."""
    gate = p.g, p.t_gate, p.up_gate
    up, offset = (gate, p.g.shape[1] // 2) if p.u is None else ((p.u, p.t_up, p.up_up), 0)
    columns = (
        0 if gate[2] is None else gate[2].shape[0],
        0 if up[2] is None else up[2].shape[0],
        0 if down is None else down.down.shape[0],
    )
    return (*gate, *up), p.g.shape[1] - offset, offset, columns


@cache_tile_config
def _plan_launch(
    kernel: str, device: torch.device, dtype: torch.dtype, tokens: int, width: int, columns: int, may_fuse: bool
) -> tuple[bool, int, int, dict[str, int]]:
    """Return whether the kernel computes the skinny products, its token and column blocks, and its constants."""
    # The operands of fp32 products and the addresses of unaligned rows leave no registers for accumulators.
    is_scalar = dtype is torch.float32 or width % 8 != 0
    max_columns = MAX_FUSED_COLUMNS // 2 if columns % 8 else MAX_FUSED_COLUMNS
    is_fused = may_fuse and not is_scalar and tokens >= MIN_FUSED_TOKENS and columns <= max_columns
    tile = get_tile_config(kernel, "scalar" if is_scalar else "fused" if is_fused else "half", device)
    # The forward loops over a chunk of columns and the backward over a chunk of tokens, each along its sums.
    extents, loop_axis = [tile.block_m, tile.block_n], 1 if kernel == "activate" else 0
    if is_fused:
        sizes, other_axis = (tokens, width), 1 - loop_axis
        programs_per_chunk = count_blocks(sizes[other_axis], extents[other_axis])
        extents[loop_axis] = select_chunk_size(tile, device, sizes[loop_axis], programs_per_chunk)
        tile = tile._replace(block_k=get_block_size(columns))
    constants = {"CHUNK": extents[loop_axis], "STAGES": tile.num_stages, **tile.get_launch_constants()}
    return is_fused, count_blocks(tokens, extents[0]), count_blocks(width, extents[1]), constants


def compute_activation(p: Activation, down: LowRank | None) -> tuple[Tensor, Tensor | None]:
    """Return h, and ``dropout(h) downᵀ`` for the path ``down`` if the kernel can compute it in the same pass."""
    (inputs, width, offset, columns), g, tokens = _get_kernel_inputs(p, down), p.g, p.g.shape[0]
    is_fused, blocks, chunks, constants = _plan_launch(
        "activate", g.device, g.dtype, tokens, width, max(columns), down is not None
    )
    h = g.new_empty(tokens, width)
    partial = g.new_empty(chunks, tokens, columns[2], dtype=torch.float32) if is_fused else None
    launch_kernel(
        activate_kernel, (blocks * chunks,), g.device,
        *inputs, *((down.down, down.dropout_seeds) if down and is_fused else (None, None)), h, partial,
        *get_dropout_constants(down.dropout if down else 0), tokens,
        width, offset, *columns, p.function, get_dot_precision(g.dtype), **constants,
    )  # fmt: skip
    return h, None if partial is None else partial.sum(0).to(g.dtype)


def compute_activation_gradients(
    p: Activation, dh: Tensor, dz: Tensor | None, down: LowRank | None, needs_h: bool, in_place: bool
) -> ActivationGradients:
    """Return the gradients. With ``in_place``, dg, du and h overwrite g, u and dh."""
    (inputs, width, offset, columns), g, tokens = _get_kernel_inputs(p, down), p.g, p.g.shape[0]
    is_fused, chunks, blocks, constants = _plan_launch(
        "activate_backward", g.device, g.dtype, tokens, width, max(columns), True
    )
    dg = g if in_place else torch.empty_like(g)
    du = p.u if in_place or p.u is None else torch.empty_like(g)
    h = None if is_fused or not needs_h else dh if in_place else torch.empty_like(dh)
    partial = g.new_empty(chunks, sum(columns), width, dtype=torch.float32) if is_fused else None
    launch_kernel(
        activate_backward_kernel, (chunks * blocks,), g.device,
        *inputs, dh, dz, *((down.down, down.dropout_seeds) if down else (None, None)),
        dg, dg if du is None else du, h, partial, *get_dropout_constants(down.dropout if down else 0), tokens,
        width, offset, *columns, p.function, get_dot_precision(g.dtype), **constants,
    )  # fmt: skip
    if partial is None:
        return ActivationGradients(dg, du, h)
    sums = partial.sum(0).to(g.dtype)
    if du is None:
        dup, ddown = sums.split_with_sizes([2 * columns[0], columns[2]])
        return ActivationGradients(dg, du, up_gate=dup.view(columns[0], 2 * width), down=ddown)
    dup_gate, dup_up, ddown = sums.split_with_sizes(list(columns))
    return ActivationGradients(dg, du, up_gate=dup_gate, up_up=dup_up, down=ddown)
