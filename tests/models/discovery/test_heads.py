"""Head discovery."""

import itertools

import pytest
import timm
import torch
import transformers
from torch import nn

from fused_peft.models.discovery import heads
from tests.tiny_models import TEXT_CONFIG, VISION_CONFIG, build_tiny_llama, build_tiny_llava, build_tiny_vit


def build_custom_model(**children):
    return nn.ModuleDict(children)


def build_block_stack():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), 2)


def build_mlp(*widths):
    return nn.Sequential(*(nn.Linear(a, b) for a, b in itertools.pairwise(widths)))


def build_auto_model(model_type, task, **options):
    config = transformers.AutoConfig.for_model(model_type, **options)
    return getattr(transformers, f"AutoModel{task}").from_config(config)


class AngularMarginHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.centers = nn.Parameter(torch.randn(7, 32))


def build_diffusers_model(class_name, **options):
    import diffusers

    return getattr(diffusers, class_name)(**options)


def build_diffusion_pipeline():
    """The tiny autoencoder has no normalization layer, so its structure alone does not identify it as a backbone."""
    unet, vae = build_diffusers_model("UNet2DModel"), build_diffusers_model("AutoencoderTiny")
    return build_custom_model(text_encoder=build_tiny_llama().model, unet=unet, vae=vae)


WHISPER = {"encoder_layers": 1, "decoder_layers": 1}
CASES = {
    "any name, before its backbone": (
        lambda: build_custom_model(out=nn.Linear(32, 32), net=build_tiny_llama().model),
        ["out"],
        [],
    ),
    "two tasks": (
        lambda: build_custom_model(net=build_tiny_vit(num_classes=0), age=nn.Linear(32, 1), who=AngularMarginHead()),
        ["age", "who"],
        [],
    ),
    "a value head": (
        lambda: build_custom_model(lm=build_tiny_llama(), feed=nn.Linear(32, 32), v=nn.Linear(32, 1)),
        ["v"],
        ["lm.lm_head"],
    ),
    "after a stack": (
        lambda: build_custom_model(body=build_block_stack(), stem=nn.Linear(5, 16), top=build_mlp(16, 16, 16)),
        ["top"],
        [],
    ),
    "before a stack": (
        lambda: build_custom_model(top=nn.Linear(16, 3), stem=nn.Linear(5, 16), body=build_block_stack()),
        ["top"],
        [],
    ),
    "flat": (
        lambda: build_custom_model(a=nn.Conv2d(3, 8, 3), b=nn.Conv2d(8, 4, 3), c=nn.Linear(36, 8), d=nn.Linear(8, 2)),
        ["d"],
        [],
    ),
    "under a softmax": (lambda: build_mlp(16, 16, 3).append(nn.Softmax(1)), ["1"], []),
    "in a wrapper": (lambda: build_custom_model(model=build_mlp(16, 16, 3)), ["model.1"], []),
    "a custom language model": (
        lambda: build_custom_model(e=nn.Embedding(64, 16), body=build_block_stack(), out=nn.Linear(16, 64)),
        [],
        ["out"],
    ),
    "one block": (lambda: build_block_stack().layers[0], [], []),
    "grouped-query attention": (lambda: build_tiny_llama().model.layers[0].self_attn, [], []),
    "a gated MLP": (lambda: build_tiny_llama().model.layers[0].mlp, [], []),
    "inside a pooling block": (lambda: timm.create_model("resnet50_clip"), ["head.proj"], []),
    "DeBERTa": (
        lambda: build_auto_model("deberta-v2", "ForSequenceClassification", **TEXT_CONFIG),
        ["pooler", "classifier"],
        [],
    ),
    "question answering": (lambda: build_auto_model("bert", "ForQuestionAnswering", **TEXT_CONFIG), ["qa_outputs"], []),
    "masked language modeling": (
        lambda: build_auto_model("bert", "ForMaskedLM", **TEXT_CONFIG),
        [],
        ["cls", "cls.predictions.decoder"],
    ),
    "CTC": (lambda: build_auto_model("wav2vec2", "ForCTC", num_hidden_layers=1), ["lm_head"], []),
    "Whisper": (lambda: build_auto_model("whisper", "ForSpeechSeq2Seq", **WHISPER), [], ["proj_out"]),
    "UNet": (lambda: build_diffusers_model("UNet2DModel"), [], []),
    "DiT": (lambda: build_diffusers_model("DiTTransformer2DModel", num_layers=1), [], []),
    "a wrapped UNet": (lambda: build_custom_model(unet=build_diffusers_model("UNet2DModel")), [], []),
    "a diffusion pipeline": (build_diffusion_pipeline, [], []),
    "LLaVA": (build_tiny_llava, [], ["lm_head"]),
    "CLIP": (
        lambda: build_auto_model("clip", "", text_config=dict(TEXT_CONFIG), vision_config=dict(VISION_CONFIG)),
        [],
        [],
    ),
    "Perceiver": (
        lambda: transformers.PerceiverForSequenceClassification(transformers.PerceiverConfig(num_labels=3)),
        ["perceiver.decoder.decoder.final_layer"],
        [],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_heads_are_found_by_structure(case):
    build, trained, frozen = CASES[case]
    with torch.device("meta"):
        model = build()
    assert heads.find_task_heads(model) == trained
    assert heads.find_output_heads(model) == trained + frozen
