"""Selection of target layers and of the trained head."""

import io

import pytest
import timm
import torch
import transformers
from torch import nn

import fused_peft as fp
from benchmarks.image_text_coverage import parse_advised_exclusions
from fused_peft.models.state.named_tensors import get_adapter_layers
from tests.tiny_models import TEXT_CONFIG, VISION_CONFIG, build_tiny_llava, build_tiny_vit


def adapt_and_get_layers(model, targets=None, **options):
    return get_adapter_layers(fp.adapt(model, fp.SRSAConfig(target_modules=targets, **options)))


def get_attribute_names(layers):
    return {name.rpartition(".")[2] for name in layers}


def build_text_model(model_type, auto_class=transformers.AutoModel, **options):
    return auto_class.from_config(transformers.AutoConfig.for_model(model_type, **TEXT_CONFIG | options))


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        (["qkv"], {"qkv"}),
        (["attn.proj", "fc2"], {"proj", "fc2"}),
        (r".*\.fc\d", {"fc1", "fc2"}),
        ("o", {"proj"}),
        ("all-linear", {"qkv", "proj", "fc1", "fc2"}),
    ],
)
def test_target_modules_accepts_names_roles_and_regular_expressions(targets, expected):
    assert get_attribute_names(adapt_and_get_layers(build_tiny_vit(), targets)) == expected


def get_attention_builders():
    from timm.layers import Attention
    from timm.models import beit, efficientformer, maxxvit

    return {
        "plain": lambda: Attention(16, 2),
        "wider than its input": lambda: Attention(16, 2, attn_head_dim=24),
        "reads the weight": lambda: beit.Attention(16, 2, qkv_bias=True),
        "heads last": lambda: maxxvit.AttentionCl(16, dim_head=8, head_first=False),
        "heads first": lambda: maxxvit.AttentionCl(16, dim_head=8, head_first=True),
        "interleaved": lambda: timm.models.tiny_vit.Attention(16, 8, 2, attn_ratio=1, resolution=(2, 2)),
        "unequal": lambda: efficientformer.Attention(16, 4, 2, resolution=2),
    }


@pytest.mark.parametrize("kind", ["plain", "wider than its input", "reads the weight", "heads last"])
def test_role_v_selects_the_value_slice(kind):
    """The output is linear in the values, and in nothing else."""
    block, x = get_attention_builders()[kind]().double(), torch.randn(2, 4, 16, dtype=torch.float64)
    (layer,) = adapt_and_get_layers(block, ["v"]).values()
    outputs = []
    for scale in (0, 1, 2):
        nn.init.constant_(layer.lam, scale)
        outputs.append(block(x))
    assert (outputs[1] - outputs[0]).norm() > 0.1
    torch.testing.assert_close(outputs[2] - outputs[1], outputs[1] - outputs[0])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (get_attention_builders()["heads first"], "interleaved"),
        (get_attention_builders()["interleaved"], "interleaved"),
        (get_attention_builders()["unequal"], "unequal"),
        (lambda: build_text_model("gpt_neox"), "interleaved"),
        (lambda: build_text_model("bloom"), "interleaved"),
        (lambda: build_text_model("deberta", pooler_hidden_size=32), "interleaved"),
        (lambda: build_text_model("persimmon"), "interleaved"),
        (lambda: build_text_model("codegen", rotary_dim=4), "interleaved"),
        (lambda: build_text_model("phi3"), "unequal"),
        # Grouped queries whose widths, 64 + 16 + 16, add up to three times the input's.
        (lambda: build_text_model("phi3", head_dim=16, num_key_value_heads=1), "unequal"),
    ],
)
def test_selecting_q_and_v_raises_for_a_noncontiguous_or_unequal_layout(build, message):
    model = build()
    with pytest.raises(ValueError, match=message):
        adapt_and_get_layers(model, ["q", "v"])
    assert all(layer.options.adapted_slices is None for layer in adapt_and_get_layers(model, ["q", "k", "v"]).values())


def build_custom_attention(split_expression, arguments="x"):
    """Return a block with no source file, as in a notebook or a frozen program."""
    namespace = {"torch": torch}
    exec(
        f"def forward(self, {arguments}):\n y = self.qkv(x)\n q, k, v = {split_expression}\n return self.proj(x)",
        namespace,
    )
    block = type("Attention", (nn.Module,), {"forward": namespace["forward"]})()
    block.qkv, block.proj = nn.Linear(24, 72), nn.Linear(24, 24)
    return block


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("split_expression", "arguments", "message"),
    [
        ("y.chunk(3, -1)", "x", None),
        ("y[..., :24], y[..., 24:48], y[..., 48:]", "x, mask", None),
        ("y.view(-1, height, width, 3, 2, 12).unbind(3)", "x, height, width", None),
        ("y.reshape(len(x), 3, 4, -1).permute(1, 0, 2, 3)", "x", None),
        ("y.unflatten(-1, (2, 3, 12)).unbind(-2)", "x", "is interleaved"),
        ("torch.split(y.unflatten(-1, (3, 24)), 8, -1)", "x", "is interleaved"),
        ("(y + bias.table).chunk(3, -1)", "x, bias", "may be interleaved"),
    ],
)
def test_the_probe_detects_the_layout_of_a_custom_block(split_expression, arguments, message, device):
    with torch.device(device):
        block = build_custom_attention(split_expression, arguments).bfloat16()
        if message:
            with pytest.raises(ValueError, match=message):
                adapt_and_get_layers(block, ["q", "v"])
        else:
            assert adapt_and_get_layers(block, ["q", "v"])["qkv"].options.adapted_slices == (0, 2)


def test_the_layout_probe_has_no_side_effects():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.qkv, self.proj = nn.BatchNorm1d(256), nn.Linear(8, 24), nn.Linear(8, 8)
            self.cache = {}

        def forward(self, x):
            self.cache[x.device] = torch.randn(())
            q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
            return self.proj(q * k + v)

    block, calls = Attention(), []
    block.qkv.register_forward_hook(lambda *args: calls.append(args))
    random_state = torch.get_rng_state()
    (target,) = fp.SRSAConfig(target_modules=["q", "v"]).find_targets(block)
    assert target.selected_slices == (0, 2)
    assert (block.cache, calls, block.training, block.norm.num_batches_tracked) == ({}, [], True, 0)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("name", ["pvt_v2_b0", "twins_pcpvt_small", "hiera_tiny_224", "coat_lite_tiny"])
def test_blocks_that_need_the_grid_are_probed_too(name):
    with torch.device("meta"):
        layers = adapt_and_get_layers(timm.create_model(name), ["v"])
    assert all(layer.options.adapted_slices == (layer.options.slices - 1,) for layer in layers.values())


def test_gpt2s_cross_attention_fuses_only_keys_and_values():
    layers = adapt_and_get_layers(build_text_model("gpt2", add_cross_attention=True, num_hidden_layers=1), ["q", "v"])
    assert {name: layer.options.adapted_slices for name, layer in layers.items()} == {
        "h.0.attn.c_attn": (0, 2),
        "h.0.crossattention.c_attn": (1,),
        "h.0.crossattention.q_attn": None,
    }


def test_slices_can_be_specified_explicitly():
    (layer,) = adapt_and_get_layers(
        get_attention_builders()["interleaved"](), ["qkv"], slices=6, adapted_slices=[2, 5]
    ).values()
    assert layer.lam.shape == (2, 8)


def test_pointwise_convolutions_are_projections():
    from timm.layers import Attention, Attention2d

    layers = adapt_and_get_layers(nn.Sequential(Attention2d(32), Attention(32)), ["q", "v", "o"])
    assert {name: layer.options.adapted_slices for name, layer in layers.items()} == {
        "0.qkv": (0, 2),
        "0.proj": None,
        "1.qkv": (0, 2),
        "1.proj": None,
    }


def test_all_linear_selects_conv1d_but_no_convolution():
    from timm.layers import Attention2d

    model = nn.ModuleDict({"text": build_text_model("gpt2"), "image": Attention2d(32)})
    assert get_attribute_names(adapt_and_get_layers(model, "all-linear", modules_to_save=[])) == {
        "c_attn",
        "c_proj",
        "c_fc",
    }


def test_a_patch_embedding_named_proj_is_not_a_target():
    assert list(adapt_and_get_layers(build_tiny_vit(depth=1), ["proj"])) == ["blocks.0.attn.proj"]


def build_mixture_of_experts():
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    return build_text_model("qwen2_moe", **experts, shared_expert_intermediate_size=8)


def build_peft_wrapped_model():
    import peft

    return peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj"]), build_text_model("llama"))


def build_attention_with_3x3_output():
    from timm.layers import Attention2d

    block = Attention2d(32)
    block.proj = nn.Conv2d(32, 32, 3, padding=1)
    return nn.Sequential(block)


@pytest.mark.parametrize(
    ("build", "targets", "cause", "remaining"),
    [
        (build_mixture_of_experts, ["fc1"], "stack of experts", {"gate_proj", "up_proj"}),
        (build_mixture_of_experts, ["up_proj"], "stack of experts", {"up_proj"}),
        (build_mixture_of_experts, r".*mlp.*(gate|down)_proj", "stack of experts", {"gate_proj", "down_proj"}),
        (build_peft_wrapped_model, None, "peft has wrapped it", {"k_proj", "v_proj", "o_proj"}),
        (build_peft_wrapped_model, r".*attn\.[qv].*", "peft has wrapped it", {"v_proj"}),
        (build_attention_with_3x3_output, None, "this Conv2d is neither", {"qkv"}),
    ],
)
def test_an_unsupported_target_raises_with_valid_exclude_modules(build, targets, cause, remaining):
    model = build()
    with pytest.raises(ValueError, match=cause) as error:
        adapt_and_get_layers(model, targets)
    assert (
        get_attribute_names(adapt_and_get_layers(model, targets, exclude_modules=parse_advised_exclusions(error.value)))
        == remaining
    )


def test_stacked_experts_do_not_affect_other_targets():
    assert get_attribute_names(adapt_and_get_layers(build_mixture_of_experts())) == {
        "q_proj",
        "k_proj",
        "v_proj",
        "o_proj",
    }
    with pytest.raises(ValueError, match="No other layer is targeted"):
        adapt_and_get_layers(build_mixture_of_experts(), ["experts.down_proj"])


@pytest.mark.parametrize("excluded", [["attn.proj"], ["blocks.0.mlp.fc1", "qkv"], r"blocks\.1\..*", r".*fc\d"])
def test_exclude_modules_matches_peft(excluded):
    import peft

    options = {"target_modules": r"blocks.*(qkv|proj|fc1|fc2)", "exclude_modules": excluded}
    peft_model = peft.inject_adapter_in_model(peft.LoraConfig(**options), build_tiny_vit())
    expected = [name for name, module in peft_model.named_modules() if hasattr(module, "lora_A")]
    assert list(get_adapter_layers(fp.adapt(build_tiny_vit(), fp.SRSAConfig(**options)))) == expected


def test_exclude_modules_accepts_blocks_and_any_name_of_a_shared_layer():
    assert list(adapt_and_get_layers(build_tiny_vit(), exclude_modules=["blocks.0"])) == [
        "blocks.1.attn.qkv",
        "blocks.1.attn.proj",
    ]
    model = build_tiny_vit()
    model.blocks[1].attn.proj = model.blocks[0].attn.proj
    assert get_attribute_names(adapt_and_get_layers(model, exclude_modules=["blocks.1.attn.proj"])) == {"qkv"}


@pytest.mark.parametrize(
    ("excluded", "message"),
    [(["prog"], "'prog' matches no module"), (["attn"], "nothing to adapt"), ("(", "not a regular"), (3, "list of")],
)
def test_invalid_exclude_modules_raises(excluded, message):
    with pytest.raises(ValueError, match=message):
        adapt_and_get_layers(build_tiny_vit(), exclude_modules=excluded)


@pytest.mark.parametrize(
    ("model_type", "auto_class"),
    [
        ("whisper", transformers.AutoModelForSpeechSeq2Seq),
        ("bert", transformers.AutoModelForMaskedLM),
        ("gpt_neox", transformers.AutoModelForCausalLM),
        ("gpt2", transformers.AutoModelForCausalLM),
    ],
)
def test_all_linear_excludes_the_output_head(model_type, auto_class):
    with torch.device("meta"):
        model = build_text_model(model_type, auto_class, decoder_attention_heads=4, decoder_layers=1)
        layers = adapt_and_get_layers(model, "all-linear")
    assert all(name.startswith(model.base_model_prefix + ".") for name in layers)


@pytest.mark.parametrize("config", [fp.SRSAConfig(target_modules=["q"], rank=3), fp.ORFLEXConfig(exclude_modules="a")])
def test_a_config_loads_with_weights_only(config):
    torch.save({"hyper_parameters": {"config": config}}, file := io.BytesIO())
    file.seek(0)
    assert torch.load(file, weights_only=True)["hyper_parameters"]["config"] == config


def test_an_unpickled_config_is_validated():
    vars(config := fp.SRSAConfig())["rank"] = 10**9
    torch.save(config, file := io.BytesIO())
    file.seek(0)
    with pytest.raises(ValueError, match="rank must be"):
        torch.load(file, weights_only=True)


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_checkpoint_with_a_config_loads(tmp_path):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters()
            self.model = fp.adapt(build_tiny_vit(depth=1), config)

    module = Classifier(fp.SRSAConfig(target_modules=["q", "v"]))
    trainer = lightning.Trainer(accelerator="cpu", logger=False, default_root_dir=tmp_path)
    trainer.strategy.connect(module)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    loaded = Classifier.load_from_checkpoint(tmp_path / "last.ckpt", weights_only=True)
    assert loaded.hparams.config == module.hparams.config
    torch.testing.assert_close(loaded.state_dict(), module.state_dict())


def test_an_output_projection_is_detected_by_its_shape():
    from torchvision.models.maxvit import RelativePositionalMultiHeadAttention

    assert list(adapt_and_get_layers(RelativePositionalMultiHeadAttention(16, 8, 4))) == ["to_qkv", "merge"]


def test_a_state_space_mixer_is_not_attention():
    with torch.device("meta"), pytest.raises(ValueError, match="found no q/k/v/o projection"):
        adapt_and_get_layers(build_text_model("mamba2", num_heads=4, head_dim=16, n_groups=1))


@pytest.mark.parametrize("targets", [None, ["q_proj", "v_proj"], ".*q_proj", "all-linear", ["fc1"]])
def test_language_targets_exclude_the_vision_tower(targets):
    assert all("language_model" in name for name in adapt_and_get_layers(build_tiny_llava(), targets))


def test_an_entry_that_names_the_vision_tower_selects_its_layers():
    layers = adapt_and_get_layers(build_tiny_llava(), r".*vision.*q_proj")
    assert len(layers) == 2
    assert all("vision_tower" in name for name in layers)
    with pytest.raises(ValueError, match=r"only an entry that names it reaches into model\.vision_tower"):
        adapt_and_get_layers(build_tiny_llava(), ["out_proj"])


def test_a_custom_models_tower_is_excluded_but_both_clip_towers_are_adapted():
    custom = nn.ModuleDict({"visual": build_tiny_vit(), "decoder": build_tiny_vit(), "lm_head": nn.Linear(32, 64)})
    assert {name.partition(".")[0] for name in adapt_and_get_layers(custom)} == {"decoder"}
    clip = transformers.CLIPModel(
        transformers.CLIPConfig(text_config=dict(TEXT_CONFIG), vision_config=dict(VISION_CONFIG))
    )
    assert {name.partition(".")[0] for name in adapt_and_get_layers(clip)} == {"text_model", "vision_model"}


def build_torchvision_model(name):
    import torchvision

    return torchvision.models.get_model(name)


def build_custom_language_model():
    blocks = {"embed": nn.Embedding(64, 16), "attn": nn.MultiheadAttention(16, 2), "head": nn.Linear(16, 64)}
    return nn.ModuleDict(blocks)


SEQUENCE_CLASSIFIER = transformers.AutoModelForSequenceClassification


@pytest.mark.parametrize(
    ("build", "head"),
    [
        (lambda: build_tiny_vit(num_classes=0), []),
        (lambda: timm.create_model("deit_tiny_distilled_patch16_224", depth=1), ["head", "head_dist"]),
        (lambda: timm.create_model("volo_d1_224"), ["aux_head", "head"]),
        (lambda: timm.create_model("swin_tiny_patch4_window7_224", depths=(1, 1, 1, 1)), ["head.fc"]),
        (lambda: nn.Sequential(build_tiny_vit(num_classes=0), nn.Linear(32, 3)), ["1"]),
        (lambda: nn.ModuleDict({"backbone": build_tiny_vit()}), ["backbone.head"]),
        (lambda: build_torchvision_model("vit_b_32"), ["heads.head"]),
        (lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**VISION_CONFIG)), ["classifier"]),
        (lambda: transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**VISION_CONFIG)), []),
        (
            lambda: transformers.SwiftFormerForImageClassification(transformers.SwiftFormerConfig()),
            ["head", "dist_head"],
        ),
        (lambda: build_text_model("bert", SEQUENCE_CLASSIFIER), ["classifier"]),
        (lambda: build_text_model("distilbert", SEQUENCE_CLASSIFIER), ["pre_classifier", "classifier"]),
        (lambda: build_text_model("llama", SEQUENCE_CLASSIFIER), ["score"]),
        (lambda: build_text_model("llama", transformers.AutoModelForCausalLM), []),
        (build_custom_language_model, []),
    ],
)
def test_the_task_head_trains_by_default(build, head):
    with torch.device("meta"):
        model = fp.adapt(build(), fp.SRSAConfig())
    assert sorted(fp.summary(model).also_trained) == sorted(head)


def test_roles_do_not_select_layers_of_an_mlp_head():
    with torch.device("meta"):
        model = timm.create_model("caformer_s18")
    assert not any(name.startswith("head") for name in adapt_and_get_layers(model, ["fc1", "fc2"]))
    assert all(tensor.requires_grad for tensor in model.get_classifier().parameters())


@pytest.mark.parametrize(
    ("build", "fc1_names", "fc2_names"),
    [
        (lambda: build_torchvision_model("vit_b_32"), {"mlp.0"}, {"mlp.3"}),
        (lambda: build_text_model("bert"), {"intermediate.dense"}, {"output.dense"}),
        (lambda: build_text_model("llama"), {"mlp.gate_proj", "mlp.up_proj"}, {"mlp.down_proj"}),
        (lambda: build_text_model("modernbert"), {"mlp.Wi"}, {"mlp.Wo"}),
        (lambda: timm.create_model("swinv2_cr_tiny_224", depths=(1, 1, 1, 1)), {"mlp.fc1"}, {"mlp.fc2"}),
    ],
)
def test_mlp_roles(build, fc1_names, fc2_names):
    for role, expected in (("fc1", fc1_names), ("fc2", fc2_names)):
        with torch.device("meta"):
            layers = adapt_and_get_layers(build(), [role])
        assert {".".join(name.split(".")[-2:]) for name in layers} == expected
        assert not any("attention" in name for name in layers)
