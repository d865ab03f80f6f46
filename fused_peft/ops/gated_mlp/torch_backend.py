"""A gated MLP's activation in PyTorch. The Triton kernels have the same contracts; see `Activation`."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from fused_peft.ops.low_rank.torch_backend import apply_input_dropout
from fused_peft.triton_kernels.operands import Activation, ActivationGradients, LowRank

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": functools.partial(gelu, approximate="tanh"),
}
_BACKWARDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": torch.ops.aten.silu_backward,
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": functools.partial(torch.ops.aten.gelu_backward, approximate="tanh"),
}


def compute_activation(p: Activation, down: LowRank | None) -> tuple[Tensor, Tensor | None]:
    """Return h of ``[tokens, width]``. A backend may also return ``dropout(h) downᵀ`` for the LoRA path ``down``."""
    g, u = _add_paths(p)
    return ACTIVATIONS[p.function](g).mul_(u).contiguous(), None


def compute_activation_gradients(
    p: Activation, dh: Tensor, dz: Tensor | None, down: LowRank | None, needs_h: bool, in_place: bool
) -> ActivationGradients:
    """Back-propagate through the activation.

    Args:
        p: The forward's operands.
        dh: ``[tokens, width]``, the gradient of h through the down layer's base product.
        dz: ``[tokens, columns]``, the gradient of ``dropout(h) downᵀ``; None if the down layer has no path.
        down: That path.
        needs_h: Whether the gradient of ``down.down`` is needed.
        in_place: Whether the results may overwrite ``p.g``, ``p.u`` and ``dh``.
    """
    (g, u), h = _add_paths(p), None
    activated = ACTIVATIONS[p.function](g)
    if dz is not None and down is not None:
        dh = apply_input_dropout(dz @ down.down, down.dropout_seeds, down.dropout).add_(dh)
        h = apply_input_dropout(activated * u, down.dropout_seeds, down.dropout) if needs_h else None
    dg, du = _BACKWARDS[p.function](dh * u, g), activated.mul_(dh)
    return ActivationGradients(torch.cat([dg, du], 1), None, h) if p.u is None else ActivationGradients(dg, du, h)


def _add_paths(p: Activation) -> tuple[Tensor, ...]:
    """Return the outputs of the gate and up layers."""
    g = p.g if p.t_gate is None or p.up_gate is None else torch.addmm(p.g, p.t_gate, p.up_gate)
    if p.u is None:
        return g.chunk(2, 1)
    return g, p.u if p.t_up is None or p.up_up is None else torch.addmm(p.u, p.t_up, p.up_up)
