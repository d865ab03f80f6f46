"""A chain of Householder reflections as one differentiable op, and its two passes for use in other ops."""

from collections.abc import Collection, Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from fused_peft import reference
from fused_peft.backends import select_backend
from fused_peft.ops.dense import FLOAT_DTYPES
from fused_peft.ops.householder import cuda_backend, torch_backend
from fused_peft.ops.op import Gradients, Op


class _Operands(NamedTuple):
    u: Tensor
    x: Tensor
    transpose: bool
    use_kernels: bool


def householder_product(u: Tensor, x: Tensor) -> Tensor:
    """``x @ H_0 @ ... @ H_{k-1}`` with ``H_j = I - 2 u_j u_jᵀ / |u_j|²``, in the shape and dtype of ``x``.

    Args:
        u: The vectors, ``[k, m]``, or ``[batch, k, m]`` for one chain per batch item. A zero vector is the identity.
        x: ``[..., m]``, or ``[batch, ..., m]`` if ``u`` has a batch axis.

    Raises:
        TypeError: An argument is not a floating-point tensor.
        ValueError: The shapes or the devices of ``u`` and ``x`` do not match.
    """
    _validate_inputs(u, x)
    backend = select_backend(x.device, x.dtype)
    if backend == "reference":
        return (reference.householder_product if u.ndim == 2 else torch.vmap(reference.householder_product))(u, x)
    batch, rows = u.shape[:-2], x.shape[u.ndim - 2 : -1].numel()
    return reflect_rows(u, x.reshape(*batch, rows, x.shape[-1]), transpose=False, use_kernels=backend == "triton").view(
        x.shape
    )


def reflect_rows(u: Tensor, x: Tensor, *, transpose: bool, use_kernels: bool) -> Tensor:
    """Return ``x H*``, or ``x H*ᵀ`` if ``transpose``, without validation. ``use_kernels`` allows the CUDA extension.

    ``u`` is ``[k, m]`` and ``x`` is ``[rows, m]``, or both have a leading batch axis.
    """
    return _HOUSEHOLDER_PRODUCT(_Operands(u, x, transpose, use_kernels and cuda_backend.can_use_cuda_kernels(u, x)))


def reflect_forward(u: Tensor, x: Tensor, *, transpose: bool, use_kernels: bool) -> Tensor:
    """`reflect_rows` without autograd, for use inside another op: autocast must be off."""
    return _get_backend(use_kernels and cuda_backend.can_use_cuda_kernels(u, x)).forward(u, x, transpose)


def reflect_backward(u: Tensor, x: Tensor, dy: Tensor, *, transpose: bool, use_kernels: bool) -> tuple[Tensor, Tensor]:
    """Return ``(du, dx)`` for `reflect_forward`. ``du`` is fp32, or fp64 if ``x`` is."""
    return _get_backend(use_kernels and cuda_backend.can_use_cuda_kernels(u, x)).backward(
        u, x, dy.to(x.dtype), transpose, True
    )


def _get_backend(use_kernels: bool) -> ModuleType:
    return cuda_backend if use_kernels else torch_backend


def _validate_inputs(u: Tensor, x: Tensor) -> None:
    for name, tensor in (("u", u), ("x", x)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.dtype not in FLOAT_DTYPES:
            raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}")
    if u.ndim not in (2, 3) or u.shape[-1] == 0:
        raise ValueError(f"u must be [k, m] or [batch, k, m], one vector per row, with m > 0; got {tuple(u.shape)}")
    if x.ndim < u.ndim - 1 or x.shape[-1] != u.shape[-1] or x.shape[: u.ndim - 2] != u.shape[:-2]:
        expected = ", ".join(map(str, (*u.shape[:-2], "...", u.shape[-1])))
        raise ValueError(f"x must be [{expected}] as u is {tuple(u.shape)}; got {tuple(x.shape)}")
    if u.device != x.device:
        raise ValueError(f"u and x must be on one device; u is on {u.device} and x on {x.device}")


def _forward(p: _Operands) -> list[Tensor]:
    return [_get_backend(p.use_kernels).forward(p.u, p.x, p.transpose)]


def _backward(dy: Tensor, p: _Operands, saved: Sequence[Tensor], needs_grad: Collection[str]) -> Gradients:
    backend = _get_backend(p.use_kernels)
    if "u" not in needs_grad:
        return {"x": backend.forward(p.u, dy, not p.transpose)}
    du, dx = backend.backward(p.u, p.x, dy, p.transpose, "x" in needs_grad)
    return {"u": du, "x": dx}


def _allocate_outputs(p: _Operands) -> list[Tensor]:
    return [p.x.new_empty(p.x.shape)]


_HOUSEHOLDER_PRODUCT = Op("householder_product", _Operands, _forward, _backward, _allocate_outputs)
