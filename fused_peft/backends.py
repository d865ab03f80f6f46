"""Selects the implementation of the ops: the papers' formulas, PyTorch primitives or the GPU kernels."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Iterator
from typing import Literal, get_args

import torch

from fused_peft import _private

Backend = Literal["reference", "torch", "triton"]

# Meta tensors have no autocast state of their own, and use CUDA's.
AUTOCAST_DEVICES = {"meta": "cuda"}

# The interpreter does integer arithmetic on the bits of these dtypes.
INTERPRETER_UNSUPPORTED_DTYPES = frozenset({torch.bfloat16})

# Process-wide, like torch's sdpa_kernel: a checkpoint recomputes on autograd's own threads.
_forced_backend: Backend | None = None


@contextlib.contextmanager
def backend(name: Backend) -> Iterator[None]:
    """Run every op in the block, in all threads, on one backend instead of the fastest available one.

    Args:
        name: ``"reference"``, ``"torch"`` or ``"triton"``.

    Raises:
        ValueError: ``name`` is not a backend.
    """
    global _forced_backend
    if name not in get_args(Backend):
        raise ValueError(f"backend must be one of {get_args(Backend)}, got {name!r}")
    previous, _forced_backend = _forced_backend, name
    try:
        yield
    finally:
        _forced_backend = previous


def resolve_device(name: str | None) -> torch.device:
    """Return the device ``name``, by default this process's GPU or else the CPU. Raises ValueError if it is absent."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name not in available:
        raise ValueError(f"there is no device {name}; this machine has {', '.join(available)}")
    return torch.device(name)


def select_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    """Return the backend for tensors of this device and dtype. Raises RuntimeError if a forced one cannot run."""
    if _private.needs_plain_operators():
        return "reference"
    if _forced_backend is None:
        return "triton" if device.type == "cuda" and not get_triton_unsupported_reason(device, dtype) else "torch"
    if _forced_backend == "triton" and (reason := get_triton_unsupported_reason(device, dtype)):
        raise RuntimeError(f"the triton backend cannot run: {reason}")
    return _forced_backend


@_private.run_at_trace_time
def get_triton_unsupported_reason(device: torch.device, dtype: torch.dtype) -> str:
    """Return why the Triton kernels cannot run on this device and dtype, or an empty string if they can."""
    return _get_triton_unsupported_reason(device, dtype)


@functools.cache
def _get_triton_unsupported_reason(device: torch.device, dtype: torch.dtype) -> str:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if dtype == torch.float64:
        return "the kernels accumulate in float32, which is too imprecise for float64"
    if device.type == "meta":  # launches are counted there, and not run
        return ""
    if os.environ.get("TRITON_INTERPRET") == "1":
        return f"Triton's interpreter computes {dtype} incorrectly" if dtype in INTERPRETER_UNSUPPORTED_DTYPES else ""
    if device.type != "cuda":
        return f"the tensors are on {device.type}, not on a CUDA GPU, and TRITON_INTERPRET=1 is not set"
    if torch.version.hip:
        return "the kernels are written for NVIDIA GPUs"
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor} is older than Ampere (sm_80)" if major < 8 else ""
