"""Every setting of the two papers as a config, with its parameter count. docs/papers.md has the same tables."""

import pytest
import timm
import torch

import fused_peft as fp
from fused_peft import verify
from fused_peft.models.state.named_tensors import get_adapter_layers
from tests.tiny_models import TINY_ORFLEX, build_llava_batch, build_tiny_llava, build_tiny_vit

VIT_B, VIT_L, SWIN_B = "vit_base_patch16_224", "vit_large_patch16_224", "swin_base_patch4_window7_224"
# The papers count a head too: for the mean of 940 classes over 19 VTAB tasks, or of 1,173 over 5 FGVC tasks.
VTAB, FGVC = 940 / 19, 1173 / 5
QV = ["q", "v"]


def adapt_on_meta(name, config_class=fp.SRSAConfig, **options):
    with torch.device("meta"):
        return fp.adapt(timm.create_model(name, num_classes=1), config_class(**options))


@pytest.mark.parametrize(
    ("name", "options", "classes", "adapter", "paper", "excess"),
    [
        pytest.param(VIT_B, {}, VTAB, 110_592, 0.15, 0, id="table 1"),
        pytest.param(VIT_B, {"basis": "kaiming"}, VTAB, 110_592, 0.15, 0, id="table 1, SRSA-R"),
        pytest.param(
            VIT_B, {"config_class": fp.LoRAConfig, "target_modules": QV}, VTAB, 294_912, 0.33, 0, id="table 1, LoRA"
        ),
        pytest.param(VIT_B, {}, FGVC, 110_592, 0.29, 0, id="table 2"),
        pytest.param(VIT_L, {}, VTAB, 294_912, 0.30, 0.05, id="table 3"),
        pytest.param(SWIN_B, {}, VTAB, 144_384, 0.19, 0.01, id="table 4"),
        pytest.param(VIT_B, {"share_across_layers": False}, VTAB, 110_592, 0.15, 0, id="table 5, within"),
        pytest.param(
            VIT_B,
            {"share_across_layers": False, "share_within_layer": False},
            VTAB,
            110_592,
            0.15,
            0,
            id="table 5, none",
        ),
        pytest.param(VIT_B, {"target_modules": [*QV, "fc1", "fc2"]}, VTAB, 165_888, 0.20, 0, id="table 6"),
        pytest.param(VIT_B, {"target_modules": QV, "rank": 0}, VTAB, 18_432, 0.05, 0.01, id="table 14, 0"),
        pytest.param(VIT_B, {"target_modules": QV, "rank": 1}, VTAB, 55_296, 0.08, 0.01, id="table 14, 1"),
        pytest.param(VIT_B, {"target_modules": QV, "rank": 2}, VTAB, 92_160, 0.12, 0.01, id="table 14, 2"),
        pytest.param(VIT_B, {"target_modules": QV, "rank": 4}, VTAB, 165_888, 0.20, 0, id="table 14, 4"),
    ],
)
def test_srsa_parameter_counts(name, options, classes, adapter, paper, excess):
    summary = fp.summary(adapt_on_meta(name, **options))
    assert summary.adapter_parameters == adapter
    head = (summary.trainable_parameters - adapter) * classes
    assert round((adapter + head) / 1e6, 2) == pytest.approx(paper + excess)


def get_distinct_bases(model):
    return {basis for layer in get_adapter_layers(model).values() for basis in layer.get_frozen_bases()}


def test_swin_shares_one_basis_in_each_stage():
    assert sorted(basis.args[-1] for basis in get_distinct_bases(adapt_on_meta(SWIN_B))) == [128, 256, 512, 1024]


@pytest.mark.parametrize(("across", "within", "bases"), [(True, True, 1), (False, True, 4), (False, False, 8)])
def test_sharing_schemes(across, within, bases):
    model = fp.adapt(build_tiny_vit(), fp.SRSAConfig(share_across_layers=across, share_within_layer=within))
    assert len({tuple(basis.compute_fingerprint()) for basis in get_distinct_bases(model)}) == bases


def test_targeting_q_and_v_does_not_update_the_keys():
    model = fp.adapt(build_tiny_vit(), fp.SRSAConfig(target_modules=QV))
    verify.randomize_adapters(model)
    assert [block.any() for block in model.blocks[0].attn.qkv.delta_weight().chunk(3)] == [True, False, True]


ORFLEX_ROWS = {
    "decoupled": {"basis": None, "mlp": False, "reflections": 0},
    "frozen orthogonal": {"train_down": False, "basis_scale": 1, "mlp": False, "reflections": 0},
    "QR, Kaiming": {"basis": "kaiming", "reflections": 0},
    "QR, orthogonal": {"reflections": 0},
    "ORFLEX": {},
}


@pytest.mark.parametrize(
    ("options", "adapter"),
    [
        (ORFLEX_ROWS["decoupled"], 113_246_208),  # twice the 56.62M of the paper's LoRA
        (ORFLEX_ROWS["frozen orthogonal"], 67_108_864),
        (ORFLEX_ROWS["QR, Kaiming"], 68_497_408),
        (ORFLEX_ROWS["QR, orthogonal"], 68_497_408),
        (ORFLEX_ROWS["ORFLEX"], 70_660_096),
        ({"rank": 24}, 53_277_696),  # the nearest to the paper's 54.41M
    ],
)
def test_orflex_parameter_counts_on_llava_next_mistral_7b(options, adapter):
    from transformers import LlavaNextConfig, LlavaNextForConditionalGeneration

    config = LlavaNextConfig(text_config={"model_type": "mistral"}, vision_config={"num_hidden_layers": 1})
    with torch.device("meta"):
        summary = fp.summary(fp.adapt(LlavaNextForConditionalGeneration(config), fp.ORFLEXConfig(**options)))
    assert summary.adapter_parameters == summary.trainable_parameters == adapter


@pytest.mark.parametrize("options", [*ORFLEX_ROWS.values(), {"gamma": 0}, {"gamma": 0.5}], ids=str)
def test_every_orflex_setting_reduces_the_loss(options):
    model, inputs = fp.adapt(build_tiny_llava(), fp.ORFLEXConfig(**TINY_ORFLEX | options)), build_llava_batch()
    before = model(**inputs).loss
    before.backward()
    torch.optim.SGD([tensor for tensor in model.parameters() if tensor.requires_grad], 0.1).step()
    assert model(**inputs).loss < before - 1e-3
