"""``fused-peft check``: reports the backend of this machine, and compares its results with fp64."""

import functools
import importlib.metadata
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fused_peft import backends, verify
from fused_peft.layers.mask_scope import image_mask
from fused_peft.layers.orflex import FusedORFLEXLinear
from fused_peft.layers.srsa import FusedSRSALinear
from fused_peft.models.adapt import adapt
from fused_peft.models.config import LoRAConfig, SRSAConfig
from fused_peft.models.patching import gated_mlp_forward
from fused_peft.ops.householder.op import householder_product
from fused_peft.ops.srsa.plan import Plan

WIDTH, FEW_TOKENS, MANY_TOKENS = 96, 5, 1100
ORFLEX_OPTIONS: dict[str, Any] = {"rank": 8, "alpha": 12, "basis_scale": 3}
SRSA_CASES: dict[str, tuple[Plan, int, dict[str, Any]]] = {
    "SRSA, direct": ("direct", FEW_TOKENS, {}),
    "SRSA, direct with dropout": ("direct", MANY_TOKENS, {"dropout": 0.1}),
    "SRSA, folded with reflections": ("folded", MANY_TOKENS, {"reflections": 3}),
    "SRSA, refolded": ("refolded", MANY_TOKENS, {}),
    "SRSA, Kronecker basis": ("streamed", MANY_TOKENS, {"basis": "kronecker"}),
}


class _HouseholderChain(nn.Module):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.u = nn.Parameter(torch.randn(8, WIDTH, device=device))

    def forward(self, x: Tensor) -> Tensor:
        return householder_product(self.u, x)


class _GatedMLP(nn.Module):
    def __init__(self, build_layer: Callable[[int, int], nn.Module]) -> None:
        super().__init__()
        self.gate, self.up, self.down = build_layer(WIDTH, 200), build_layer(WIDTH, 200), build_layer(200, WIDTH)
        gated_mlp_forward.patch_gated_mlps(self)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


class _DecoderBlock(nn.Module):
    """Self-attention's three projections and a gated MLP, without the attention itself."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        linear = functools.partial(nn.Linear, device=device, dtype=dtype)
        self.q_proj, self.k_proj, self.v_proj = (linear(WIDTH, WIDTH) for _ in range(3))
        self.mlp = _GatedMLP(linear)

    def forward(self, x: Tensor) -> Tensor:
        return self.mlp(self.q_proj(x) + self.k_proj(x) - self.v_proj(x))


def _build_cases(device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, nn.Module, list[Tensor]]]:
    def sample_activations(tokens: int, out_features: int) -> list[Tensor]:
        return [torch.randn(tokens, width, device=device, dtype=dtype) for width in (WIDTH, out_features)]

    for name, (plan, tokens, options) in SRSA_CASES.items():
        layer = FusedSRSALinear(WIDTH, 3 * WIDTH, True, device, dtype, rank=2, alpha=3, slices=3, **options)
        layer.plan = plan
        yield name, layer, sample_activations(tokens, 3 * WIDTH)
    group = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, device=device, dtype=dtype) for _ in range(3)))
    config = SRSAConfig(target_modules=["0", "1", "2"], modules_to_save=[])
    yield "SRSA, three folded at once", adapt(group, config), sample_activations(MANY_TOKENS, WIDTH)
    for name, tokens in (("ORFLEX, few tokens", FEW_TOKENS), ("ORFLEX, many tokens", MANY_TOKENS)):
        orflex = FusedORFLEXLinear(WIDTH, 80, True, device, dtype, dropout=0.1, **ORFLEX_OPTIONS)
        yield name, orflex, sample_activations(tokens, 80)
    build_orflex = functools.partial(FusedORFLEXLinear, device=device, dtype=dtype, **ORFLEX_OPTIONS)
    yield "ORFLEX, gated MLP", _GatedMLP(build_orflex), sample_activations(MANY_TOKENS, WIDTH)
    lora = LoRAConfig(rank=16, alpha=24, dropout=0.1, target_modules=".*(_proj|gate|up|down)", modules_to_save=[])
    yield (
        "LoRA, q, k, v and gated MLP",
        adapt(_DecoderBlock(device, dtype), lora),
        sample_activations(MANY_TOKENS, WIDTH),
    )
    yield "Householder product", _HouseholderChain(device), sample_activations(64, WIDTH)


def _print_backend(device: torch.device) -> None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    reason = backends.get_triton_unsupported_reason(device, torch.float32)
    triton = "" if reason else f", Triton {importlib.metadata.version('triton')}"
    print(f"torch {torch.__version__}{triton}, on {name}")
    if reason:
        print(f"backend: torch, because {reason}")
    elif device.type != "cuda":
        print("backend: torch; checking the Triton kernels in their interpreter, because TRITON_INTERPRET=1")
    else:
        from fused_peft.ops.householder.cuda_backend import get_extension_load_error

        print("backend: triton, because this GPU is Ampere or newer and Triton is installed")
        reason = get_extension_load_error()
        print(f"Householder chain: {f'PyTorch, because {reason}' if reason else 'CUDA extension'}")


def run_checks(device: str | None = None) -> bool:
    """Print the backend and each case's error on ``device``. Return whether every error is within its bound."""
    resolved = backends.resolve_device(device)
    _print_backend(resolved)
    print("\nworst error against fp64, over the output and all gradients")
    passed = True
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        torch.manual_seed(0)
        with backends.backend("torch" if backends.get_triton_unsupported_reason(resolved, dtype) else "triton"):
            for name, module, tensors in _build_cases(resolved, dtype):
                verify.randomize_adapters(module)
                with image_mask(torch.arange(len(tensors[0]), device=resolved) % 300 < 3):
                    comparisons = verify.compare_with_reference(module, *tensors)
                worst = max(comparisons, key=lambda c: (not c.passed, c.error.rms / c.bound.rms))
                passed &= worst.passed
                print(
                    f"{'ok  ' if worst.passed else 'FAIL'} {name:30} {str(dtype).removeprefix('torch.'):9}"
                    f"{backends.select_backend(resolved, dtype):7}{worst.error.rms:.1e} "
                    f"(bound {worst.bound.rms:.1e}, in {worst.name})"
                )
    print("\nall checks passed" if passed else "\nsome checks FAILED")
    return passed
