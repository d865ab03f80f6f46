"""A gated MLP with its low-rank paths, up to the down layer's base product.

With the base products g and u of x, and t as in `LowRank`::

    h = activation(g + t_gate B_gate) ⊙ (u + t_up B_up)        delta = t_down B_down

The block's output is the down layer's base product of h, plus delta. That product is left to the caller, so that a
checkpoint's recomputation stops before it. The low-rank terms of gate and up are never written to memory, and h is
not saved: the backward recomputes it from g and u.
"""

import functools
from collections.abc import Collection, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.functional import linear

from fused_peft import _private
from fused_peft.ops.gated_mlp import torch_backend
from fused_peft.ops.low_rank import op as low_rank
from fused_peft.ops.low_rank.op import Projection
from fused_peft.ops.op import Gradients, Op
from fused_peft.triton_kernels.operands import Activation, Bottleneck, LowRank


class Operands(NamedTuple):
    """The activations are contiguous. Each base product is either given, or computed from its projection's weight.

    If ``up`` has no weight and ``u`` is None, the gate layer gives gate's columns and then up's.
    """

    x: Tensor | None  # [tokens, in]; None if gate and up have neither a path nor a weight
    image_mask: Tensor | None  # bool [tokens]: true for an image token
    gate: Projection
    up: Projection
    g: Tensor | None  # [tokens, width]
    u: Tensor | None
    down: LowRank | None
    activation: str
    # No other code holds g, u or the gradient of h, so the last backward may overwrite them.
    owns_activations: bool
    use_kernels: bool


@functools.cache
def _get_backend(use_kernels: bool) -> ModuleType:
    if not use_kernels:
        return torch_backend
    from fused_peft.triton_kernels import gated_activation

    return gated_activation


def _build_activation(
    p: Any, g: Tensor, u: Tensor | None, gate: Bottleneck | None, up: Bottleneck | None
) -> Activation:
    t_gate, up_gate = (None, None) if gate is None else (gate.t, p.gate.path.up)
    t_up, up_up = (None, None) if up is None else (up.t, p.up.path.up)
    return Activation(p.activation, g=g, t_gate=t_gate, up_gate=up_gate, u=u, t_up=t_up, up_up=up_up)


def _forward(p: Any) -> list[Tensor]:
    paths = list(filter(None, (p.gate.path, p.up.path)))
    bottlenecks = low_rank.compute_bottlenecks(p.x, p.image_mask, paths, p.use_kernels)
    products = [linear(p.x, weight, bias) for _, weight, bias in (p.gate, p.up) if weight is not None]
    activation = _build_activation(
        p,
        g=p.g if p.gate.weight is None else products[0],
        u=p.u if p.up.weight is None else products[-1],
        gate=None if p.gate.path is None else bottlenecks[0],
        up=None if p.up.path is None else bottlenecks[-1],
    )
    is_plain_lora = p.down is not None and p.down.scales is None and p.down.bottleneck_mask is None
    h, t_down = _get_backend(p.use_kernels).compute_activation(activation, p.down if is_plain_lora else None)
    if t_down is not None:
        bottlenecks.append(Bottleneck(t_down))
    elif p.down is not None:
        bottlenecks += low_rank.compute_bottlenecks(h, p.image_mask, [p.down], p.use_kernels)
    delta = h.new_empty(0) if p.down is None else bottlenecks[-1].t.mm(p.down.up)
    return [h, delta, *products, *low_rank.flatten_bottlenecks(bottlenecks)]


def _backward(dys: tuple[Tensor, Tensor], p: Any, saved: Sequence[Tensor], needs_grad: Collection[str]) -> Gradients:
    dh, ddelta, remaining = dys[0].contiguous(), dys[1].contiguous(), iter(saved)
    g, u = p.g if p.gate.weight is None else next(remaining), p.u if p.up.weight is None else next(remaining)
    gate, up, down = low_rank.load_bottlenecks(remaining, [p.gate.path, p.up.path, p.down])
    grads: dict[str, Any] = {}
    dz = None
    if down is not None:
        dz, grads["down.mlp"] = low_rank.compute_bottleneck_gradients(
            ddelta, p.image_mask, p.down, down.z, p.use_kernels
        )
        grads["down.up"] = down.t.T.mm(ddelta) if "down.up" in needs_grad else None
    in_place = p.owns_activations and not _private.is_graph_retained()
    grads["g"], grads["u"], h, dup_gate, dup_up, ddown = _get_backend(p.use_kernels).compute_activation_gradients(
        _build_activation(p, g, u, gate, up), dh, dz, p.down, "down.down" in needs_grad, in_place
    )
    grads["down.down"] = ddown if h is None or dz is None else dz.T.mm(h)
    del h
    if dup_gate is not None:
        grads |= {"gate.path.up": dup_gate, "up.path.up": dup_up}
    projections = {"gate": (p.gate, gate, grads["g"]), "up": (p.up, up, grads["u"])}
    missing = set(needs_grad).difference(grads)
    return grads | low_rank.compute_projection_gradients(p.x, p.image_mask, projections, missing, p.use_kernels)


def _allocate_outputs(p: Any) -> list[Tensor]:
    template = p.g if p.x is None else p.x
    tokens, weights = template.shape[0], [weight for _, weight, _ in (p.gate, p.up) if weight is not None]
    width = p.g.shape[1] if p.gate.weight is None else p.gate.weight.shape[0]
    return [
        template.new_empty(tokens, width // 2 if p.u is None and p.up.weight is None else width),
        template.new_empty(0) if p.down is None else template.new_empty(tokens, p.down.up.shape[1]),
        *(template.new_empty(tokens, weight.shape[0]) for weight in weights),
        *low_rank.allocate_bottlenecks(
            template, [path for path in (p.gate.path, p.up.path, p.down) if path is not None]
        ),
    ]


# Returns h and delta.
GATED_MLP = Op("gated_mlp", Operands, _forward, _backward, _allocate_outputs, output_count=2)
