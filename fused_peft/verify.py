"""The accuracy standard of ``fused-peft check`` and of the tests.

A result passes if its error against fp64 is at most twice that of the papers' formulas run in the same dtype.
"""

import contextlib
import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fused_peft.backends import backend
from fused_peft.layers.adapter import AdapterLinear

# With fewer values the measured error has a high variance, so the bound gets a larger margin.
SMALL_SAMPLE_SIZE = 256


class RelativeError(NamedTuple):
    """Root-mean-square and maximum error, relative to the magnitude of the exact values."""

    rms: float
    peak: float


NO_ERROR = RelativeError(0.0, 0.0)


class Comparison(NamedTuple):
    name: str
    error: RelativeError
    bound: RelativeError

    @property
    def passed(self) -> bool:
        return self.error.rms <= self.bound.rms and self.error.peak <= self.bound.peak


def randomize_adapters(model: nn.Module, gain: float = 1.0) -> None:
    """Set every adapter parameter to random values that make the update about ``gain`` times the base output."""
    for layer in model.modules():
        if isinstance(layer, AdapterLinear):
            layer.reset_adapter()
            for tensor in layer.get_adapter_parameters().values():
                if not tensor.any():
                    nn.init.normal_(tensor, std=gain * (tensor.shape[1] ** -0.5 if tensor.dim() == 3 else 1))


def compute_outputs_and_gradients(
    module: nn.Module, x: Tensor, dy: Tensor, *args: Tensor, call: Callable[..., Tensor] | None = None
) -> dict[str, Tensor]:
    """Return ``y = module(x, *args)``, or ``call(x, *args)``, and for ``dy`` each gradient as ``"d<name>"``."""
    x = x.detach().requires_grad_()
    # The same dropout mask for every run.
    with torch.random.fork_rng([x.device] if x.is_cuda else []):
        torch.manual_seed(0)
        y = (module if call is None else call)(x, *args)
    leaves = {"x": x} | {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
    grads = torch.autograd.grad(y, list(leaves.values()), dy.to(y.dtype))
    return {"y": y.detach()} | {f"d{name}": grad for name, grad in zip(leaves, grads, strict=True)}


def compute_outputs_and_gradients_in_fp64(module: nn.Module, x: Tensor, dy: Tensor, *args: Tensor) -> dict[str, Tensor]:
    """`compute_outputs_and_gradients` of an fp64 copy of ``module``, on the reference backend."""
    with backend("reference"):
        return compute_outputs_and_gradients(copy.deepcopy(module).double(), x.double(), dy, *args)


def compare_with_reference(
    module: nn.Module,
    x: Tensor,
    dy: Tensor,
    *args: Tensor,
    autocast: torch.dtype | None = None,
    call: Callable[..., Tensor] | None = None,
) -> list[Comparison]:
    """Compare the output and every gradient on the current backend with fp64.

    Args:
        module: The module to run, whose trainable parameters get gradients.
        x: The input, ``[..., in]``.
        dy: The gradient of the output, ``[..., out]``.
        args: Further inputs of ``module``.
        autocast: The autocast dtype, or None.
        call: Runs instead of ``module`` on the current backend.

    Returns:
        One comparison for the output and for each gradient.
    """
    with torch.autocast(x.device.type, autocast) if autocast else contextlib.nullcontext():
        actual = compute_outputs_and_gradients(module, x, dy, *args, call=call)
        with backend("reference"):
            reference = compute_outputs_and_gradients(module, x, dy, *args)
    exact = compute_outputs_and_gradients_in_fp64(module, x, dy, *args)
    # A GPU sums a large matmul's terms sequentially, so its fp32 error exceeds that of the formula's skinny ones.
    min_error = _measure_matmul_error(x, dy) if x.is_cuda and actual["y"].dtype is torch.float32 else NO_ERROR
    # One token's gradients are outer products of few values.
    is_small_sample = x.numel() + dy.numel() < SMALL_SAMPLE_SIZE
    settings = actual["y"].dtype, min_error, is_small_sample
    return [compare_tensors(name, actual[name], reference[name], exact[name], *settings) for name in exact]


def compare_tensors(
    name: str,
    actual: Tensor,
    reference: Tensor,
    exact: Tensor,
    dtype: torch.dtype,
    min_error: RelativeError = NO_ERROR,
    is_small_sample: bool = False,
) -> Comparison:
    """Bound the error of ``actual`` by twice that of ``reference`` (at least ``min_error``), plus a margin."""
    if actual.shape != reference.shape or actual.dtype != reference.dtype:
        raise AssertionError(f"{name} has the wrong shape or dtype: {actual.shape}, {actual.dtype}")
    # In fp64 the formula is the exact result, so its error is 0.
    epsilon = 1e-13 if dtype is torch.float64 else torch.finfo(dtype).eps
    margin = epsilon * (4 if is_small_sample or exact.count_nonzero() < SMALL_SAMPLE_SIZE else 0.5)
    rms, peak = map(max, _measure_error(reference, exact), min_error)
    return Comparison(name, _measure_error(actual, exact), RelativeError(2 * rms + margin, 2 * peak + 4 * margin))


def _measure_matmul_error(x: Tensor, dy: Tensor) -> RelativeError:
    """Return the error of the fp32 matmul ``dyᵀ x`` on the tensors' device."""
    x, dy = (tensor.detach().float().reshape(-1, tensor.shape[-1]) for tensor in (x, dy))
    return _measure_error(dy.T @ x, dy.T.double() @ x.double()) if len(x) == len(dy) else NO_ERROR


def _measure_error(value: Tensor, exact: Tensor) -> RelativeError:
    if not exact.numel():
        return NO_ERROR
    difference = value.double() - exact
    tiny = torch.finfo(torch.float64).tiny
    return RelativeError(
        (difference.norm() / (exact.norm() + tiny)).item(), (difference.abs().max() / (exact.abs().max() + tiny)).item()
    )
