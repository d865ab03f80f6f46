"""Modules that together use every entry of the tile table: for the sweep, the compile test and the accuracy test."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

import fused_peft as fp
from benchmarks.offline_compile import Launch, record_launches
from fused_peft import verify
from fused_peft.layers.low_rank_forward import call_with_shared_input
from fused_peft.models.patching.call_scope import patch_calls
from fused_peft.triton_kernels import tile_configs
from fused_peft.triton_kernels.tile_configs import GPUProperties, TileKey

BF16, FP32 = torch.bfloat16, torch.float32
META = torch.device("meta")


class Workload(NamedTuple):
    """One forward and backward of a module on ``[token_count, width]``, with the Triton backend."""

    name: str
    build_module: Callable[[int, torch.device, torch.dtype], nn.Module]  # from the width, device and dtype
    width: int
    token_count: int
    dtype: torch.dtype = BF16
    allow_tf32: bool = False
    # Sizes for the interpreter that select the same entries. The defaults give a full and a partial 128-row tile.
    toy_width: int = 144
    toy_token_count: int = 140

    @property
    def label(self) -> str:
        dtype = "tf32" if self.allow_tf32 else str(self.dtype).removeprefix("torch.")
        return f"{self.name}, {self.token_count}x{self.width}, {dtype}"

    def get_toy_version(self) -> "Workload":
        return self._replace(width=self.toy_width, token_count=self.toy_token_count)

    @contextlib.contextmanager
    def prepare_step(self, device: torch.device) -> Iterator[tuple[nn.Module, Tensor, Tensor]]:
        """Yield the module, x and dy, with the backend, the TF32 setting and an image mask in effect."""
        torch.manual_seed(0)
        module, precision = self.build_module(self.width, device, self.dtype), torch.get_float32_matmul_precision()
        if device != META:
            verify.randomize_adapters(module)
        x = torch.randn(self.token_count, self.width, device=device, dtype=self.dtype)
        dy = torch.randn(self.token_count, getattr(module, "out_features", self.width), device=device, dtype=self.dtype)
        torch.set_float32_matmul_precision("high" if self.allow_tf32 else "highest")
        try:
            with fp.backend("triton"), fp.image_mask(torch.arange(self.token_count, device=device) % 512 < 96):
                yield module, x, dy
        finally:
            torch.set_float32_matmul_precision(precision)

    def trace_step(self) -> tuple[list[TileKey], list[Launch]]:
        """Return the table entries that one step looks up, and its launches on meta tensors."""
        table = _RecordingTable(tile_configs.TILE_CONFIGS)
        tile_configs.clear_tile_config_cache()
        with mock.patch.object(tile_configs, "TILE_CONFIGS", table), self.prepare_step(META) as step:  # noqa: SIM117
            with record_launches() as launches:
                verify.compute_outputs_and_gradients(*step)
        return list(table.used_keys), launches


class _RecordingTable(dict):
    def __init__(self, entries: dict[TileKey, Any]) -> None:
        super().__init__(entries)
        self.used_keys: dict[TileKey, None] = {}

    def __getitem__(self, key: TileKey) -> Any:
        self.used_keys[key] = None
        return super().__getitem__(key)


@contextlib.contextmanager
def emulate_gpu(properties: GPUProperties) -> Iterator[None]:
    """Select tiles as for a GPU with these ``properties``, on every device."""
    tile_configs.clear_tile_config_cache()
    try:
        with mock.patch.dict(tile_configs.EMULATED_GPU_PROPERTIES, dict.fromkeys(("cpu", "meta", "cuda"), properties)):
            yield
    finally:
        tile_configs.clear_tile_config_cache()


def list_tile_keys(generation: str) -> list[TileKey]:
    """Return the table entries that a GPU of this ``generation`` uses."""
    return [key for key in tile_configs.TILE_CONFIGS if key == tile_configs.get_tile_key(*key[:2], generation)]


def _build_srsa(width: int, device: torch.device, dtype: torch.dtype, plan: Any, **options: Any) -> nn.Module:
    # The kaiming basis uses the same kernels as the orthonormal one, and needs no QR factorization.
    options = {"basis": "kaiming", "rank": 2, "alpha": 3.0, **options}
    layer = fp.FusedSRSALinear(width, width * options.get("slices", 1), True, device, dtype, **options)
    layer.plan = plan
    return layer


def build_orflex(width: int, device: torch.device, dtype: torch.dtype, **options: Any) -> nn.Module:
    options = {"basis": "kaiming", "rank": 32, "basis_scale": 2, **options}
    return fp.FusedORFLEXLinear(width, width, False, device, dtype, **options)


def build_lora(width: int, device: torch.device, dtype: torch.dtype, **options: Any) -> nn.Module:
    options = {"basis": None, "rank": 16, "alpha": 32.0, "dropout_target": "input", **options}
    return fp.FusedSRSALinear(width, width, False, device, dtype, **options)


class GatedMLP(nn.Module):
    def __init__(self, build_layer: Callable[[], nn.Module], activation: nn.Module | None = None) -> None:
        super().__init__()
        self.gate, self.up, self.down = build_layer(), build_layer(), build_layer()
        self.activation = activation or nn.SiLU()
        patch_calls(self)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.gate(x)) * self.up(x))


class Attention(nn.Module):
    """The three input projections of an attention block, which run as one op."""

    def __init__(self, build_layer: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.q, self.k, self.v = build_layer(), build_layer(), build_layer()

    def forward(self, x: Tensor) -> Tensor:
        return call_with_shared_input("qkv", self, lambda: self.q(x) * self.k(x) + self.v(x))


def configure_block(block_type: Any, build_layer: Callable[..., nn.Module], **options: Any) -> Callable[..., nn.Module]:
    """Return a `Workload.build_module` for a block of square layers with these ``options``."""
    return lambda *args, **overrides: block_type(functools.partial(build_layer, *args, **options | overrides))


FOLDED = functools.partial(_build_srsa, plan="folded", slices=3)
DIRECT = functools.partial(_build_srsa, plan="direct")
STREAMED = functools.partial(_build_srsa, plan="streamed", basis="kronecker")
LORA_MLP, ORFLEX_MLP = configure_block(GatedMLP, build_lora), configure_block(GatedMLP, build_orflex, dropout=0.1)

# The sweep times each entry on the first workload that uses it.
WORKLOADS = [
    Workload("SRSA folded", FOLDED, 2048, 1024),
    Workload("SRSA folded", functools.partial(FOLDED, slices=2), 768, 1024),
    Workload("SRSA folded", FOLDED, 1001, 1024, toy_width=75),
    Workload("SRSA direct, dropout", functools.partial(DIRECT, slices=3, dropout=0.1), 768, 6304),
    Workload("SRSA direct", DIRECT, 768, 197),
    Workload("SRSA direct", DIRECT, 1001, 1024, toy_width=75),
    Workload("SRSA Kronecker", STREAMED, 768, 6304, toy_width=35),
    Workload("SRSA Kronecker", STREAMED, 8192, 6304, toy_width=2 * 67, toy_token_count=20),
    Workload("SRSA Kronecker", STREAMED, 768, 6304, FP32, toy_width=35),
    Workload("SRSA Kronecker", STREAMED, 2048, 6304, FP32, toy_width=2 * 67, toy_token_count=20),
    *(Workload("SRSA folded", FOLDED, 768, 1024, FP32, allow_tf32, toy_width=72) for allow_tf32 in (False, True)),
    *(Workload("SRSA direct", DIRECT, 768, 1024, FP32, allow_tf32, toy_width=72) for allow_tf32 in (False, True)),
    Workload("ORFLEX", build_orflex, 4096, 8192, toy_token_count=50),
    Workload("LoRA MLP", LORA_MLP, 4096, 8192, toy_width=40, toy_token_count=1030),
    Workload(
        "LoRA q, k, v, dropout", configure_block(Attention, build_lora, dropout=0.1), 4096, 8192, toy_token_count=50
    ),
    Workload("ORFLEX MLP, dropout", ORFLEX_MLP, 2048, 300, toy_token_count=70),
    Workload(
        "ORFLEX, rank 64",
        functools.partial(build_orflex, rank=64, basis=None, reflections=0, dropout=0.1),
        2048,
        8192,
        toy_token_count=40,
    ),
    Workload(
        "ORFLEX MLP, dropout", functools.partial(ORFLEX_MLP, rank=8), 1024, 300, FP32, toy_width=40, toy_token_count=40
    ),
]
