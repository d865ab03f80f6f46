"""Detects which rows of a tensor have changed, from one hash per row. docs/adapter-format.md specifies the hash.

Version counters miss writes through ``.data`` and by fused optimizers. Integer arithmetic gives the same hash on
every device.
"""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fused_peft.compat import distributed
from fused_peft.ops.dense import FLOAT_DTYPES

# A CPU's chunk fits in its cache; a GPU's is large enough to amortize the launches.
_CPU_CHUNK_BYTES, _GPU_CHUNK_BYTES = 2**20, 2**25
_MAX_ROW_LENGTH = 2**18
# Stands for a tensor's sign bits in place of a dtype. No cast between floating-point dtypes changes them.
SIGN_BITS = "sign bits"
_SIGN_MASK = 0x8000_8000_8000_8000 - 2**64  # of four bf16 values in an int64


def is_readable(tensor: Tensor) -> bool:
    """Return False for an offloaded, lazy, sparse or quantized tensor."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) or distributed.is_sharded(tensor)
    return is_plain and not tensor.is_meta and tensor.layout is torch.strided and not tensor.is_quantized


def get_row_count(shape: tuple[int, ...]) -> int:
    return shape[0] if shape else 1


@dataclasses.dataclass
class RowHashes:
    """The row hashes of a tensor in its own dtype, in each dtype that a cast could round it to, and of `SIGN_BITS`."""

    shape: tuple[int, ...]
    rows: dict[Any, np.ndarray]  # not tensors, which torch.load's map_location would move

    def find_first_changed_row(self, tensor: Tensor) -> int | None:
        """Return the first changed, added or removed row; None if ``tensor`` is unchanged or was only cast."""
        if tensor.dim() != len(self.shape) or tensor.shape[1:] != self.shape[1:]:
            return 0
        common_count, first_row = min(get_row_count(self.shape), get_row_count(tensor.shape)), 0
        # The tensor may have been rounded to a narrower dtype than its current one.
        for dtype in sorted(self.rows, key=lambda dtype: dtype is not tensor.dtype):
            if dtype is tensor.dtype or (tensor.dtype in FLOAT_DTYPES and dtype in FLOAT_DTYPES):
                hashes = _hash_rows(tensor, [dtype], detect_rounding=True)[0, :common_count].numpy()
                first_row = max(first_row, int((hashes == self.rows[dtype][:common_count]).cumprod().sum()))
            if first_row == common_count:
                return None if tensor.shape == self.shape else common_count
        return first_row


def compute_row_hashes(tensor: Tensor) -> RowHashes:
    """Hash the tensor in one pass over its memory. For a sharded tensor, every rank must call this."""
    tensor = distributed.get_full_tensor(tensor)
    narrower = [dtype for dtype in FLOAT_DTYPES if tensor.dtype in FLOAT_DTYPES and dtype.itemsize <= tensor.itemsize]
    dtypes = list(dict.fromkeys([tensor.dtype, *narrower, *([SIGN_BITS] if narrower else [])]))
    return RowHashes(tuple(tensor.shape), dict(zip(dtypes, _hash_rows(tensor, dtypes).numpy(), strict=True)))


def _hash_rows(tensor: Tensor, dtypes: list[Any], detect_rounding: bool = False) -> Tensor:
    """Return ``[len(dtypes), rows]`` on the CPU. With ``detect_rounding``, a row that the cast rounds hashes apart."""
    if tensor.dim() > 2 and math.prod(tensor.shape[1:]) > _MAX_ROW_LENGTH:  # as in a stack of experts
        line_hashes = _hash_rows(tensor.flatten(0, -2), dtypes, detect_rounding).view(len(dtypes) * len(tensor), -1)
        return _hash_rows(line_hashes, [torch.int64]).view(len(dtypes), -1)
    rows = tensor.detach().reshape(get_row_count(tensor.shape), math.prod(tensor.shape[1:]))
    hashes = torch.zeros(len(dtypes), len(rows), dtype=torch.int64, device=rows.device)
    chunk_bytes = _CPU_CHUNK_BYTES if rows.is_cpu else _GPU_CHUNK_BYTES
    step = max(chunk_bytes // max(rows.shape[1] * rows.itemsize, 1), 1)
    for start in range(0, len(rows) if rows.numel() else 0, step):
        chunk = rows[start : start + step]
        for index, dtype in enumerate(dtypes):
            words = _view_as_words(rounded := chunk.to(torch.bfloat16 if dtype == SIGN_BITS else dtype))
            words = words & _SIGN_MASK if dtype == SIGN_BITS else words
            # Without the shift, two flips of the top bit would cancel.
            sums = (words >> 32).bitwise_xor_(words).mul_(_get_multipliers(words.shape[1], words.device)).sum(1)
            if detect_rounding and dtype is not chunk.dtype:
                sums += (rounded.to(chunk.dtype) != chunk).any(1)
            hashes[index, start : start + step] = sums
    return hashes.cpu()


def _view_as_words(rows: Tensor) -> Tensor:
    """Return each row's bytes as 64-bit integers, padded with zeros."""
    padding = -rows.shape[1] % max(8 // rows.itemsize, 1)
    if padding or not rows.is_contiguous() or rows.storage_offset() * rows.itemsize % 8:
        rows = torch.cat([rows, rows.new_zeros(len(rows), padding)], 1)
    return rows.flatten().view(torch.int64).view(len(rows), -1)


@functools.lru_cache(maxsize=16)
def _get_multipliers(count: int, device: torch.device) -> Tensor:
    return torch.from_numpy(np.frombuffer(np.random.RandomState(0).bytes(8 * count), "<i8") | 1).to(device)
