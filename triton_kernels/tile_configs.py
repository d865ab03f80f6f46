"""The tile configuration of every kernel, for each GPU generation. Imports no Triton.

Configurations are looked up, never autotuned: a choice made by timing would differ between ranks and runs.
``python -m benchmarks.tile_sweep`` times alternatives for every entry.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch

Result = TypeVar("Result")


class TileConfig(NamedTuple):
    """A program computes ``block_m × block_n`` outputs and reduces ``block_k`` terms per iteration.

    A kernel that uses a size differently says so in the table. A size of 0 is unused.
    """

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    use_max_registers: bool = False  # for programs whose occupancy is limited by shared memory or the CUDA cores

    def get_launch_options(self) -> dict[str, int]:
        """Return Triton's compiler options."""
        options = {"num_warps": self.num_warps, "num_stages": self.num_stages}
        # Without maxnreg, ptxas spills a few bytes to fit one more program on a multiprocessor. With four warps,
        # two programs fit at any register count.
        return options | {"maxnreg": 255} if self.num_warps == 4 or self.use_max_registers else options

    def get_launch_constants(self) -> dict[str, int]:
        """Return ``BLOCK_M``, ``BLOCK_N``, ``BLOCK_K`` and the compiler options."""
        return {"BLOCK_M": self.block_m, "BLOCK_N": self.block_n, "BLOCK_K": self.block_k, **self.get_launch_options()}


# (kernel, variant, generation). An entry for a specific generation takes precedence: see `get_tile_key`.
TileKey = tuple[str, str, str]

# The defaults of the kernels that call `select_matmul_tile`. "small" and "large" are for 16-bit operands.
_MATMUL_CONFIGS = {
    ("small", "any"): TileConfig(64, 64, 64, 4, 4),
    ("large", "ampere"): TileConfig(128, 128, 32, 8, 4),
    ("large", "hopper"): TileConfig(128, 128, 64, 8, 3),
    # Ada and GeForce Blackwell have 99 KB of shared memory per block.
    ("small", "ada"): TileConfig(64, 64, 64, 4, 3),
    ("large", "ada"): TileConfig(128, 128, 32, 8, 4, use_max_registers=True),
    # Rows that are not 16-byte aligned are loaded element by element, with a register for each address.
    ("unaligned", "any"): TileConfig(64, 64, 32, 8, 2),
    ("tf32", "any"): TileConfig(64, 64, 16, 8, 3),
    # Exact fp32 matmuls run on the CUDA cores, with their operands in registers.
    ("fp32", "any"): TileConfig(64, 64, 16, 8, 3, use_max_registers=True),
}

TILE_CONFIGS: dict[TileKey, TileConfig] = {
    **{
        (kernel, *key): config
        for kernel in ("fold", "unfold", "project", "expand", "expand_backward")
        for key, config in _MATMUL_CONFIGS.items()
    },
    # A dropout mask, or a second accumulator, needs the registers of a wider tile.
    ("project", "large", "ada"): TileConfig(128, 64, 32, 8, 4, use_max_registers=True),
    ("expand_backward", "large", "ampere"): TileConfig(128, 64, 32, 8, 4),
    ("expand_backward", "large", "ada"): TileConfig(128, 64, 32, 8, 4, use_max_registers=True),
    ("expand_backward", "large", "hopper"): TileConfig(128, 64, 64, 8, 3),
    # With four warps these spill on Triton 3.6.
    ("expand", "small", "ampere"): TileConfig(64, 64, 64, 8, 4),
    ("expand", "small", "ada"): TileConfig(64, 64, 64, 8, 3),
    # With block_k=64 it spills on sm_100.
    ("fold", "large", "blackwell"): TileConfig(128, 128, 32, 8, 4),
    # block_m and block_k are the limits of BLOCK_B and BLOCK_J.
    ("kronecker_fold", "half", "any"): TileConfig(64, 0, 32, 4, 2),
    ("kronecker_fold", "half_wide", "any"): TileConfig(64, 0, 32, 8, 2),
    ("kronecker_fold", "fp32", "any"): TileConfig(32, 0, 16, 8, 2, use_max_registers=True),
    # block_m and block_n are the limits of BLOCK_I and BLOCK_J; block_k is the input elements per iteration.
    ("kronecker_stream", "half", "any"): TileConfig(32, 64, 4096, 8, 2),
    ("kronecker_stream", "fp32", "any"): TileConfig(16, 32, 1024, 8, 2, use_max_registers=True),
    ("kronecker_stream", "fp32_wide", "any"): TileConfig(16, 32, 1024, 8, 2),
    # block_m × block_n is the input tile; block_k is the features per program.
    ("orflex_dots", "default", "any"): TileConfig(32, 32, 1024, 4, 1),
    ("orflex_reflect", "default", "any"): TileConfig(32, 64, 0, 4, 1),
    # A program takes whole rows, and BLOCK_N is the padded rank: "wide" is for ranks above 32. Tiles of fewer than
    # 64 rows use mma.sync, which allows dropout on the left operand.
    ("bottleneck", "many_tokens", "any"): TileConfig(32, 0, 128, 4, 4),
    ("bottleneck", "few_tokens", "any"): TileConfig(16, 0, 128, 4, 4),
    ("bottleneck", "wide", "any"): TileConfig(16, 0, 32, 8, 4, use_max_registers=True),
    ("bottleneck", "scalar", "any"): TileConfig(16, 0, 16, 8, 3, use_max_registers=True),
    # block_k is the most tokens per program.
    ("dropout_backward", "half", "any"): TileConfig(32, 64, 1024, 4, 3),
    ("dropout_backward", "wide", "any"): TileConfig(32, 32, 1024, 8, 2, use_max_registers=True),
    ("dropout_backward", "scalar", "any"): TileConfig(16, 16, 1024, 8, 2, use_max_registers=True),
    # "fused" also computes the skinny products, and its block_k is the most columns or tokens per program.
    ("activate", "half", "any"): TileConfig(64, 64, 16, 8, 4),
    # Triton gives each warp of chained dots 16 whole rows, so further warps would repeat the work of these two.
    ("activate", "fused", "any"): TileConfig(32, 64, 1024, 2, 3, use_max_registers=True),
    ("activate", "scalar", "any"): TileConfig(32, 64, 16, 8, 1, use_max_registers=True),
    ("activate_backward", "half", "any"): TileConfig(64, 64, 16, 8, 4),
    ("activate_backward", "fused", "any"): TileConfig(32, 64, 1024, 4, 3),
    ("activate_backward", "scalar", "any"): TileConfig(32, 64, 16, 8, 1, use_max_registers=True),
}


class GPUProperties(NamedTuple):
    generation: str
    multiprocessor_count: int


# The GPU whose tiles the interpreter executes and whose launches are counted on meta tensors.
EMULATED_GPU_PROPERTIES = dict.fromkeys(("cpu", "meta"), GPUProperties("hopper", 132))
_CACHES: list[Any] = []


def cache_tile_config(function: Callable[..., Result]) -> Callable[..., Result]:
    """Decorate a function that depends on the table with a cache that `clear_tile_config_cache` clears."""
    _CACHES.append(functools.lru_cache(4096)(function))
    return _CACHES[-1]


def clear_tile_config_cache() -> None:
    """Make changes to `TILE_CONFIGS` or `EMULATED_GPU_PROPERTIES` take effect."""
    for function in _CACHES:
        function.cache_clear()


@contextlib.contextmanager
def override_tile_config(key: TileKey, config: TileConfig) -> Iterator[None]:
    """Replace the entry ``key`` of `TILE_CONFIGS` with ``config`` inside the block."""
    original, TILE_CONFIGS[key] = TILE_CONFIGS[key], config
    clear_tile_config_cache()
    try:
        yield
    finally:
        TILE_CONFIGS[key] = original
        clear_tile_config_cache()


def get_gpu_generation(major: int, minor: int) -> str:
    """Return the table's generation for the compute capability ``major.minor``."""
    return "ampere" if (major, minor) == (8, 0) else {9: "hopper", 10: "blackwell"}.get(major, "ada")


@cache_tile_config
def get_gpu_properties(device: torch.device) -> GPUProperties:
    """Return the properties of a CUDA ``device``, or the emulated ones for the CPU and the meta device."""
    if device.type in EMULATED_GPU_PROPERTIES:
        return EMULATED_GPU_PROPERTIES[device.type]
    properties = torch.cuda.get_device_properties(device)
    return GPUProperties(get_gpu_generation(properties.major, properties.minor), properties.multi_processor_count)


def get_tile_key(kernel: str, variant: str, generation: str) -> TileKey:
    """Return the key that applies to ``generation``: its own, then for Blackwell Hopper's, then the one for "any"."""
    keys = [(kernel, variant, name) for name in (generation, "hopper" if generation == "blackwell" else "any")]
    return next(filter(TILE_CONFIGS.__contains__, keys), (kernel, variant, "any"))


def get_tile_config(kernel: str, variant: str, device: torch.device) -> TileConfig:
    """Return the entry that applies to ``device``. Raises ``KeyError`` if there is none."""
    return TILE_CONFIGS[get_tile_key(kernel, variant, get_gpu_properties(device).generation)]


def select_chunk_size(tile: TileConfig, device: torch.device, length: int, programs_per_chunk: int) -> int:
    """Select how many of ``length`` terms a program sums: ``tile.block_k``, or 256 if a quarter of the GPU would idle.

    Each chunk writes a partial sum and each size is compiled separately, so there are no other sizes.
    """
    program_count = math.ceil(length / tile.block_k) * programs_per_chunk
    has_enough_programs = program_count >= 0.75 * get_gpu_properties(device).multiprocessor_count
    return tile.block_k if has_enough_programs else min(tile.block_k, 256)


def select_matmul_tile(
    kernel: str, device: torch.device, dtype: torch.dtype, precision: str, output_size: int, *row_lengths: int
) -> TileConfig:
    """Select the tile of a matmul kernel: the large one if every multiprocessor still gets a program.

    Args:
        kernel: The kernel's name in `TILE_CONFIGS`.
        device: The operands' device.
        dtype: The dtype of the widest operand.
        precision: The ``input_precision`` of ``tl.dot``.
        output_size: The number of output elements.
        row_lengths: The operands' row lengths in elements, which determine their alignment.
    """
    if dtype is torch.float32:
        variant = "fp32" if precision == "ieee" else "tf32"
    elif math.gcd(*row_lengths) % 8:
        variant = "unaligned"
    else:
        variant = "large" if output_size >= get_gpu_properties(device).multiprocessor_count * 128 * 128 else "small"
    return get_tile_config(kernel, variant, device)
