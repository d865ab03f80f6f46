"""Runs LoRA and ORFLEX layers through the low-rank op: one layer alone, or an attention block's q, k and v together.

The block calls its projections one after another. The first call computes all of them, which reads x once and
writes its gradient once. A later call takes its output only if nothing that determines it has changed since.
"""

import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fused_peft import _private
from fused_peft.backends import Backend
from fused_peft.layers import base_layers, mask_scope
from fused_peft.layers.adapter import AdapterLinear
from fused_peft.ops.low_rank.op import Projection, apply_projections


def get_unfusable_reason(layer: Any) -> str:
    """Return why a block must call ``layer``, or an empty string if an op over several layers may compute it."""
    if not isinstance(layer, AdapterLinear):
        return "it has no adapter"
    if not layer.has_low_rank_path:
        return "its adapters are neither plain LoRA nor ORFLEX, or have a forced plan"
    if not layer.enabled:
        return "its adapters are disabled"
    if type(layer).forward is not layer.methods[layer.method].forward or base_layers.is_intercepted(layer):
        return "its layers have hooks or a replaced forward"
    return "its layers are offloaded" if "forward" in layer.__dict__ and base_layers.is_offloaded(layer) else ""


def build_projection(layer: Any, tensors: Mapping[str, Any], x: Tensor, backend: Backend) -> Projection:
    """Return the layer's operands for a call on x of ``[tokens, in]``. A base that must be called is left out."""
    path = layer.build_low_rank_path(x, backend)
    if not layer.has_plain_base:
        return Projection(path)
    weight, bias = tensors["weight"], tensors["bias"]
    weight = weight if layer.base_layer is None else layer.layout.to_matrix(weight)
    return Projection(path, weight=weight.to(x.dtype), bias=None if bias is None else bias.to(x.dtype))


@dataclasses.dataclass
class _AttentionCall:
    pending: list[Any]  # the projections that have neither run nor been computed ahead
    context: tuple[Any, ...]
    tensors: list[Any] = dataclasses.field(default_factory=list)  # kept alive, so the ids in the keys are not reused
    outputs: dict[Any, tuple[Tensor, Any]] = dataclasses.field(default_factory=dict)  # with their `_get_call_key`


class _State(threading.local):
    call: _AttentionCall | None = None


_state = _State()


def _get_context() -> tuple[Any, ...]:
    """A checkpoint changes this. Its recomputation repeats only its own layers, so no op may span its boundary."""
    return torch.is_grad_enabled(), _private.get_saved_tensor_hooks(False)


def _get_call_tensors(layer: Any, input: Tensor) -> tuple[Tensor | None, ...]:
    return input, *layer._parameters.values(), mask_scope.get_current_mask() if layer.is_routed else None


def _get_call_key(layer: Any, input: Tensor, dtype: torch.dtype, backend: Backend) -> tuple[Any, ...]:
    tensors = _get_call_tensors(layer, input)
    versions = [tensor if tensor is None else (id(tensor), _private.get_version(tensor)) for tensor in tensors]
    return versions, dtype, backend, layer.training, _get_context()


def call_with_shared_input(
    names: Sequence[str], module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Run ``call``, a call of the attention block ``module``, whose children ``names`` read the same input."""
    if torch.compiler.is_dynamo_compiling():
        return call(*args, **kwargs)
    outer = _state.call
    try:
        _state.call = _AttentionCall([module._modules.get(name) for name in names], _get_context())
        return call(*args, **kwargs)
    finally:
        _state.call = outer


def _take_siblings(call: _AttentionCall, layer: Any, x: Tensor, dtype: torch.dtype) -> list[Any]:
    """Remove ``layer`` from the pending projections, and return those to compute with it."""
    call.pending = [other for other in call.pending if other is not layer]
    if call.context != _get_context() or get_unfusable_reason(layer):
        return []
    siblings = [
        other
        for other in call.pending
        if not get_unfusable_reason(other)
        and (other.in_features, other.layout, other.is_routed) == (layer.in_features, layer.layout, layer.is_routed)
        and other.get_expected_device_and_dtype() == layer.get_expected_device_and_dtype()
        and other.uses_low_rank_op(x.device, x.shape[0])
    ]
    call.pending = [other for other in call.pending if other not in siblings]
    return siblings


def run_low_rank_layer(
    layer: Any,
    input: Tensor,
    dtype: torch.dtype,
    backend: Backend,
    image_mask: Tensor | None = None,
    can_share: bool = True,
) -> Tensor:
    """Return the layer's output for a validated input.

    Args:
        layer: An adapter layer with a low-rank path.
        input: The layer's input.
        dtype: The dtype of the products.
        backend: ``"torch"`` or ``"triton"``.
        image_mask: Bool ``[tokens]``, for an ORFLEX layer.
        can_share: False if the caller passed the mask, which then need not apply to the other projections.
    """
    # An inference tensor has no version counter, so an in-place write between two projections would go undetected.
    call = _state.call if can_share and not torch.compiler.is_dynamo_compiling() and not input.is_inference() else None
    y, key = (None, None) if call is None else call.outputs.pop(layer, (None, None))
    if y is None or key != _get_call_key(layer, input, dtype, backend):
        x = layer._flatten_tokens(input, dtype).contiguous()
        siblings = _take_siblings(call, layer, x, dtype) if call is not None and layer in call.pending else []
        projections = [build_projection(member, member._get_tensors(), x, backend) for member in (layer, *siblings)]
        y, *others = apply_projections(x, image_mask, projections, backend == "triton")
        if call is not None:
            for sibling, output in zip(siblings, others, strict=True):
                call.tensors += _get_call_tensors(sibling, input)
                call.outputs[sibling] = output, _get_call_key(sibling, input, dtype, backend)
    return layer._unflatten_output(y, input) if layer.has_plain_base else layer._add_to_base(input, y)
