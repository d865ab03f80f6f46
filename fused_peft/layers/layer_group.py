"""Prepares the operands of several layers in one op, while each layer's gradient behaves as if it were alone.

A layer's *operands* are the tensors that depend only on its parameters, such as SRSA's folded weight.
"""

import dataclasses
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from fused_peft import _private
from fused_peft.backends import Backend

Layer = Any  # an AdapterLinear
Operands = tuple[Any, ...]  # tensors, of which any may be None


class Preparer:
    """One kind of operands. The class itself is the key: a layer lists its preparers in ``group_keys``."""

    # Small operands, such as low-rank factors, are grouped across checkpoints and reused by recomputations.
    is_small: ClassVar[bool] = False

    @staticmethod
    def get_compatibility_key(layer: Layer, device: torch.device, token_count: int) -> Hashable:
        """Return a value that all layers of a group must share, or None if the layer would not use the operands."""
        parameter = layer._parameters.get(layer.adapter_parameter_names[0])
        return parameter.dtype if parameter is not None and parameter.device == device else None

    @staticmethod
    def count_bytes(layer: Layer, dtype: torch.dtype) -> int:
        raise NotImplementedError

    @staticmethod
    def prepare(
        layers: Sequence[Layer], tensors: Sequence[Mapping[str, Any]], dtype: torch.dtype, backend: Backend
    ) -> Sequence[Operands]:
        """Return each layer's differentiable operands. Read the parameters of ``layers[i]`` from ``tensors[i]``."""
        raise NotImplementedError


@dataclasses.dataclass(eq=False)
class ModelCall:
    """The state of one outermost call. The call's graph keeps it alive, so it references no module or tensor."""

    # After a backward inside the call, an optimizer may have changed any parameter without changing its version.
    backward_count: int = 0
    has_checkpoint: bool = False
    reentrant_layer_ids: set[int] = dataclasses.field(default_factory=set)


def get_signatures(layers: Sequence[Layer]) -> list[list[int]]:
    """Return for each layer a value that changes when a parameter is replaced, frozen or updated in place."""
    signatures = []
    for layer in layers:  # loops, because each comprehension costs a Python call
        signature, parameters = [layer.training], [*layer._parameters.values()]
        if layer.has_plain_base and layer._modules:
            parameters += layer.base_layer._parameters.values()
        for tensor in parameters:
            if tensor is not None:
                signature += id(tensor), tensor.requires_grad, 0 if tensor.is_inference() else tensor._version
        signatures.append(signature)
    return signatures


class LayerGroup:
    """Layers that are prepared together.

    The preparation runs on detached aliases of the parameters, in a private graph, and appears in the model's graph as
    one node. Its backward returns None for a layer whose operands were not used, and then frees the private graph. If
    another loss of the same call reaches the node later, it prepares the layers again.
    """

    def __init__(self, preparer: type[Preparer], dtype: torch.dtype, backend: Backend, call: ModelCall) -> None:
        self.preparer, self.dtype, self.backend, self.call = preparer, dtype, backend, call
        # The signature and operands of each layer, by id, while a recomputation may need them.
        self.retained: dict[int, tuple[list[int], Operands]] = {}

    def prepare(self, layers: list[Layer], signatures: list[list[int]]) -> list[Operands]:
        """Return each layer's operands, as outputs of the group's node."""
        self.layer_references, self.signatures = list(map(weakref.ref, layers)), signatures
        graph = _PrivateGraph()
        operands, parameters, private_outputs = graph.build(self, dict(enumerate(layers)))
        self.graph: _PrivateGraph | None = graph
        self.output_owners, self.input_owners = graph.output_owners, graph.input_owners
        outputs = _GroupFunction.apply(self, private_outputs, *parameters)
        if outputs and self.preparer.is_small and not _private.is_in_backward():
            self.retained = dict(zip(map(id, layers), zip(signatures, operands, strict=True), strict=True))
            _retaining_nodes[weakref.ref(outputs[0].grad_fn, _retaining_nodes.pop)] = None
        # Replaces each differentiable operand by the node's output.
        outputs_by_id = dict(zip(map(id, private_outputs), outputs, strict=True))
        return [tuple(map(outputs_by_id.get, map(id, tensors), tensors)) for tensors in operands]

    def compute_gradients(self, output_gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Return a gradient or None for each parameter that `prepare` passed to the node."""
        self.call.backward_count += 1
        owned_gradients, graph = list(zip(self.output_owners, output_gradients, strict=True)), self.graph
        if not _private.is_graph_retained():
            self.graph, self.retained = None, {}
        if not (used := {owner for owner, gradient in owned_gradients if gradient is not None}):
            return [None] * len(self.input_owners)
        if graph is None:
            graph = self._rebuild_graph(sorted(used))
            output_gradients = [gradient for owner, gradient in owned_gradients if owner in used]
        leaves = [leaf for owner, leaf in zip(graph.input_owners, graph.leaves, strict=True) if owner in used]
        graph.output_gradients[:] = output_gradients
        gradients = iter(_private.run_nested_backward(graph.root, leaves))
        return [next(gradients) if owner in used else None for owner in self.input_owners]

    def _rebuild_graph(self, indices: list[int]) -> "_PrivateGraph":
        layers, graph = {index: self.layer_references[index]() for index in indices}, _PrivateGraph()
        for index, layer in layers.items():
            # The first element is `training`, which does not affect the operands.
            if layer is None or get_signatures([layer])[0][1:] != self.signatures[index][1:]:
                raise RuntimeError("an adapter parameter needed for the backward was modified after the forward")
        with torch.enable_grad():
            graph.build(self, layers)
        return graph


class _PrivateGraph:
    """The graph from the parameters' aliases to the operands. It keeps no operand alive."""

    def __init__(self) -> None:
        self.leaves: list[Tensor] = []
        self.output_gradients: list[Tensor | None] = []
        # For each leaf and each differentiable operand, the index of its layer in the group.
        self.input_owners: list[int] = []
        self.output_owners: list[int] = []

    def build(self, group: LayerGroup, layers: dict[int, Layer]) -> tuple[Sequence[Operands], list[Tensor], list[Any]]:
        """Return each layer's operands, the parameter that each leaf aliases, and the differentiable operands."""
        tensors, parameters, outputs = [], [], []
        for index, layer in layers.items():
            tensors.append(layer_tensors := dict(layer._get_tensors()))
            for name, tensor in layer_tensors.items():
                if tensor is not None and tensor.requires_grad:
                    layer_tensors[name] = tensor.detach().requires_grad_()
                    self.leaves.append(layer_tensors[name])
                    self.input_owners.append(index)
                    parameters.append(tensor)
        operands = group.preparer.prepare(list(layers.values()), tensors, group.dtype, group.backend)
        for index, layer_operands in zip(layers, operands, strict=True):
            for tensor in layer_operands:
                if tensor is not None and tensor.requires_grad:
                    outputs.append(tensor)
                    self.output_owners.append(index)
        self.root = _InjectGradients.apply(self.output_gradients, parameters[0].device, *outputs)
        return operands, parameters, outputs


class _InjectGradients(torch.autograd.Function):
    """The root of a private graph. Its backward ignores its argument, and empties the ``gradients`` list instead."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor | None], device: torch.device, *operands: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.empty(0, device=device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients[:] = tuple(ctx.gradients), []
        return None, None, *gradients


class _GroupFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: LayerGroup, operands: list[Tensor], *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.group = group
        ctx.set_materialize_grads(False)
        return tuple(map(Tensor.detach, operands))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.group.compute_gradients(gradients)


# Weak references to the nodes of the groups with small operands, in the order of their creation.
_retaining_nodes: dict[weakref.ref[Any], None] = {}


def find_retained_operands(layer: Layer, preparer: type[Preparer], dtype: torch.dtype | None) -> Operands | None:
    """In a non-reentrant checkpoint's recomputation, return the operands that the forward used, if they are alive."""
    for reference in reversed(list(_retaining_nodes)) if _private.is_in_recomputation() else ():
        if (node := reference()) is not None and node.group.preparer is preparer and node.group.dtype is dtype:
            signature, operands = node.group.retained.get(id(layer), (None, None))
            # A node outside the running backward may be older than a fused optimizer step, which changes no version.
            if operands and [signature] == get_signatures([layer]) and _private.will_run_node(node):
                return operands
    return None
