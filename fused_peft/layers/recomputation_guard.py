"""Rejects a checkpointed backward whose recomputation would run another adapter than the forward did."""

import functools
import weakref
from typing import Any

from torch import nn

from fused_peft import _private


def guard_backward(module: nn.Module, layers: list[Any], output: Any) -> None:
    """Record the state of ``layers`` at the end of a call of ``module``, and check it when the backward starts."""
    states = [(weakref.ref(layer), _get_parameter_id(layer), layer.enabled) for layer in layers]
    check = functools.partial(_check_states, weakref.ref(module), states)
    # Inside a reentrant checkpoint the output has no graph, and the checkpoint's own node starts the recomputation.
    function_nodes = _private.get_running_function_nodes() if _private.is_in_function_forward() else []
    for node in [node for node in function_nodes if node.next_functions] or _private.get_output_nodes(output):
        node.register_prehook(check)


def _get_parameter_id(layer: Any) -> int:
    return id(layer._parameters.get(layer.adapter_parameter_names[0]))


def _check_states(module_reference: Any, states: list[tuple[Any, int, bool]], gradients: Any) -> None:
    if (module := module_reference()) is None:
        return
    layers = [child for child in module.modules() if "group_keys" in child.__dict__]
    # Switching to another adapter and back creates new layers with the original parameters.
    layers_by_id = {key: layer for layer in layers for key in (id(layer), _get_parameter_id(layer))}
    for layer_reference, parameter_id, enabled in states:
        if (layer := layers_by_id.get(id(layer_reference())) or layers_by_id.get(parameter_id)) is None:
            raise RuntimeError(
                "the active adapter changed between a checkpointed forward and its backward, which runs the forward "
                "again. Call backward() before set_adapter, load_adapter, merge or unload"
            )
        if layer.enabled != enabled:
            raise RuntimeError(
                "a checkpointed forward and its backward, which runs the forward again, must both be inside or both "
                "be outside fused_peft.disabled()"
            )
