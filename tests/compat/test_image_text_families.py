"""One family for each way of placing image tokens. ``benchmarks/model_coverage.py`` runs them all."""

import inspect
import re

import pytest
import torch
import transformers

import fused_peft as fp
from benchmarks import image_text_coverage
from fused_peft import verify
from fused_peft.compat import image_text_families
from fused_peft.models.state.named_tensors import get_adapter_layers
from tests.models.patching.test_image_tokens import assert_nearly_equal, copy_with_fixed_mask, generate_logits
from tests.tiny_models import IMAGE, TEXT_CONFIG, TINY_ORFLEX, VISION_CONFIG, build_llava_batch, build_tiny_llama


def check_family(family):
    if family not in image_text_coverage.CLASSES:
        pytest.skip(f"this version of transformers has no {family}")
    if "mm_encoder_outputs" not in inspect.signature(transformers.LlavaModel.forward).parameters:
        pytest.skip("the check's mock encoder is written for later versions of transformers")
    return image_text_coverage.check_family(family)


@pytest.mark.parametrize(
    "family",
    [
        "phi4_multimodal",  # its id is under vision_config
        "chameleon",  # its id is in the vocabulary
        "glm4v",  # a video's frames take the image's id
        "kosmos-2",  # a mask instead of an id
        "deepseek_vl",  # an aligner with the names of an MLP
        "janus",
        "minicpmv4_6",  # a merger
        "muse_glimmer",  # a gate_proj in its attention
        "granite4_vision",  # "Vision" in the name of its language model's config
    ],
)
def test_the_mask_matches_the_positions_of_the_image_features(family):
    result = check_family(family)
    assert (result["status"], result["reason"]) == ("works", "")
    assert all(re.search(r"layers\.\d\.(mlp|ffn)\.\w+$", name) for name in result["adapted"])


def test_a_mixture_is_refused_unless_its_experts_are_excluded():
    assert check_family("llama4")["status"] == "works without its experts"


@pytest.mark.parametrize(
    ("family", "reason"),
    [("mllama", "cross-attention"), ("git", "in front of input_ids"), ("florence2", "encoder-decoder")],
)
def test_a_family_with_no_tokens_to_route_is_refused(family, reason):
    result = check_family(family)
    assert result["status"] == "refused"
    assert reason in result["reason"]


def test_only_the_model_that_contains_the_targets_must_be_routable():
    clip = transformers.CLIPModel(
        transformers.CLIPConfig(text_config=dict(TEXT_CONFIG), vision_config=dict(VISION_CONFIG))
    )
    model = torch.nn.ModuleDict({"clip": clip, "decoder": build_tiny_llama()})
    with pytest.raises(ValueError, match="cannot route the tokens of CLIPModel"):
        fp.adapt(model, fp.ORFLEXConfig(**TINY_ORFLEX))
    assert all(
        name.startswith("decoder")
        for name in get_adapter_layers(fp.adapt(model, fp.ORFLEXConfig(**TINY_ORFLEX, exclude_modules=["clip"])))
    )


def test_the_coverage_check_detects_a_wrong_id(monkeypatch):
    monkeypatch.setattr(
        image_text_families, "_get_token_ids", lambda *args, ids=image_text_families._get_token_ids: ids(*args) | {3}
    )
    assert "the mask is not where" in check_family("blip-2")["reason"]


def build_tiny_blip2(**options):
    qformer = {
        name: TEXT_CONFIG[name] for name in ("hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
    }
    towers = {"vision_config": dict(VISION_CONFIG), "qformer_config": qformer | {"num_hidden_layers": 1}}
    text = {"model_type": "llama", **TEXT_CONFIG, "bos_token_id": 1}
    config = transformers.Blip2Config(**towers, text_config=text, num_query_tokens=4, **options)
    return transformers.Blip2ForConditionalGeneration(config).eval()


def test_a_config_without_its_placeholder_is_refused():
    with pytest.raises(ValueError, match="names no image placeholder"):
        fp.adapt(build_tiny_blip2(), fp.ORFLEXConfig(**TINY_ORFLEX))


def test_generate_with_pixel_values_first_or_with_an_implicit_prompt():
    model = fp.adapt(build_tiny_blip2(image_token_index=IMAGE), fp.ORFLEXConfig(**TINY_ORFLEX))
    verify.randomize_adapters(model)
    pixels, ids = build_llava_batch()["pixel_values"], torch.tensor([[IMAGE] * 4 + [1]] * 2)
    expected = copy_with_fixed_mask(model, ids == IMAGE)(pixels, ids).logits[:, -1]
    assert_nearly_equal(generate_logits(model, pixel_values=pixels)[0], expected)
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    assert_nearly_equal(model.generate(pixels, ids, **options).logits[0], expected)
