"""Caches the layers' operands for one call of their model. An entry never serves a later call.

The first layer that needs its operands prepares them for all compatible layers, as one `LayerGroup`. A layer that
finds no open cache, or cannot join a group, is prepared alone by the same code, so the results are the same.
"""

import functools
import math
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from fused_peft import _private
from fused_peft.backends import AUTOCAST_DEVICES, Backend, select_backend
from fused_peft.layers import ddp_graph, recomputation_guard
from fused_peft.layers.layer_group import (
    Layer,
    LayerGroup,
    ModelCall,
    Operands,
    Preparer,
    find_retained_operands,
    get_signatures,
)

# The limit on one group's operands, and so on their gradients. It also limits the folded weights of `generate`.
MAX_BYTES = 2**28
# A kernel takes the address of each layer's weight as an argument.
MAX_LAYERS = 128

# A layer's operands and their dtype; the device type and its autocast dtype or False; the layer's signature; and its
# parameters, which are kept alive so that the ids in the signature stay unique.
_Entry = tuple[Operands, torch.dtype, str, torch.dtype | bool, list[int], list[Any]]


class WeightCache:
    """The operands prepared during the call of ``module``.

    They are valid only in the grad mode and under the saved-tensor hooks with which the call began. A submodule that
    runs in a checkpoint therefore opens a nested cache, which frees its large operands when the submodule returns.
    """

    def __init__(self, module: nn.Module, outer: "WeightCache | None", is_generate: bool) -> None:
        self.modules: dict[Any, None] = {}
        stack: list[Any] = [module]
        while stack:  # module.modules() would cost several Python calls for each submodule
            if (child := stack.pop()) is not None and child not in self.modules:
                self.modules[child] = None
                stack += reversed(child._modules.values())
        self.layers = [child for child in self.modules if "group_keys" in child.__dict__]
        self.is_generate, self.grad_enabled = is_generate, torch.is_grad_enabled() and not is_generate
        self.backward_id = _private.get_backward_id()
        self.context = self.grad_enabled, _private.get_saved_tensor_hooks(False), self.backward_id
        is_nested = outer is not None and module in outer.modules and outer.backward_id == self.backward_id
        self.outer = outer if is_nested else None
        self.call: ModelCall = self.outer.call if self.outer else ModelCall()
        self.ddp = _private.get_active_ddp_module() if self.grad_enabled else None
        self.record_checkpoint(self.layers)
        self.clear()

    def clear(self) -> None:
        self.entries: dict[tuple[Layer, type[Preparer]], _Entry] = {}
        self.last_groups: dict[Any, list[Layer]] = {}  # for eviction: the last group and the last single layer of a key
        self.generate_byte_count, self.backward_count = 0, self.call.backward_count
        self.pending = dict.fromkeys(self.layers)  # the layers that may still join a group, in order
        if self.grad_enabled:
            # A group's node runs the gradient accumulators of all its layers. A parameter's hook would get None for an
            # unused layer, and DDP would get a second report for a layer that then runs in a reentrant checkpoint.
            hooked_layers = _private.find_modules_with_parameter_hooks(self.layers)
            # A recomputation runs outside DDP's forward, and must form the same groups.
            is_in_ddp_graph = self.ddp is not None and not _private.is_in_non_reentrant_checkpoint()
            for layer in self.layers:
                if layer in hooked_layers or (is_in_ddp_graph and not layer.has_run_in_ddp_graph):
                    del self.pending[layer]

    def get_owner(self, layer: Layer, preparer: type[Preparer]) -> "WeightCache | None":
        """Return the cache that stores these operands in the current autograd state, if there is one."""
        cache, grad_enabled = self, torch.is_grad_enabled()
        if self.backward_id != _private.get_backward_id():
            return None
        if self.context != (grad_enabled, _private.get_saved_tensor_hooks(False), self.backward_id):
            self.record_checkpoint([layer])
            if grad_enabled != self.grad_enabled or not preparer.is_small:
                self.pending.pop(layer, None)
                return None
        while preparer.is_small and cache.outer is not None and cache.outer.grad_enabled == grad_enabled:
            cache = cache.outer
        if cache.backward_count != self.call.backward_count:
            cache.clear()
        return cache

    def record_checkpoint(self, layers: list[Layer]) -> None:
        is_reentrant = _private.is_in_function_forward()
        self.call.has_checkpoint |= is_reentrant or _private.is_in_non_reentrant_checkpoint()
        if is_reentrant:
            self.call.reentrant_layer_ids.update(map(id, layers))

    def prepare_group(
        self, first: Layer, preparer: type[Preparer], device: torch.device, dtype: torch.dtype, backend: Backend,
        token_count: int,
    ) -> Operands:  # fmt: skip
        """Prepare ``first`` together with the pending layers that are compatible with it, and return its operands."""
        # Without gradients, small operands take no more memory than the adapter itself.
        max_bytes = math.inf if preparer.is_small and not self.grad_enabled else MAX_BYTES - self.generate_byte_count
        candidates = self.pending if first in self.pending else ()
        layers, byte_count = _select_group(first, candidates, preparer, device, dtype, token_count, max_bytes)
        if not layers:
            layers, byte_count = [first], preparer.count_bytes(first, dtype)
        if not preparer.is_small and not self.is_generate:  # the previous group's layers have run by now
            slot = preparer, first.group_keys.get(preparer), len(layers) > 1
            for layer in self.last_groups.get(slot, ()):
                self.entries.pop((layer, preparer), None)
            self.last_groups[slot] = layers
        elif not preparer.is_small and byte_count <= max_bytes:
            self.generate_byte_count += byte_count
        if self.ddp is not None:
            first.has_run_in_ddp_graph = True
        signatures = get_signatures(layers)
        trainable_parameters = [p for p in first._parameters.values() if p is not None and p.requires_grad]
        has_graph = self.grad_enabled and bool(trainable_parameters)
        if has_graph and len(layers) > 1:
            prepare = functools.partial(LayerGroup(preparer, dtype, backend, self.call).prepare, layers, signatures)
        else:
            prepare = functools.partial(_prepare_layers, layers, preparer, dtype, backend)
        # A checkpoint must save the same tensors, however its forward and its recomputation group the layers.
        operands = _private.run_outside_checkpoint(prepare)
        # A single layer's graph supports one backward, so each of its calls needs its own.
        is_stored = byte_count <= max_bytes and (len(layers) > 1 or not has_graph)
        device_type = AUTOCAST_DEVICES.get(device.type, device.type)
        autocast = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)
        for layer, layer_operands, signature in zip(layers, operands, signatures, strict=True):
            self.pending.pop(layer, None)
            if is_stored:
                parameters = list(map(layer._parameters.get, layer.adapter_parameter_names))
                self.entries[layer, preparer] = layer_operands, dtype, device_type, autocast, signature, parameters
        return operands[0]

    def close(self, module: nn.Module, output: Any) -> None:
        if self.outer is not None:
            for layer in self.layers:
                if layer not in self.pending or not self.grad_enabled:
                    self.outer.pending.pop(layer, None)
            return
        if self.call.has_checkpoint and self.backward_id == -1:
            recomputation_guard.guard_backward(module, self.layers, output)
        if self.ddp is not None and not self.ddp.find_unused_parameters:
            # A reentrant checkpoint accumulates its layers' gradients itself, and DDP accepts each only once.
            reentrant_ids = self.call.reentrant_layer_ids
            ddp_graph.report_unused_layers([layer for layer in self.layers if id(layer) not in reentrant_ids], output)


# The cache of compiled code: the id of the graph that created it, and a list of (layer, preparer, dtype, operands).
# Not a dict, because Dynamo would guard on its keys. Code after a graph break must ignore it: that code is reused for
# other layers, with no guard on which entry belongs to which layer.
TracedCache = tuple[str, list[tuple[Layer, type[Preparer], torch.dtype, Operands]]]


class _State(threading.local):
    __slots__ = ()  # otherwise Dynamo writes to a __dict__ that no thread reads

    def __init__(self) -> None:
        # Not a class attribute: Dynamo in torch 2.11 would read that instead of the thread's value.
        self.cache: WeightCache | TracedCache | None = None


state = _State()


def _is_from_current_trace(cache: Any) -> bool:
    return isinstance(cache, tuple) and cache[0] == _private.get_trace_id()


def _prepare_layers(layers: list[Layer], preparer: type[Preparer], dtype: torch.dtype, backend: Backend) -> Any:
    return preparer.prepare(layers, [layer._get_tensors() for layer in layers], dtype, backend)


def _select_group(
    first: Layer, candidates: Iterable[Layer], preparer: type[Preparer], device: torch.device, dtype: torch.dtype,
    token_count: int, max_bytes: float,
) -> tuple[list[Layer], int]:  # fmt: skip
    """Return ``first`` and the compatible candidates that fit, and their bytes; none if ``first`` cannot join."""
    layers: list[Layer] = []
    total_bytes, bytes_by_shape, group_key, first_key = 0, {}, first.group_keys.get(preparer), None
    for layer in (first, *candidates) if group_key is not None else ():
        if layers and (layer is first or layer.group_keys.get(preparer) != group_key):
            continue
        # Under hooks, offloading or FSDP2, a layer's parameters may exist only during its own call.
        attributes = layer.__dict__
        is_managed = layer._forward_pre_hooks or "forward" in attributes or _private.FSDP_ATTRIBUTE in attributes
        key = preparer.get_compatibility_key(layer, device, token_count) if layer.enabled and not is_managed else None
        # A frozen layer in a trainable group would start a graph, and so save activations.
        is_trainable = False
        for parameter in layer._parameters.values():
            is_trainable = is_trainable or (parameter is not None and parameter.requires_grad)
        if layer is first:
            if key is None:
                break
            first_key = key, is_trainable
        elif (key, is_trainable) != first_key:
            continue
        if (shape := (layer.in_features, layer.out_features)) not in bytes_by_shape:
            bytes_by_shape[shape] = preparer.count_bytes(layer, dtype)
        if layers and (total_bytes + bytes_by_shape[shape] > max_bytes or len(layers) == MAX_LAYERS):
            break
        layers.append(layer)
        total_bytes += bytes_by_shape[shape]
    return layers, total_bytes


def get_cached_operands(layer: Layer, preparer: type[Preparer], dtype: torch.dtype | None = None) -> Operands | None:
    """Return the layer's operands if they are cached and valid. ``dtype=None`` accepts any dtype in eager mode."""
    cache: Any = state.cache
    if torch.compiler.is_dynamo_compiling():
        for other, other_preparer, other_dtype, operands in cache[1] if _is_from_current_trace(cache) else ():
            if other is layer and other_preparer is preparer and other_dtype is dtype:
                return operands
        return None
    backward_id = _private.get_backward_id()
    if preparer.is_small and backward_id != -1 and (retained := find_retained_operands(layer, preparer, dtype)):
        return retained
    if not isinstance(cache, WeightCache):
        return None
    context = torch.is_grad_enabled(), _private.get_saved_tensor_hooks(False), backward_id
    if preparer.is_small or context != cache.context or cache.backward_count != cache.call.backward_count:
        cache = cache.get_owner(layer, preparer)
    if cache is None or (entry := cache.entries.get((layer, preparer))) is None:
        return None
    operands, entry_dtype, device_type, autocast, signature, _ = entry
    has_same_autocast = autocast is (torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type))
    is_valid = dtype in (None, entry_dtype) and has_same_autocast and [signature] == get_signatures([layer])
    return operands if is_valid else None


def get_or_prepare_operands(
    layer: Layer, preparer: type[Preparer], device: torch.device, dtype: torch.dtype, backend: Backend,
    token_count: int = 0,
) -> Operands:  # fmt: skip
    """Return the layer's operands. ``token_count`` is passed to `Preparer.get_compatibility_key` for each layer."""
    if (operands := get_cached_operands(layer, preparer, dtype)) is not None:
        return operands
    is_eager = not torch.compiler.is_dynamo_compiling()
    if is_eager and isinstance(cache := state.cache, WeightCache) and (owner := cache.get_owner(layer, preparer)):
        return owner.prepare_group(layer, preparer, device, dtype, backend, token_count)
    if is_eager and preparer.is_small:  # in a checkpoint, the other pass may find these operands in a cache
        return _private.run_outside_checkpoint(_prepare_layers, [layer], preparer, dtype, backend)[0]
    return _prepare_layers([layer], preparer, dtype, backend)[0]


def is_in_generate() -> bool:
    """Return whether an eager ``generate`` is running, whose cache serves every token."""
    cache = None if torch.compiler.is_dynamo_compiling() else state.cache
    return isinstance(cache, WeightCache) and cache.is_generate


def can_cache_for_generate(layer: Layer, preparer: type[Preparer], dtype: torch.dtype) -> bool:
    """Return whether ``generate`` is running, and its cache has the layer's operands or has space for them."""
    if not is_in_generate():
        return False
    cache: Any = state.cache
    free_bytes = MAX_BYTES - cache.generate_byte_count
    return (layer, preparer) in cache.entries or preparer.count_bytes(layer, dtype) <= free_bytes


def run_with_weight_cache(
    module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any, is_generate: bool = False
) -> Any:
    """Run ``function(*args, **kwargs)`` as a call of ``module``, in the open cache if that is valid for it."""
    previous = state.cache
    if torch.compiler.is_dynamo_compiling():
        if _is_from_current_trace(previous):
            return function(*args, **kwargs)
        return _run_with_traced_cache(module, function, args, kwargs)
    outer = previous if isinstance(previous, WeightCache) else None
    context = torch.is_grad_enabled(), _private.get_saved_tensor_hooks(False), _private.get_backward_id()
    if outer is not None and outer.context == context and module in outer.modules and not is_generate:
        return function(*args, **kwargs)
    cache = WeightCache(module, outer, is_generate)
    try:
        state.cache = cache
        output = function(*args, **kwargs)
    finally:
        state.cache = previous
    cache.close(module, output)
    return output


def _find_layers(module: Any) -> list[Layer]:
    layers = [module] if "group_keys" in module.__dict__ else []
    return layers + [layer for child in module._modules.values() if child is not None for layer in _find_layers(child)]


def _run_with_traced_cache(module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Prepare every group first: a traced checkpoint cannot return what a layer inside it has prepared."""
    entries, previous = [], state.cache
    pending = [(layer, preparer) for layer in _find_layers(module) for preparer in layer.group_keys]
    while pending:
        (first, preparer), pending = pending[0], pending[1:]
        device, dtype = first.get_expected_device_and_dtype()
        if (backend := select_backend(device, dtype)) == "reference":
            continue
        candidates = [layer for layer, other in pending if other is preparer]
        if layers := _select_group(first, candidates, preparer, device, dtype, 0, MAX_BYTES)[0]:
            operands = _prepare_layers(layers, preparer, dtype, backend)
            entries += [(layer, preparer, dtype, result) for layer, result in zip(layers, operands, strict=True)]
            pending = [item for item in pending if not any(item[0] is m and item[1] is preparer for m in layers)]
    try:
        _private.set_traced_attribute(state, "cache", (_private.get_trace_id(), entries))
        return function(*args, **kwargs)
    finally:
        _private.set_traced_attribute(state, "cache", previous)
