"""``down(activation(gate(x)) * up(x))``, with the adapters of those layers inside one op."""

import itertools
from typing import Any

import torch
from torch import Tensor

from fused_peft import _private
from fused_peft.backends import AUTOCAST_DEVICES, select_backend
from fused_peft.layers import base_layers
from fused_peft.layers.low_rank_forward import build_projection, get_unfusable_reason
from fused_peft.layers.orflex import get_token_mask
from fused_peft.ops.gated_mlp.op import GATED_MLP, Operands
from fused_peft.ops.low_rank.op import Projection
from fused_peft.ops.op import needs_custom_op

_NO_PROJECTION = Projection()


def run_gated_mlp(input: Tensor, gate: Any, up: Any, down: Any, activation: str) -> Tensor | None:
    """Compute a gated MLP. A layer that cannot be fused is called as usual.

    Args:
        input: ``[..., in]``.
        gate: The layer whose output goes through the activation.
        up: The other input layer; None if ``gate`` returns gate's columns and then up's.
        down: The output layer.
        activation: A key of `fused_peft.ops.gated_mlp.torch_backend.ACTIVATIONS`.

    Returns:
        ``[..., out]``, or None if no layer can be fused and the block's own ``forward`` must run.
    """
    input_layers = [gate] if up is None else [gate, up]
    fused, is_routed = {}, False  # each fusable layer's tensors
    for layer in itertools.filterfalse(get_unfusable_reason, (*input_layers, down)):
        tensors = fused[layer] = layer._get_tensors()
        is_routed |= layer.is_routed
        if tensors["up"].device != input.device and "forward" in layer.__dict__:  # accelerate would move the input
            return None
        has_other_dtype = tensors["weight"] is not None and tensors["weight"].dtype is not input.dtype
        if has_other_dtype and not torch.is_autocast_enabled(
            AUTOCAST_DEVICES.get(input.device.type, input.device.type)
        ):
            return None  # the block's own forward either casts between the layers or raises
        dtype = layer._validate_input(input.new_empty(0, layer.in_features) if layer is down else input, tensors)
    if (
        not fused
        or next(iter(fused)).skips_preparation(input)
        or (backend := select_backend(input.device, dtype)) == "reference"
    ):
        return None

    x = input.reshape(-1, input.shape[-1]).to(dtype).contiguous()
    projections, output_dtype, called = [_NO_PROJECTION] * 2, dtype, []
    products: list[Tensor | None] = [None, None]
    # In the order of the layers' calls, so that dropout draws the same random numbers.
    for index, layer in enumerate(input_layers):
        if layer in fused:
            projections[index] = build_projection(layer, fused[layer], x, backend)
        if projections[index].weight is None:
            product = layer._base_forward(input) if layer in fused else layer(input)
            output_dtype = product.dtype  # a quantized layer returns its input's dtype, even under autocast
            products[index] = product.reshape(-1, product.shape[-1]).to(x.device, dtype).contiguous()
            called.append(layer.base_layer if layer in fused else layer)
    path, weight, bias = build_projection(down, fused[down], x, backend) if down in fused else _NO_PROJECTION
    if weight is None:
        called.append(down.base_layer if down in fused else down)
    is_eager = not needs_custom_op()
    owns_activations = (
        is_eager and _private.are_saved_tensors_private() and all(map(base_layers.has_private_activations, called))
    )
    h, delta = GATED_MLP(
        Operands(
            x=x if gate in fused or up in fused else None,
            image_mask=get_token_mask(input, None) if is_routed else None,
            gate=projections[0], up=projections[1], g=products[0], u=products[1], down=path,
            activation=activation, owns_activations=owns_activations, use_kernels=backend == "triton",
        )
    )  # fmt: skip
    if weight is not None:
        delta = delta if bias is None else delta + bias
        y = delta.addmm_(h, weight.T) if is_eager else torch.addmm(delta, h, weight.T)
        return y.view(*input.shape[:-1], y.shape[1])
    h = h.view(*input.shape[:-1], h.shape[1]).to(output_dtype)
    return down(h) if path is None else down._add_to_base(h, delta)
