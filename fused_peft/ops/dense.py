"""Dtype helpers, and the dense matmuls that every op leaves to the BLAS library."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from fused_peft import _private

HALF_DTYPES = (torch.bfloat16, torch.float16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)
# The dtypes for which this CPU has no native matmul. PyTorch's fallback is 6 to 150 times slower than fp32.
EMULATED_DTYPES = set(filter(_private.is_emulated_on_cpu, HALF_DTYPES))


def has_emulated_dtype(values: Iterable[Any]) -> bool:
    """Whether any of ``values`` is a CPU tensor with a dtype in `EMULATED_DTYPES`."""
    return any(isinstance(value, Tensor) and value.is_cpu and value.dtype in EMULATED_DTYPES for value in values)


def upcast_emulated(values: Iterable[Any]) -> list[Any]:
    """Return ``values`` with each tensor and dtype of `EMULATED_DTYPES` converted to fp32."""
    results = list(values)
    for index, value in enumerate(results):
        if isinstance(value, Tensor) and value.dtype in EMULATED_DTYPES:
            results[index] = value.float()
        elif isinstance(value, torch.dtype) and value in EMULATED_DTYPES:
            results[index] = torch.float32
    return results


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """``tensor.to(dtype)``, several times faster if the dtype already matches."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def get_accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.float64 else torch.float32


def sum_outer_products(a: Tensor, b: Tensor) -> Tensor:
    """Return ``aᵀ b`` for ``[..., tokens, ·]``. The result for fp16 is fp32: it would overflow under loss scaling."""
    product = torch.mm if a.dim() == 2 else torch.bmm
    if a.dtype is not torch.float16:
        return product(a.mT, b)
    if a.is_cuda and a.shape[-2] and not torch.backends.cuda.matmul.allow_fp16_accumulation:
        return product(a.mT, b, out_dtype=torch.float32)
    return product(a.mT.float(), b.float())


def compute_base_gradients(x: Tensor, dy: Tensor, needs_grad: Collection[str]) -> dict[str, Tensor | None]:
    """Return the gradients of the base ``weight`` and ``bias``, or None for one that is not in ``needs_grad``."""
    return {
        "weight": sum_outer_products(dy, x) if "weight" in needs_grad else None,
        "bias": dy.sum(0) if "bias" in needs_grad else None,
    }
