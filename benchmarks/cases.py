"""The workloads that are timed and counted: layers, the gated MLP, whole steps and generation, with random weights."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

import fused_peft as fp
from benchmarks import baselines
from fused_peft.models.state.named_tensors import get_adapter_layers
from fused_peft.verify import randomize_adapters

CONTENDERS = "frozen", "paper", "LoRA", "ours"
VISION_MODELS = {
    "ViT-B": "vit_base_patch16_224",
    "ViT-L": "vit_large_patch16_224",
    "Swin-B": "swin_base_patch4_window7_224",
    "toy ViT": "test_vit",
}
# The language model of SmolVLM-256M, one decoder block of LLaVA-NeXT's Mistral-7B, and the widths of Qwen3-VL-2B.
_SIZE_FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
LANGUAGE_MODELS = {
    "SmolVLM": (576, 1536, 30, 9, 3, 49280),
    "7B": (4096, 14336, 1, 32, 8, 1000),
    "2B": (2048, 6144, 28, 16, 8, 1000),
    "Qwen2.5-7B": (3584, 18944, 28, 28, 4, 1000),
    "Llama-3.2-3B": (3072, 8192, 28, 24, 8, 1000),
    "toy": (384, 384, 1, 2, 2, 1000),
}
KRONECKER = {"basis": "kronecker"}
IMAGE_TOKEN_ID = 999
PROMPT_LENGTH = 1024


class Workload(NamedTuple):
    """What one contender runs."""

    module: nn.Module
    forward: Callable[[Any, Tensor], Tensor]  # given the module, or a compiled form of it, and x
    x: Tensor
    dy: Tensor | None  # None where there is no backward
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext  # around the whole step


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case:
    autocast: bool = False  # fp32 weights, with the products in the run's dtype

    def build(self, names: Collection[str], device: torch.device, dtype: torch.dtype) -> dict[str, Workload]:
        """The workload of each contender in ``names`` that this case has."""
        torch.manual_seed(0)
        with device:
            workloads = self._build(names, torch.float32 if self.autocast else dtype)
        return {name: workloads[name] for name in names if name in workloads}

    def _build(self, names: Collection[str], dtype: torch.dtype) -> dict[str, Workload]:
        raise NotImplementedError

    def make_toy(self) -> Self:
        """The same case at a tiny size, to try the code."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Layer(Case):
    method: str
    in_features: int
    out_features: int
    token_count: int
    options: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        options = "".join(f", {name}={value}" for name, value in self.options.items())
        return (
            f"{self.method} {self.in_features}→{self.out_features}, {_format_count(self.token_count, 'token')}{options}"
        )

    def make_toy(self) -> Self:
        return dataclasses.replace(self, in_features=384, out_features=48, token_count=min(self.token_count, 64))

    def _build(self, names: Collection[str], dtype: torch.dtype) -> dict[str, Workload]:
        linear = nn.Linear(self.in_features, self.out_features, dtype=dtype)
        is_orflex = self.method == "ORFLEX"
        layer = (fp.FusedORFLEXLinear if is_orflex else fp.FusedSRSALinear).from_linear(linear, **self.options)
        _randomize_unless_meta(layer)
        mask_holder = baselines.ImageMaskHolder(make_image_mask(self.token_count))
        modules: dict[str, nn.Module] = {"frozen": linear, "ours": layer}
        if "paper" in names:
            modules["paper"] = baselines.make_paper_layer(layer, mask_holder)
        if "LoRA" in names:
            modules["LoRA"] = baselines.copy_with_peft_lora(nn.Sequential(linear), {"0": layer}).get_submodule("0")
        x = torch.randn(self.token_count, self.in_features, dtype=dtype, requires_grad=True)
        dy = torch.randn(self.token_count, self.out_features, dtype=dtype)
        workloads = {name: Workload(module, operator.call, x, dy) for name, module in modules.items()}
        if is_orflex:
            workloads["ours"] = Workload(
                layer, functools.partial(operator.call, image_mask=mask_holder.is_image), x, dy
            )
        return workloads


@dataclasses.dataclass(frozen=True)
class Householder(Case):
    width: int
    reflection_count: int
    row_count: int

    def __str__(self) -> str:
        return f"Householder, {self.reflection_count} reflections of {self.row_count:,}×{self.width:,}"

    def make_toy(self) -> Self:
        return dataclasses.replace(self, width=32, row_count=8)

    def _build(self, names: Collection[str], dtype: torch.dtype) -> dict[str, Workload]:
        reflectors = nn.ParameterList([torch.randn(self.reflection_count, self.width)])
        x = torch.randn(self.row_count, self.width, dtype=dtype, requires_grad=True)
        formulas = {
            "paper": baselines.reflect_sequentially,
            "compact WY": baselines.reflect_compact_wy,
            "ours": fp.householder_product,
        }
        dy = torch.randn_like(x)

        def compute_product(formula: Any, reflectors: nn.ParameterList, x: Tensor) -> Tensor:
            return formula(reflectors[0], x)

        return {
            name: Workload(reflectors, functools.partial(compute_product, formula), x, dy)
            for name, formula in formulas.items()
        }


@dataclasses.dataclass(frozen=True)
class GatedMLP(Case):
    model: str
    token_count: int

    def __str__(self) -> str:
        return f"{self.model} gated MLP, ORFLEX, {self.token_count:,} tokens"

    def make_toy(self) -> Self:
        return dataclasses.replace(self, model="toy", token_count=64)

    def _build(self, names: Collection[str], dtype: torch.dtype) -> dict[str, Workload]:
        from transformers.models.llama.modeling_llama import LlamaMLP

        config, mask = _make_llama_config(self.model), make_image_mask(self.token_count)
        base = nn.Sequential()
        base.add_module("mlp", LlamaMLP(config).to(dtype))
        models = _build_contenders(base, fp.ORFLEXConfig(), names, baselines.ImageMaskHolder(mask))
        x = torch.randn(self.token_count, config.hidden_size, dtype=dtype, requires_grad=True)
        dy = torch.randn_like(x)

        def call_with_mask(model: nn.Module, x: Tensor) -> Tensor:
            with fp.image_mask(mask):
                return model(x)

        return {
            name: Workload(model, call_with_mask if name == "ours" else operator.call, x, dy)
            for name, model in models.items()
        }


@dataclasses.dataclass(frozen=True)
class VisionStep(Case):
    model: str
    image_count: int

    def __str__(self) -> str:
        return f"{self.model} step, {_format_count(self.image_count, 'image')}{', autocast' if self.autocast else ''}"

    def make_toy(self) -> Self:
        return dataclasses.replace(self, model="toy ViT", image_count=1)

    def _build(self, names: Collection[str], dtype: torch.dtype) -> dict[str, Workload]:
        base = build_model(self.model, dtype)
        models = _build_contenders(base, fp.SRSAConfig(), names, baselines.ImageMaskHolder())
        if "Kronecker" in names:
            models["Kronecker"] = adapt_copy(base, fp.SRSAConfig(basis="kronecker"))
        # The frozen model's backward must reach as far as the adapters', so the bias of its first attention trains.
        models["frozen"].get_submodule(next(iter(get_adapter_layers(models["ours"])))).bias.requires_grad_()
        for model in models.values():
            model.get_classifier().requires_grad_()
        images = torch.randn(self.image_count, *base.pretrained_cfg["input_size"], dtype=dtype)
        labels = torch.randint(100, (self.image_count,))

        def compute_loss(model: nn.Module, images: Tensor) -> Tensor:
            return nn.functional.cross_entropy(model(images).float(), labels)

        return {name: Workload(model, compute_loss, images, torch.ones(())) for name, model in models.items()}


@dataclasses.dataclass(frozen=True)
class LanguageStep(Case):
    model: str
    token_count: int

    def __str__(self) -> str:
        return f"{self.model} step, ORFLEX, {self.token_count:,} tokens"

    def make_toy(self) -> Self:
        return dataclasses.replace(self, model="toy", token_count=64)

    def _build(self, names: Collection[str], dtype: torch.dtype) -> dict[str, Workload]:
        models = _build_language_contenders(self.model, fp.ORFLEXConfig(), names, dtype)
        for model in models.values():  # so that the frozen model has a backward too
            model.enable_input_require_grads()
        ids = torch.randint(IMAGE_TOKEN_ID, (self.token_count,)).masked_fill(
            make_image_mask(self.token_count), IMAGE_TOKEN_ID
        )
        ids = ids.view(-1, min(self.token_count, PROMPT_LENGTH))
        pixels = torch.zeros(1)  # never read, but a call without an image has no image tokens

        def compute_loss(model: nn.Module, ids: Tensor) -> Tensor:
            logits = model(input_ids=ids, pixel_values=pixels, use_cache=False, logits_to_keep=32).logits
            return nn.functional.cross_entropy(logits.flatten(0, 1).float(), ids[:, -32:].flatten())

        return {name: Workload(model, compute_loss, ids, torch.ones(())) for name, model in models.items()}


@dataclasses.dataclass(frozen=True)
class Generate(Case):
    model: str
    method: str
    token_count: int  # generated, after a prompt of four tokens

    def __str__(self) -> str:
        return f"{self.model} generate, {self.method}, {_format_count(self.token_count, 'token')}"

    def make_toy(self) -> Self:
        return dataclasses.replace(self, model="toy", token_count=min(self.token_count, 2))

    def _build(self, names: Collection[str], dtype: torch.dtype) -> dict[str, Workload]:
        config = fp.ORFLEXConfig() if self.method == "ORFLEX" else fp.SRSAConfig()
        models = _build_language_contenders(self.model, config, names, dtype)
        prompt = torch.ones(1, 4, dtype=torch.long)
        return {name: Workload(model.eval(), self.generate, prompt, None) for name, model in models.items()}

    def generate(self, model: Any, prompt: Tensor) -> Tensor:
        return model.generate(prompt, max_new_tokens=self.token_count)


def make_image_mask(token_count: int) -> Tensor:
    """Prompts of 1,024 tokens, each with 576 image tokens after the first 32, as LLaVA has."""
    position = torch.arange(token_count) % PROMPT_LENGTH
    return (position >= 32) & (position < 608)


def build_model(name: str, dtype: torch.dtype, **sizes: int) -> Any:
    if name in VISION_MODELS:
        import timm

        return timm.create_model(VISION_MODELS[name], num_classes=100).to(dtype)
    import transformers

    return transformers.AutoModelForCausalLM.from_config(_make_llama_config(name, **sizes), dtype=dtype)


def _make_llama_config(name: str, **overrides: int) -> Any:
    import transformers

    sizes = dict(zip(_SIZE_FIELDS.split(), LANGUAGE_MODELS[name], strict=True)) | overrides
    # With no end token, every contender generates the same number of tokens.
    return transformers.LlamaConfig(**sizes, image_token_id=IMAGE_TOKEN_ID, eos_token_id=None)


def adapt_copy(base: nn.Module, config: Any) -> nn.Module:
    model = fp.adapt(baselines.copy_sharing_weights(base), config)
    _randomize_unless_meta(model)
    return model


def _randomize_unless_meta(module: nn.Module) -> None:
    if not next(module.parameters()).is_meta:
        randomize_adapters(module, gain=0.1)


def _build_contenders(
    base: nn.Module, config: Any, names: Collection[str], mask_holder: baselines.ImageMaskHolder
) -> dict[str, Any]:
    models = {"frozen": baselines.copy_sharing_weights(base), "ours": adapt_copy(base, config)}
    layers = get_adapter_layers(models["ours"])
    if "paper" in names:
        models["paper"] = baselines.copy_with_paper_layers(base, layers, mask_holder)
    if "LoRA" in names:
        models["LoRA"] = baselines.copy_with_peft_lora(base, layers)
    return models


def _build_language_contenders(model: str, config: Any, names: Collection[str], dtype: torch.dtype) -> dict[str, Any]:
    mask_holder = baselines.ImageMaskHolder()
    models = _build_contenders(build_model(model, dtype), config, names, mask_holder)
    if "paper" in models and isinstance(config, fp.ORFLEXConfig):
        mask_holder.track_input_ids(models["paper"].get_input_embeddings(), IMAGE_TOKEN_ID)
    return models


def _format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
