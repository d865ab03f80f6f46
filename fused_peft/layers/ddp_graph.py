"""Lets default DDP finish a step in which some adapter layers do not contribute to the loss.

DDP waits for every parameter's gradient accumulator to run. When the backward starts, the accumulators that it will
not reach are run with an undefined gradient, which DDP reduces as zeros. The model's outputs are not changed.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from fused_peft import _private

_METADATA_KEY = "fused_peft.reported_in_backward"


def report_unused_layers(layers: list[Any], output: Any) -> None:
    """Make the backward from ``output`` report to DDP those of ``layers`` that it does not reach."""
    if _private.needs_plain_operators():
        return
    trainable = [[p for p in layer._parameters.values() if p is not None and p.requires_grad] for layer in layers]
    for node in _private.get_output_nodes(output):
        node.register_prehook(functools.partial(_run_unused_accumulators, trainable))


def _run_unused_accumulators(parameters_by_layer: list[list[Tensor]], gradients: Any) -> None:
    if not _private.is_in_full_backward():
        return
    unused, backward_id = dict[Tensor, None](), _private.get_backward_id()
    with torch.enable_grad():
        for parameters in filter(None, parameters_by_layer):
            accumulator: Any = get_gradient_edge(parameters[-1]).node
            # One backward may include several calls of the model, and DDP accepts one report for each parameter.
            if not _private.will_run_node(accumulator) and accumulator.metadata.get(_METADATA_KEY) != backward_id:
                accumulator.metadata[_METADATA_KEY] = backward_id
                unused |= dict.fromkeys(parameters)
        parameters_by_layer.clear()  # the call's other outputs have nothing left to report
        if unused:
            AttachParameters.apply(*unused).backward()


class AttachParameters(torch.autograd.Function):
    """Returns a scalar whose backward reaches the parameters, and gives them no gradient."""

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        return parameters[0].new_empty(())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)
