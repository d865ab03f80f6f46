"""Launches Triton kernels with little host overhead.

Widths and ranks are compile-time constants. Token counts are not, so all sequence lengths share a few variants.
"""

from typing import Any

import torch

Grid = tuple[int, ...]


def get_dot_precision(dtype: torch.dtype) -> str:
    """Return the ``input_precision`` of ``tl.dot`` for ``dtype``, following torch's TF32 setting."""
    is_exact = dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return "ieee" if is_exact else "tf32"


def count_blocks(size: int, block_size: int) -> int:
    """Return ``ceil(size / block_size)``."""
    return -(-size // block_size)


def get_block_size(size: int, limit: int = 2**30) -> int:
    """Round ``size`` up to a power of two between 16, the minimum of ``tl.dot``, and ``limit``."""
    return min(max(16, 1 << (size - 1).bit_length()), limit)


def launch_kernel(kernel: Any, grid: Grid, device: torch.device, *args: Any, **constants: Any) -> None:
    """Launch ``kernel`` on the current stream of ``device``. An empty ``grid`` launches nothing.

    Run-time arguments must be positional. Compile-time constants and compiler options may be keywords.
    """
    if 0 not in grid:
        dispatch_kernel(kernel, grid, device, args, constants)


def dispatch_kernel(kernel: Any, grid: Grid, device: torch.device, args: tuple[Any, ...], constants: Any) -> None:
    """Call `run_kernel` with ``device`` current. Tests and benchmarks replace this function to observe launches."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            run_kernel(kernel, grid, device, args, constants)
    elif device.type != "meta":
        run_kernel(kernel, grid, device, args, constants)


# For each kernel function: the index of each run-time parameter with whether Triton specializes on its value,
# and the compiled variants with their trailing arguments.
_KERNELS: dict[Any, tuple[list[tuple[int, bool]], dict[Any, tuple[Any, tuple[Any, ...]]]]] = {}


def run_kernel(kernel: Any, grid: Grid, device: torch.device, args: tuple[Any, ...], constants: Any) -> None:
    """Run ``kernel[grid](*args, **constants)``. A repeated launch calls the compiled kernel directly.

    The cache key holds everything that Triton specializes on: a tensor's dtype and 16-byte alignment, the bit width
    of an unspecialized integer, the type of a float, and the value of every other argument.
    """
    if kernel.fn not in _KERNELS:
        parameters = getattr(kernel, "params", ())  # absent in the interpreter, which compiles nothing
        _KERNELS[kernel.fn] = [(p.num, not p.do_not_specialize) for p in parameters if not p.is_constexpr], {}
    runtime_parameters, variants = _KERNELS[kernel.fn]
    key = [*args, device, *constants.items()]
    for index, is_specialized in runtime_parameters:
        if (arg_type := type(arg := args[index])) is tuple:
            key[index] = tuple([(tensor.dtype, tensor.data_ptr() % 16 == 0) for tensor in arg])
        elif arg_type is int:
            key[index] = arg if is_specialized else arg.bit_length() // 32
        elif arg_type is float:
            key[index] = float
        elif arg is not None and arg_type is not bool:
            key[index] = arg.dtype, arg.data_ptr() % 16 == 0
    if runtime_parameters and (variant := variants.get(tuple(key))) is not None:
        variant[0][(*grid, 1, 1)](*args, *variant[1])
    elif (compiled := kernel[grid](*args, **constants)) is not None:
        variants[tuple(key)] = compiled, tuple(constants.get(p.name, p.default) for p in kernel.params[len(args) :])
