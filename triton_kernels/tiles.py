"""Device functions shared by all kernels. ``offs_*`` are index vectors and ``mask_*`` their bounds masks."""

import triton
import triton.language as tl


@triton.jit
def get_block_offsets(block_index, SIZE: tl.constexpr):
    """Return the indices of a block as int64, so that offsets beyond 2³¹ elements do not overflow."""
    return block_index.to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def load_tile(ptr, offs_m, mask_m, offs_n, mask_n, ROW_STRIDE: tl.constexpr):
    """Load rows ``offs_m`` and columns ``offs_n`` of a row-major matrix. Masked elements are 0."""
    return tl.load(ptr + offs_m[:, None] * ROW_STRIDE + offs_n[None, :], mask_m[:, None] & mask_n[None, :], other=0)


@triton.jit
def store_tile(ptr, offs_m, mask_m, offs_n, mask_n, ROW_STRIDE: tl.constexpr, tile):
    """Round ``tile`` to the dtype of ``ptr`` and store it in a row-major matrix."""
    pointers = ptr + offs_m[:, None] * ROW_STRIDE + offs_n[None, :]
    tl.store(pointers, tile.to(ptr.dtype.element_ty), mask_m[:, None] & mask_n[None, :])


@triton.jit
def apply_dropout_mask(tile, dropout_mask_ptr, offs_m, mask_m, offs_n, mask_n, ROW_STRIDE: tl.constexpr):
    """Zero the elements whose dropout mask is False. ``dropout_mask_ptr`` may be None."""
    if dropout_mask_ptr is not None:
        is_kept = load_tile(dropout_mask_ptr, offs_m, mask_m, offs_n, mask_n, ROW_STRIDE) != 0
        tile = tl.where(is_kept, tile, 0.0).to(tile.dtype)
    return tile


@triton.jit
def _round_to_tf32(tile):
    """Round to ten mantissa bits. NaN is excluded, because the carry would turn the largest NaN into zero."""
    rounded = ((tile.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(tile == tile, rounded, tile)


@triton.jit
def dot(a, b, acc, PRECISION: tl.constexpr):
    """Return ``acc + a b`` in fp32; ``acc`` may be None. Rounds to TF32 as cuBLAS does: tensor cores truncate."""
    if PRECISION == "tf32" and a.dtype == tl.float32:
        a, b = _round_to_tf32(a), _round_to_tf32(b)
    return tl.dot(a, b, acc, input_precision=PRECISION)


@triton.jit
def accumulate_matmul(
    acc, a_ptrs, mask_a, A_STRIDE: tl.constexpr, b_ptrs, mask_b, B_STRIDE: tl.constexpr,
    K: tl.constexpr, BLOCK_K: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr, diagonal_ptr=None, scale=None,
):  # fmt: skip
    """Return ``acc + scale · a diag(diagonal) bᵀ``, with operands in DTYPE and accumulation in fp32.

    ``a_ptrs`` and ``b_ptrs`` point at the first of the K terms of each row and column of ``acc``. ``A_STRIDE`` and
    ``B_STRIDE`` are the strides along K.

    Only b is scaled. On sm_90, a modified left operand stays in registers, and Triton before 3.7 can overwrite them
    while the asynchronous ``wgmma`` of the previous iteration still reads them.
    """
    for start in range(0, K, BLOCK_K):
        offs_k = start + tl.arange(0, BLOCK_K)
        mask_k = offs_k < K
        steps = offs_k.to(tl.int64)
        a = tl.load(a_ptrs[:, None] + steps[None, :] * A_STRIDE, mask_a[:, None] & mask_k[None, :], other=0)
        b = tl.load(b_ptrs[None, :] + steps[:, None] * B_STRIDE, mask_k[:, None] & mask_b[None, :], other=0)
        if diagonal_ptr is not None:
            b = b.to(tl.float32) * tl.load(diagonal_ptr + offs_k, mask_k, other=0).to(tl.float32)[:, None]
        if scale is not None:
            b = b.to(tl.float32) * scale
        acc = dot(a.to(DTYPE), b.to(DTYPE), acc, PRECISION)
    return acc
