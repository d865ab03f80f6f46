"""A whole training step of a Llama decoder, for the frozen model and each library's adapter."""

import contextlib
import dataclasses
import importlib.util
from collections.abc import Collection
from typing import Any, Self
from unittest import mock

import torch
from torch import Tensor, nn

import fused_peft as fp
from benchmarks import baselines, unsloth_lora
from benchmarks.cases import IMAGE_TOKEN_ID, Case, Workload, adapt_copy, build_model, make_image_mask

LIGER = "+liger"  # the suffix of a contender to which Liger is applied after its adapter, as Trainer does
FLOOR = "frozen+liger"
CONTENDERS = (
    *(name + suffix for name in ("frozen", "peft", "our-lora", "our-orflex") for suffix in ("", LIGER)),
    "unsloth-lora+liger",
)
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
_LOSS_POSITIONS = 32  # so few that the loss does not count


@dataclasses.dataclass(frozen=True)
class DecoderStep(Case):
    """LoRA is on all seven projections, and ORFLEX has its defaults. Every backward reaches the embeddings."""

    model: str  # a key of LANGUAGE_MODELS, which gives the widths
    layer_count: int
    batch_size: int
    sequence_length: int
    checkpointing: bool = True
    dropout: float = 0.0  # on the adapters' inputs
    nf4: bool = False
    rank: int = 16  # LoRA's

    def __str__(self) -> str:
        size = f"{self.layer_count} layers of {self.model}, {self.batch_size}×{self.sequence_length:,} tokens"
        options = {
            "checkpointed": self.checkpointing,
            f"dropout {self.dropout}": self.dropout,
            "NF4": self.nf4,
            f"rank {self.rank}": self.rank != 16,
        }
        return ", ".join([size, *(label for label, enabled in options.items() if enabled)])

    def make_toy(self) -> Self:
        return dataclasses.replace(self, model="toy", layer_count=1, batch_size=1, sequence_length=4)

    def _build(self, names: Collection[str], dtype: torch.dtype) -> dict[str, Workload]:
        names = [name for name in CONTENDERS if name in names and self._is_available(name)]
        if not names:
            return {}
        base = build_model(self.model, dtype, num_hidden_layers=self.layer_count).train()
        if self.nf4:
            quantize_to_nf4(base, dtype)
        token_count = self.batch_size * self.sequence_length
        input_ids = torch.randint(IMAGE_TOKEN_ID, (self.batch_size, self.sequence_length))
        input_ids = input_ids.masked_fill(make_image_mask(token_count).view_as(input_ids), IMAGE_TOKEN_ID)
        pixel_values = torch.zeros(1)  # never read, but a call without an image has no image tokens

        def compute_loss(model: nn.Module, ids: Tensor) -> Tensor:
            output = model(input_ids=ids, pixel_values=pixel_values, use_cache=False, logits_to_keep=_LOSS_POSITIONS)
            return nn.functional.cross_entropy(output.logits.flatten(0, 1).float(), ids[:, -_LOSS_POSITIONS:].flatten())

        workloads = {}
        for name in names:
            model = self._add_adapter(base, name.removesuffix(LIGER), dtype)
            if self.checkpointing:
                model.gradient_checkpointing_enable({"use_reentrant": False})
            model.enable_input_require_grads()
            workloads[name] = Workload(model, compute_loss, input_ids, torch.ones(()))
            if name.endswith(LIGER):
                _apply_liger(model, swiglu=not name.startswith("unsloth"))
                workloads[name] = workloads[name]._replace(context=_use_liger_rope)
        return workloads

    def _is_available(self, name: str) -> bool:
        required = {"liger_kernel": LIGER in name, "bitsandbytes": self.nf4}
        has_packages = all(importlib.util.find_spec(package) for package, needed in required.items() if needed)
        if not has_packages or not name.startswith("unsloth"):
            return has_packages
        device_type = torch.get_default_device().type  # Unsloth's NF4 needs a GPU, and its dropout a real device
        is_device_supported = device_type == "cuda" or not (self.nf4 or (self.dropout and device_type == "meta"))
        return is_device_supported and unsloth_lora.import_lora_functions() is not None

    def _add_adapter(self, base: Any, method: str, dtype: torch.dtype) -> Any:
        """Return a copy of ``base`` that shares its weights."""
        if method == "frozen":
            return baselines.copy_sharing_weights(base)
        if method == "our-orflex":
            return adapt_copy(base, fp.ORFLEXConfig(dropout=self.dropout))
        if method == "our-lora":
            options: Any = {"rank": self.rank, "alpha": 2 * self.rank, "dropout": self.dropout}
            return adapt_copy(base, fp.LoRAConfig(target_modules=PROJECTIONS, **options))
        import peft

        lora = peft.LoraConfig(
            r=self.rank, lora_alpha=2 * self.rank, lora_dropout=self.dropout, target_modules=PROJECTIONS
        )
        model = peft.get_peft_model(baselines.copy_sharing_weights(base), lora).base_model.model
        for name, module in model.named_modules():
            if name.endswith(("lora_A", "lora_B")):
                module.to(dtype)
        return unsloth_lora.install_lora_functions(model) if method == "unsloth-lora" else model


def quantize_to_nf4(model: Any, dtype: torch.dtype) -> None:
    """Replace the linear layers of a Llama's blocks by bitsandbytes' 4-bit layers, on any device."""
    import bitsandbytes as bnb

    for name, linear in list(model.model.layers.named_modules()):
        if isinstance(linear, nn.Linear):
            options = {"quant_type": "nf4", "compress_statistics": False}
            layer = bnb.nn.Linear4bit(linear.in_features, linear.out_features, False, dtype, device="meta", **options)
            packed, state = bnb.functional.quantize_4bit(linear.weight.detach(), **options)
            layer.weight = bnb.nn.Params4bit(packed, quant_state=state, bnb_quantized=True, **options)
            model.model.layers.set_submodule(name, layer)
    model.is_loaded_in_4bit = True  # by which peft chooses its layer class


def _apply_liger(model: Any, swiglu: bool) -> None:
    """Patch this instance only. The loss is left alone, since it does not count."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    # These two kernels fail in Triton's interpreter, which a rehearsal on the CPU uses.
    kernels = {"rms_norm": model.device.type != "cpu", "swiglu": swiglu and model.device.type != "cpu"}
    with mock.patch.dict(vars(modeling_llama)):  # Liger also rebinds the module's classes
        apply_liger_kernel_to_llama(rope=False, fused_linear_cross_entropy=False, model=model, **kernels)


def _use_liger_rope() -> contextlib.AbstractContextManager[Any]:
    """The rotary embedding is a module-level function, so it is replaced for one contender's step at a time."""
    from liger_kernel.transformers import liger_rotary_pos_emb
    from transformers.models.llama import modeling_llama

    return mock.patch.object(modeling_llama, "apply_rotary_pos_emb", liger_rotary_pos_emb)


STEP_7B, STEP_2B = DecoderStep("7B", 4, 4, 2048), DecoderStep("2B", 28, 2, 1024)
STEPS = [
    STEP_7B,
    dataclasses.replace(STEP_7B, checkpointing=False),
    STEP_2B,
    dataclasses.replace(STEP_7B, dropout=0.05),
    dataclasses.replace(STEP_7B, nf4=True),
    dataclasses.replace(STEP_2B, checkpointing=False),
]
PROFILED_STEPS = [STEP_7B, STEP_2B, dataclasses.replace(STEP_7B, dropout=0.05)]
PROFILED_CONTENDERS = FLOOR, "our-lora+liger", "our-orflex+liger"
