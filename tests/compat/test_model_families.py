"""One family for each attention layout. ``benchmarks/model_coverage.py`` runs them all."""

import copy

import pytest
import torch

import fused_peft as fp
from benchmarks.model_coverage import build_text_case, build_timm_case, build_vision_case, check_model
from fused_peft import verify

VIT = {"img_size": 32, "embed_dim": 32, "num_heads": 2}
STAGES = {"img_size": 32, "embed_dim": 16, "depths": (2, 1), "num_heads": (2, 2), "window_size": 4}
SEPARATE_PROJECTIONS = "self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.o_proj"


def assert_supported(case, expected_layers):
    result = check_model(*case)
    assert (result["status"], result.get("reason")) == ("works", None)
    assert not result.keys() & {"excluded", "no_gradient_in_the_base_model"}
    assert result["adapted"] == expected_layers


@pytest.mark.parametrize(
    ("model_name", "options", "expected_layers"),
    [
        ("vit_tiny_patch16_224:2", VIT, "attn.qkv attn.proj"),
        ("vit_base_patch16_xp_224:1", VIT, "in_proj attn_out_proj"),
        ("beit_base_patch16_224:1", VIT, "attn.qkv attn.proj"),
        ("eva02_tiny_patch14_224:1", VIT | {"img_size": 28}, "attn.qkv attn.proj"),
        ("eva02_base_patch14_224:1", VIT | {"img_size": 28}, "attn.q_proj attn.k_proj attn.v_proj attn.proj"),
        ("cait_xxs24_224:1", VIT, "attn.qkv attn.proj attn.q attn.k attn.v"),
        (
            "tnt_s_patch16_224:1",
            {"img_size": 32, "embed_dim": 24},
            "attn_in.qk attn_in.v attn_in.proj attn_out.qk attn_out.v attn_out.proj",
        ),
        ("swin_tiny_patch4_window7_224", STAGES, "attn.qkv attn.proj"),
        ("swinv2_tiny_window8_256", STAGES, "attn.qkv attn.proj"),
        ("pvt_v2_b0", {"depths": (1, 1, 1, 1), "embed_dims": (8, 16, 20, 32)}, "attn.q attn.kv attn.proj"),
    ],
)
def test_timm(model_name, options, expected_layers):
    assert_supported(build_timm_case(model_name, **options), expected_layers)


def test_torchvision():
    from torchvision import models

    x = {"": torch.randn(2, 3, 32, 32)}
    vit = models.VisionTransformer(32, 8, num_layers=2, num_heads=2, hidden_dim=16, mlp_dim=24)
    assert_supported((vit, x), "self_attention.out_proj self_attention.in_proj")
    assert_supported((models.SwinTransformer([4, 4], 16, [2, 1], [2, 2], [4, 4]), x), "attn.qkv attn.proj")


@pytest.mark.parametrize("model_type", ["vit", "dinov2", "beit", "clip", "vitdet"])
def test_transformers_vision(model_type):
    """Layer names differ between releases, so compare the count: two blocks of four layers of width 64."""
    result = check_model(*build_vision_case(model_type))
    assert (result["status"], result["adapter_parameters"]) == ("works", 2 * 4 * 3 * 64)


@pytest.mark.parametrize(
    ("model_type", "expected_layers"),
    [
        ("llama", SEPARATE_PROJECTIONS),
        ("gpt2", "attn.c_attn attn.c_proj"),
        ("phi3", "self_attn.o_proj self_attn.qkv_proj"),
        ("gpt_neox", "attention.query_key_value attention.dense"),
        ("bert", "attention.self.query attention.self.key attention.self.value attention.output.dense"),
        ("t5", " ".join(f"{block}.{role}" for block in ("SelfAttention", "EncDecAttention") for role in "qkvo")),
    ],
)
def test_transformers_text(model_type, expected_layers):
    assert_supported(build_text_case(model_type), expected_layers)


@pytest.mark.parametrize(
    ("model_name", "expected_layers"),
    [
        ("mobilevitv2_050", "attn.qkv_proj attn.out_proj"),
        ("shvit_s1", "mixer.m.qkv.c c"),
        ("cpubone_b0_bfrobust", "pwise upsampling.0"),
    ],
)
def test_convolutional_projections(model_name, expected_layers):
    assert_supported((build_timm_case(model_name)[0], {"": torch.randn(1, 3, 128, 128)}), expected_layers)


@pytest.mark.parametrize("layer_type", ["Conv1D", "convolution"])
def test_conv1d_and_convolution_adapters_save_and_load(layer_type, tmp_path):
    from timm.layers import Attention2d

    if layer_type == "Conv1D":
        model, inputs = build_text_case("gpt2")
        x = inputs["input_ids"]
    else:
        model, x = torch.nn.Sequential(Attention2d(32)), torch.randn(2, 32, 3, 3)
    base = copy.deepcopy(model.eval())
    verify.randomize_adapters(fp.adapt(model, fp.SRSAConfig(target_modules=["q", "v", "o"])))
    assert not torch.allclose(base(x)[0], model(x)[0], atol=1e-3)
    fp.save_adapter(model, tmp_path)
    fp.load_adapter(base, tmp_path)
    torch.testing.assert_close(base(x)[0], model(x)[0])


def test_the_coverage_check_detects_a_bypassed_adapter():
    model, inputs = build_timm_case("vit_tiny_patch16_224:1", **VIT)
    attention, weight = model.blocks[0].attn, model.blocks[0].attn.proj.weight
    attention.forward = lambda x, **_: attention.qkv(x).unflatten(-1, (3, -1)).sum(-2) @ weight
    assert check_model(model, inputs)["reason"] == "no gradient reaches attn.proj"


def test_a_fresh_beit_equals_its_base_bit_for_bit():
    """The base is frozen, since PyTorch selects another matmul kernel if the weight requires a gradient."""
    model, inputs = build_timm_case("beit_base_patch16_224:1", **VIT)
    with torch.no_grad():
        base = model.eval().requires_grad_(False)(inputs[""])
        assert torch.equal(fp.adapt(model, fp.SRSAConfig(modules_to_save=[]))(inputs[""]), base)
