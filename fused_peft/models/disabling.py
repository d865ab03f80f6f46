"""Runs a model temporarily with other values, without writing to its own tensors."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from fused_peft.compat import distributed
from fused_peft.compat.module_names import unwrap_model
from fused_peft.models.patching import precision
from fused_peft.models.state import model_state, named_tensors
from fused_peft.models.state.manifest import Manifest
from fused_peft.models.state.named_tensors import Model, Tensors

_LOCK = threading.Lock()
# For each change that is in effect: the number of open blocks that need it, and the callbacks that undo it.
_ACTIVE_CHANGES: dict[Hashable, tuple[int, ExitStack]] = {}


@contextlib.contextmanager
def disabled(model: Model) -> Iterator[Model]:
    """Make the model compute the base model's output inside the block: no adapter, and the original head.

    This applies to every thread, until the last of any overlapping blocks exits.

    Args:
        model: An adapted model, or a wrapper of one.

    Yields:
        ``model``.

    Raises:
        ValueError: The model has no adapter, or a base parameter was unfrozen or changed after `adapt`.
    """
    named_tensors.require_adapter_layers(root := unwrap_model(model))
    distributed.reshard_parameters(root)
    with ExitStack() as stack:
        # Manually placed layers have no model state, and so no base values to restore.
        for module in model_state.get_adapted_modules(root).values():
            stack.enter_context(_apply_shared_change(substitute_base_values, module))
        for part in named_tensors.get_adapter_parts(root).values():
            stack.enter_context(_apply_shared_change(_disable_layer, part))
        stack.callback(distributed.reshard_parameters, root)
        yield model


@contextlib.contextmanager
def _apply_shared_change(change: Callable[[Any, ExitStack], None], module: Hashable) -> Iterator[None]:
    """The first block to enter applies the change, and the last to exit undoes it."""
    key = change, module
    with _LOCK:
        if key not in _ACTIVE_CHANGES:
            with ExitStack() as undo:
                change(module, undo)
                _ACTIVE_CHANGES[key] = 0, undo.pop_all()
        _ACTIVE_CHANGES[key] = _ACTIVE_CHANGES[key][0] + 1, _ACTIVE_CHANGES[key][1]
    try:
        yield
    finally:
        with _LOCK:
            block_count, undo = _ACTIVE_CHANGES.pop(key)
            if block_count > 1:
                _ACTIVE_CHANGES[key] = block_count - 1, undo
            else:
                undo.close()


def _disable_layer(layer: Any, undo: ExitStack) -> None:
    undo.callback(setattr, layer, "enabled", layer.enabled)
    layer.enabled = False


def substitute_base_values(root: nn.Module, undo: ExitStack) -> None:
    """Replace the tensors that the adapter owns by the base model's, until ``undo`` is closed."""
    state, tensors = model_state.get_model_state(root), named_tensors.get_base_tensors(root)
    base_rows = model_state.get_base_rows(root, state, tensors)
    owned_names = state.adapter.adapter_owned_rows.keys() | named_tensors.get_running_statistic_names(root)
    for name, tensor in tensors.items():
        is_known = name in base_rows and not (base_rows[name].start and tensor.requires_grad)
        if not is_known and (tensor.requires_grad or name in owned_names):
            raise model_state.create_unknown_base_error(name)
    # This runs in every training step, so it reads only the parameters that may have been written to.
    written = state.base.write_tracker.find_written({n: t for n, t in tensors.items() if n in state.base.hashes})
    if changed := model_state.find_unrestorable_rows(state, written, base_rows):
        raise model_state.create_unknown_base_error(min(changed))
    state.base.write_tracker.mark_unchanged(written)
    dtypes, values = precision.get_base_dtypes(root), {}
    for tensor, rows in {tensors[name]: rows for name, rows in base_rows.items()}.items():
        # Avoids copying a whole embedding for a few rows that are unchanged.
        if not rows.start or distributed.is_sharded(tensor) or not tensor[rows.start :].equal(rows.values.to(tensor)):
            values[tensor] = rows.apply_to_tensor(tensor).to(dtypes.get(tensor, tensor.dtype), copy=True)
    _substitute_values(root, values, undo)


def _substitute_values(root: nn.Module, values: dict[Tensor, Tensor], undo: ExitStack) -> None:
    """Replace each tensor by a frozen one with the given value. Autograd graphs that saved the tensor stay valid."""
    substitutes: dict[Tensor, Tensor] = {}
    for tensor, value in values.items():
        if distributed.is_sharded(tensor):  # FSDP2 gathers from its own shards, whatever the module holds
            undo.callback(distributed.assign_tensor, tensor, distributed.gather_to_cpu(tensor))
            distributed.assign_tensor(tensor, value)
        elif isinstance(tensor, nn.Parameter):
            substitutes[tensor] = nn.Parameter(value.to(tensor.device), requires_grad=False)
        else:
            substitutes[tensor] = value.to(tensor.device, copy=True)  # a batch norm writes to it
    for store in list[Any](store for module in root.modules() for store in (module._parameters, module._buffers)):
        if replaced := {key: tensor for key, tensor in store.items() if tensor in substitutes}:
            undo.callback(store.update, replaced)
            store.update({key: substitutes[tensor] for key, tensor in replaced.items()})


@contextlib.contextmanager
def use_adapter_values(model: Model, manifest: Manifest, tensors: Tensors) -> Iterator[Model]:
    """Inside the block, run the model with the values that `collect_adapter_tensors` returned for it earlier."""
    named_tensors.require_adapter_layers(root := unwrap_model(model))
    distributed.reshard_parameters(root)
    stored_names, values = manifest.get_stored_names(), {}
    owned = {name: tensor for name, tensor in named_tensors.get_base_tensors(root).items() if name in stored_names}
    for name, tensor in (named_tensors.get_adapter_parameters(root) | owned).items():
        if (key := stored_names.get(name, name)) not in manifest.rows:  # partially stored tensors are frozen
            if key not in tensors or tensors[key].shape != tensor.shape:
                raise ValueError(f"the values are not of this model's adapter: {name} is missing or has another shape")
            values[tensor] = tensors[key].to(tensor.dtype)
    with ExitStack() as undo:
        _substitute_values(root, values, undo)
        undo.callback(distributed.reshard_parameters, root)
        yield model
