"""The Householder chain in compact WY form, from PyTorch primitives. Operands are matrices or batches of them.

With the vectors as the rows of ``V``, of any length, ``H* = I - Vᵀ T V``. ``T`` is the inverse of ``S``, the
upper triangle of ``V Vᵀ`` with its diagonal halved; that diagonal normalizes the vectors::

    p = x Vᵀ T       y = x - p V
    q = dy Vᵀ Tᵀ     dx = dy - q V     dV = M V - pᵀ dy - qᵀ x

``M`` is the symmetric matrix with the upper triangle of ``pᵀq``. For ``x H*ᵀ``, transpose ``T`` and swap the
triangles.
"""

import torch
from torch import Tensor

from fused_peft.ops.dense import get_accumulation_dtype
from fused_peft.reference import NORM_EPSILON


def forward(u: Tensor, x: Tensor, transpose: bool) -> Tensor:
    v, T, _ = _compute_wy_factors(u, x.dtype)
    return _subtract_product(x, _compute_coefficients(x, v, T.mT if transpose else T), v)


def backward(u: Tensor, x: Tensor, dy: Tensor, transpose: bool, needs_dx: bool) -> tuple[Tensor, Tensor | None]:
    """Return ``(du, dx)``. ``du`` is fp32 or fp64."""
    v, T, scale = _compute_wy_factors(u, x.dtype)
    p, q = _compute_coefficients(x, v, T.mT if transpose else T), _compute_coefficients(dy, v, T if transpose else T.mT)
    dx = _subtract_product(dy, q, v) if needs_dx else None
    outer = (p.mT @ dy).to(T.dtype).add_(q.mT @ x)
    if scale is not None:  # M is up to sqrt(m) times larger than dV, and would overflow fp16 first
        p, q = p.float(), q.float()
    M = (q.mT @ p if transpose else p.mT @ q).to(T.dtype)
    dv = ((M.triu() + M.triu(1).mT) @ v.to(T.dtype)).sub_(outer)
    return (dv if scale is None else dv.mul_(scale)), dx


def _compute_wy_factors(u: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return ``V`` in ``dtype``, ``T`` in fp32 or fp64, and the scale of each row of ``V`` if it is not ``u``."""
    (k, width), accumulation_dtype = u.shape[-2:], get_accumulation_dtype(dtype)
    scale = None
    if dtype == torch.float16:  # only unit vectors are guaranteed to fit its range
        scale = u.float().square().sum(-1, keepdim=True).add_(NORM_EPSILON).rsqrt_()
        u = u * scale
    v = u.to(dtype)
    # T describes the vectors as rounded, so H* stays orthogonal. Many vectors in few dimensions overlap, and
    # an fp32 S then doubles the error of an fp32 result.
    is_ill_conditioned = dtype == torch.float32 and 8 * k > width and not v.is_mps
    rounded = v.to(torch.float64 if is_ill_conditioned else accumulation_dtype)
    S = rounded @ rounded.mT
    S.diagonal(0, -2, -1).add_(NORM_EPSILON if scale is None else scale[..., 0].square() * NORM_EPSILON).mul_(0.5)
    T = torch.linalg.solve_triangular(S, torch.eye(k, dtype=S.dtype, device=S.device), upper=True)
    return v, T.to(accumulation_dtype), scale


def _compute_coefficients(x: Tensor, v: Tensor, T: Tensor) -> Tensor:
    """Return ``x Vᵀ T``."""
    return ((x @ v.mT).to(T.dtype) @ T).to(x.dtype)


def _subtract_product(x: Tensor, p: Tensor, v: Tensor) -> Tensor:
    return (torch.addmm if x.dim() == 2 else torch.baddbmm)(x, p, v, alpha=-1)
