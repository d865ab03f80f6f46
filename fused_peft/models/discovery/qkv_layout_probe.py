"""Determines whether a fused projection outputs q, k and v contiguously, or interleaved head by head.

Only the attention block's ``forward`` defines the layout, so the probe runs it on a zero-filled copy of the block,
whose fused projection returns NaN in its second slice. When the block splits that output into one piece for each
slice, the NaN must fill exactly one piece.
"""

import contextlib
import copy
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fused_peft.compat import model_families, module_names
from fused_peft.layers import base_layers
from fused_peft.models.discovery.projections import CONVOLUTIONS, Target

_GRID_SIZE = 16  # height and width of the token grid
_ARGUMENT_GUESSES = None, _GRID_SIZE, (_GRID_SIZE, _GRID_SIZE)  # a mask, a height or width, or the grid's size
_SPLIT_OPS = frozenset(
    {"__getitem__", "chunk", "narrow", "select", "split", "split_with_sizes", "tensor_split", "unbind"}
)


def is_contiguous(model: nn.Module, target: Target) -> bool | None:
    """Return whether the target's slices are contiguous; None if its block runs on none of the guessed inputs."""
    block = module_names.get_named_modules(model)[target.block]
    if isinstance(block, nn.MultiheadAttention) or model_families.get_attention_spec(block).contiguous:
        return True
    width, _ = base_layers.get_feature_counts(target.linear) or (0, 0)
    forward = type(block).forward
    required = [p.name for p in inspect.signature(forward).parameters.values() if _is_required(p)][2:]
    shapes = (
        (1, _GRID_SIZE**2, width),
        (1, _GRID_SIZE, _GRID_SIZE, width),
        (1, width, _GRID_SIZE, _GRID_SIZE),
        (_GRID_SIZE**2, width),
    )
    detector = _SplitDetector(target.slices)
    with torch.device("cpu"), torch.no_grad(), torch.random.fork_rng(devices=[]):
        zero_copy = _create_zero_copy(block, target)
        for guess, shape in itertools.product(_ARGUMENT_GUESSES, shapes):
            # A wrong guess may raise anything. Only whether the block reached the split matters.
            with contextlib.suppress(Exception), detector:
                forward(zero_copy, torch.zeros(shape), **dict.fromkeys(required, guess))
            if detector.contiguous:  # a block may accept a wrong shape, and split it across the slices
                break
    return detector.contiguous


def _is_required(parameter: inspect.Parameter) -> bool:
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not is_variadic


class _SplitDetector(TorchFunctionMode):
    def __init__(self, slice_count: int) -> None:
        super().__init__()
        self.slice_count = slice_count
        self.contiguous: bool | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "") in _SPLIT_OPS and args:
            slice_size = args[0].numel() / self.slice_count
            if args[0].isnan().sum() == slice_size:
                for piece in result if isinstance(result, tuple) else (result,):
                    if piece.numel() == slice_size and piece.isnan().any():
                        self.contiguous = bool(piece.isnan().all())
                        raise InterruptedError("the rest of the block need not run")
        return result


class _ConstantLinear(nn.Module):
    """Replaces a linear layer of any class, and returns the same output for every token."""

    def __init__(self, in_features: int, output: Tensor) -> None:
        super().__init__()
        self.in_features, self.out_features, self.output = in_features, len(output), output
        self.weight, self.bias = output[:, None].expand(-1, in_features), None

    def forward(self, x: Tensor) -> Tensor:
        return self.output.repeat(*x.shape[:-1], 1)


def _create_zero_copy(module: nn.Module, target: Target) -> nn.Module:
    """Return a copy in eval mode, without hooks, whose tensors are zeros on the CPU."""
    if features := base_layers.get_feature_counts(module):
        output = torch.zeros(features[1])
        if module is target.linear:
            output.view(target.slices, -1)[1] = torch.nan
        if not isinstance(module, CONVOLUTIONS):
            return _ConstantLinear(features[0], output)
    zero_copy = object.__new__(type(module))
    for name, value in vars(module).items():
        # The block may write to a cache, which must not be shared with the original.
        if name not in ("forward", "_compiled_call_impl"):
            copied = copy.copy(value) if isinstance(value, dict | list | set) else value
            vars(zero_copy)[name] = _create_zeros(value) if isinstance(value, Tensor) else copied
    nn.Module.__init__(zero_copy)
    zero_copy.training = False
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        zero_copy._buffers[name] = None if tensor is None else _create_zeros(tensor)
    for name, child in module._modules.items():
        zero_copy._modules[name] = None if child is None else _create_zero_copy(child, target)
    if module is target.linear:
        zero_copy._buffers["bias"] = output
    return zero_copy


def _create_zeros(tensor: Tensor) -> Tensor:
    return torch.zeros((), dtype=torch.float32 if tensor.is_floating_point() else tensor.dtype).expand(tensor.shape)
