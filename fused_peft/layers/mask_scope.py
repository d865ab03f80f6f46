"""Passes the image mask from a model's call to its ORFLEX layers, and to their recomputation.

A checkpoint reruns layers during the backward, when the call that computed the mask has returned and other calls may
have run since. So a checkpointed call stores its scope in the metadata of its autograd nodes, and a recomputed layer
reads it from the node whose backward is running. An `image_mask` block has no outputs from which to reach its nodes,
so they are identified by their sequence numbers.
"""

import collections
import contextlib
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fused_peft import _private

_METADATA_KEY = "fused_peft.image_mask"


class MaskScope:
    """A part of the forward pass with one mask: a module's call, a ``generate`` call, or an `image_mask` block."""

    def __init__(
        self, mask: Tensor | None, is_explicit: bool, reader: Any = None, is_call: bool = False, is_prompt: bool = False
    ) -> None:
        self.mask = mask
        self.is_explicit = is_explicit  # the mask comes from `image_mask`, and overrides input_ids
        self.reader = reader  # identifies the innermost running module that takes input_ids
        self.is_call = is_call
        self.is_prompt = is_prompt  # the mask covers a prompt, and the tokens after it are text
        self.outer = _state.scope
        self.grad_enabled = torch.is_grad_enabled()
        self.is_checkpointed = False
        self.has_recorded_checkpoint = False
        self.blocks: list[MaskScope] = []  # the checkpointed `image_mask` blocks inside a module's call
        # The node whose backward opened this scope, and the sequence numbers of the nodes that the scope created.
        # torch.compile needs neither, because it passes the mask to a recomputation itself.
        self.node: Any = None
        self.thread_id, self.start, self.end = 0, 0, math.inf
        if not is_dynamo_compiling():
            self.node = _private.get_current_node()
            self.thread_id, self.start = threading.get_ident(), _private.get_next_sequence_number()

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        # Not __enter__ and __exit__: a KeyboardInterrupt can be raised inside those.
        try:
            _state.scope = self
            return function(*args)
        finally:
            _state.scope = self.outer
            self.close()

    def run_descendant(self, reader: Any, function: Callable[..., Any], *args: Any) -> Any:
        """Run the call of a submodule that shares this scope's mask."""
        if is_dynamo_compiling():
            return function(*args)
        previous = self.reader
        try:
            self.reader = reader
            return function(*args)
        finally:
            self.reader = previous

    def close(self) -> None:
        if not is_dynamo_compiling():
            self.outer = self.node = None
            self.is_call = False  # a recomputation that starts outside this call may rerun other calls too
            self.end = _private.get_next_sequence_number()

    def prepare_backward(self, output: Any) -> None:
        """Make the mask available to the recomputations in the backward of a call that returned ``output``."""
        if is_dynamo_compiling():
            return
        if self.is_checkpointed:
            _label_graph(_private.get_output_nodes(output), self)
            _checkpointed_calls[weakref.ref(self, _checkpointed_calls.pop)] = None
        elif self.is_explicit:
            for node in _private.get_output_nodes(output):
                node.register_prehook(_hide_open_scopes)


class _State(threading.local):
    __slots__ = ()  # otherwise Dynamo writes to a __dict__ that no thread reads

    def __init__(self) -> None:
        # Not a class attribute: Dynamo in torch 2.11 would read that instead of the thread's value.
        self.scope: MaskScope | None = None


_state = _State()
# The latest checkpointed blocks outside any module's call. No graph owns them, so their number is bounded.
_outer_blocks = collections.deque[MaskScope](maxlen=64)
# Weak references to the checkpointed calls, which their graphs own.
_checkpointed_calls: dict[weakref.ref[MaskScope], None] = {}


def get_current_scope() -> MaskScope | None:
    """Return the scope of the running code, in the forward pass or in a recomputation."""
    scope = _state.scope
    if is_dynamo_compiling():
        return scope
    node = _private.get_current_node()
    if scope is None or scope.node is not node:  # a backward has started since the scope was opened
        return None if node is None else _find_node_scope(node)
    # A reentrant checkpoint disables gradients; a non-reentrant one installs saved-tensor hooks.
    if not scope.has_recorded_checkpoint and (not torch.is_grad_enabled() or _private.get_saved_tensor_hooks(False)):
        _record_checkpoint(scope)
    return scope


def get_current_mask() -> Tensor | None:
    scope = get_current_scope()
    return None if scope is None else scope.mask


def _record_checkpoint(innermost: MaskScope) -> None:
    innermost.has_recorded_checkpoint = True
    scope: MaskScope | None = innermost
    blocks: list[MaskScope] = []
    while scope is not None and scope.node is innermost.node:
        if scope.is_call:
            scope.is_checkpointed = scope.grad_enabled
            scope.blocks += blocks
            blocks = []
        elif scope.grad_enabled and not scope.is_checkpointed and not scope.is_prompt:
            scope.is_checkpointed = True
            blocks.append(scope)
        scope = scope.outer
    if innermost.node is None:
        _outer_blocks.extend(blocks)


def _find_node_scope(node: Any) -> MaskScope | None:
    call = node.metadata.get(_METADATA_KEY)
    if call is None:
        # The node is outside any call, or the call's outputs do not depend on it, as with a loss term from a hook.
        calls = [scope for reference in list(_checkpointed_calls) if (scope := reference()) is not None]
        scopes = [*(block for scope in calls for block in scope.blocks), *calls, *list(_outer_blocks)]
    elif not (scopes := call.blocks):
        return call
    number = _private.get_sequence_number(node)
    scopes = [scope for scope in scopes if scope.start <= number < scope.end]
    if len({scope.thread_id for scope in scopes}) > 1:
        return None  # each thread numbers its nodes from zero
    # Of nested scopes the innermost starts last. If they start together, it was recorded first.
    return max(scopes, key=lambda scope: scope.start, default=call)


def _hide_open_scopes(gradients: Any) -> None:
    """Compiled code cannot detect that it is being recomputed, and would use the mask of a block that is open."""
    if (scope := _state.scope) is not None and scope.node is None:
        _state.scope = None
        # vars(_state) belongs to this thread. The callback may run on the autograd thread of a GPU.
        _private.queue_backward_callback(functools.partial(vars(_state).update, scope=scope))


def _label_graph(nodes: list[Any], scope: MaskScope) -> None:
    visited = set()
    while nodes:
        node = nodes.pop()
        # Leaves outlive the call, and older nodes belong to earlier calls. An inner call's label is kept.
        if node is not None and node not in visited and scope.start <= _private.get_sequence_number(node) < scope.end:
            visited.add(node)
            node.metadata.setdefault(_METADATA_KEY, scope)
            nodes.extend(edge[0] for edge in node.next_functions)


def validate_mask(mask: Tensor) -> None:
    if not isinstance(mask, Tensor) or mask.dtype is not torch.bool:
        actual = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"image_mask must be a tensor of dtype torch.bool, got {actual}")


@contextlib.contextmanager
def image_mask(mask: Tensor) -> Iterator[None]:
    """Set the image mask of the ORFLEX layers that are called in the ``with`` block.

    Args:
        mask: ``[batch, tokens]``, bool, True at image tokens. It overrides the mask derived from ``input_ids``.

    Raises:
        TypeError: If ``mask`` is not a bool tensor.
    """
    validate_mask(mask)
    # Copied, because a recomputation may read it after the caller has overwritten the original.
    scope = MaskScope(mask.clone(), is_explicit=True)
    try:
        _state.scope = scope
        yield
    finally:
        _state.scope = scope.outer
        scope.close()
