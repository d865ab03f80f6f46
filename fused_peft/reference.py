"""The papers' formulas in plain PyTorch, in their row-vector form. Everything else is tested against these.

Matrices are shaped as in the papers: ``W`` is ``[in, out]``, the transpose of ``nn.Linear``'s weight.
"""

from collections.abc import Callable

import torch
from torch import Tensor

# Added to |u|² so that a zero vector stands for no reflection instead of NaN.
NORM_EPSILON = 1e-30


def householder_product(u: Tensor, x: Tensor) -> Tensor:
    """``x H*`` with ``H* = H_0 ⋯ H_{k-1}`` and ``H_j = I - 2 u_j u_jᵀ`` (ORFLEX, equations 10 and 13)."""
    u = u.to(torch.promote_types(torch.promote_types(u.dtype, x.dtype), torch.float32))
    u = u / (u.square().sum(-1, keepdim=True) + NORM_EPSILON).sqrt()
    for u_j in u.to(x.dtype):
        x = x - 2 * (x @ u_j[:, None]) * u_j
    return x


def srsa(
    x: Tensor, W_down: Tensor, W_up: Tensor, s: float | Tensor, W_l: Tensor | None, lam: Tensor, W_r: Tensor
) -> Tensor:
    """``x (s W_down W_upᵀ + W_l diag(λ) W_rᵀ)`` (SRSA, equation 7, where ``W_l`` is ``W_r`` and s is 1)."""
    lora = ((x @ W_down) * s) @ W_up.T
    return lora if W_l is None else lora + ((x @ W_l) * lam) @ W_r.T


def orflex(
    x: Tensor,
    is_image: Tensor,
    u: Tensor | None,
    Q: Tensor | None,
    R: Callable[[int, Tensor], Tensor],
    B: Tensor,
    s: float,
) -> Tensor:
    """``s R_c(x H* Q_c) B_c`` for each token's modality c: 0 for text, 1 for image (ORFLEX, 11 and 12)."""
    if u is not None:
        x = householder_product(u, x)
    text, image = (R(c, x if Q is None else x @ Q[c]) @ B[c] for c in (0, 1))
    return s * torch.where(is_image[..., None], image, text)
