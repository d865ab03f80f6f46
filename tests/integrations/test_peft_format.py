"""Exports to and imports from peft's LoRA format, compared with peft itself."""

import copy
import json
import math

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import fused_peft as fp
from fused_peft.models.state import named_tensors
from tests.stack_helpers import build_trained_model, compute_logits, get_trainable_parameters, perturb_trainable
from tests.tiny_models import (
    VISION_CONFIG,
    VOCAB_SIZE,
    build_llava_batch,
    build_tiny_llama,
    build_tiny_llava,
    build_tiny_vit,
)

IMAGES = {"x": torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))}
TOKENS = {"input_ids": torch.arange(1, 13).view(2, 6)}
SEQUENCE = {"src": torch.randn(5, 2, 16, generator=torch.Generator().manual_seed(0))}


def build_tiny_gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=VOCAB_SIZE, n_embd=16, n_layer=1, n_head=2))


def build_tiny_beit():
    from timm.models.beit import Beit

    return Beit(img_size=16, patch_size=8, embed_dim=16, depth=1, num_heads=2, num_classes=3)


def build_tiny_convnet():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 6, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(6, 2))


def build_tiny_encoder():
    return nn.TransformerEncoderLayer(16, 2, 24, dropout=0)


def build_tied_llama():
    return build_tiny_llama(tie_word_embeddings=True)


def assert_same_logits(model, other, inputs):
    torch.testing.assert_close(
        compute_logits(model.eval(), inputs), compute_logits(other.eval(), inputs), rtol=1e-4, atol=1e-4
    )


def assert_export_round_trips(base, config, inputs, directory):
    """Both peft and load_adapter reproduce the model's logits from the export."""
    model = perturb_trainable(fp.adapt(copy.deepcopy(base), config))
    compute_logits(model.train(), inputs)  # updates a batch norm's statistics
    assert fp.export_lora(model, directory) == 0
    assert_same_logits(peft.PeftModel.from_pretrained(copy.deepcopy(base), directory), model, inputs)
    assert_same_logits(fp.load_adapter(base, directory), model, inputs)


@pytest.mark.filterwarnings("error:.*missing adapter keys")
class TestExport:
    @pytest.mark.parametrize(
        "options",
        [
            {},
            {"rank": 0},
            {"rank": 3, "alpha": 7, "basis": "kaiming", "share_within_layer": False, "share_across_layers": False},
            {"basis": "kronecker", "reflections": 3, "dropout": 0.2},
            {"basis": None, "rank": 2, "alpha": -3, "reflections": 3},
            {"basis": None, "rank": 2, "target_modules": ["q", "v", "fc1"]},
            {"target_modules": ["k", "fc1", "fc2"]},
            {"target_modules": ["fc1"], "slices": 4, "adapted_slices": [1, 3]},
            {"modules_to_save": ["head", "norm1", "blocks.1"]},
        ],
        ids=str,
    )
    def test_every_option(self, options, tmp_path):
        assert_export_round_trips(build_tiny_vit(init_values=0.5), fp.SRSAConfig(**options), IMAGES, tmp_path)

    @pytest.mark.parametrize(
        ("build_model", "options", "inputs"),
        [
            (build_tiny_llama, {}, TOKENS),
            (build_tied_llama, {"target_modules": ["q", "lm_head"]}, TOKENS),
            (build_tied_llama, {"modules_to_save": ["lm_head"]}, TOKENS),
            (build_tiny_gpt2, {}, TOKENS),
            (build_tiny_beit, {}, IMAGES),
            (build_tiny_convnet, {"target_modules": ["2"]}, {"input": IMAGES["x"]}),
            (build_tiny_encoder, {}, SEQUENCE),
            (build_tiny_encoder, {"target_modules": ["q"]}, SEQUENCE),
        ],
    )
    def test_every_layer_type(self, build_model, options, inputs, tmp_path):
        assert_export_round_trips(build_model(), fp.SRSAConfig(**options), inputs, tmp_path)

    @pytest.mark.parametrize("build_model", [build_tiny_llama, build_tied_llama])
    @pytest.mark.parametrize("modules_to_save", [None, ["embed_tokens", "lm_head"]])
    def test_added_tokens(self, build_model, modules_to_save, tmp_path):
        build_model().save_pretrained(tmp_path / "base")

        def load_resized_base():
            base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
            base.resize_token_embeddings(VOCAB_SIZE + 3, mean_resizing=False)
            return base

        model, inputs = (
            perturb_trainable(fp.adapt(load_resized_base(), fp.SRSAConfig(modules_to_save=modules_to_save))),
            {"input_ids": 54 + TOKENS["input_ids"]},
        )
        fp.export_lora(model, tmp_path / "lora")
        assert_same_logits(peft.PeftModel.from_pretrained(load_resized_base(), tmp_path / "lora"), model, inputs)
        assert_same_logits(fp.from_pretrained(tmp_path / "lora"), model, inputs)


@pytest.mark.parametrize("options", [{}, {"basis": None, "rank": 12}], ids=str)
def test_truncated_export_is_optimal_and_reports_its_error(options, tmp_path):
    model = perturb_trainable(fp.adapt(build_tiny_llama(), fp.SRSAConfig(**options)))
    reported_error = fp.export_lora(model, tmp_path, rank=8)
    tensors, squared_error, minimum_error, squared_norm = load_file(tmp_path / "adapter_model.safetensors"), 0, 0, 0
    for name, layer in named_tensors.get_adapter_layers(model).items():
        delta = layer.delta_weight().detach().double()
        down, up = (tensors[f"base_model.model.{name}.lora_{side}.weight"].double() for side in "AB")
        squared_error, squared_norm = (
            squared_error + (delta - up @ down).square().sum(),
            squared_norm + delta.square().sum(),
        )
        minimum_error += torch.linalg.svdvals(delta)[8:].square().sum()
    assert reported_error > 0.1
    assert (
        reported_error
        == pytest.approx(math.sqrt(squared_error / squared_norm), rel=1e-4)
        == math.sqrt(minimum_error / squared_norm)
    )


def test_export_uses_only_fields_that_vllm_supports(tmp_path):
    """vLLM takes one rank and alpha, no modules_to_save or bias, and no tensor but a lora_A or a lora_B."""
    fp.export_lora(
        perturb_trainable(fp.adapt(build_tiny_llama(), fp.SRSAConfig())), tmp_path, rank=24
    )  # k and v are 16 wide
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["bias"], config["modules_to_save"]) == (24, 24, "none", None)
    assert not any(map(config.get, ["rank_pattern", "alpha_pattern", "use_rslora", "use_dora"]))
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    modules = [f"model.layers.{index}.self_attn.{part}_proj" for index in range(2) for part in "qkvo"]
    assert tensors.keys() == {f"base_model.model.{name}.lora_{side}.weight" for name in modules for side in "AB"}
    assert {tensor.shape[0 if "lora_A" in key else 1] for key, tensor in tensors.items()} == {24}


def test_export_refuses_and_writes_nothing(tmp_path):
    cross_attention = nn.Sequential(nn.MultiheadAttention(8, 2, kdim=4, vdim=4))
    for model, rank, message in [
        (build_trained_model("orflex"), None, "ORFLEX.*image and text"),
        (build_trained_model("srsa"), 0, "positive integer"),
        (build_tiny_vit(), None, "has no adapter"),
        (fp.adapt(cross_attention, fp.SRSAConfig()), None, "kdim"),
    ]:
        with pytest.raises(ValueError, match=message):
            fp.export_lora(model, tmp_path, rank)
    assert not list(tmp_path.iterdir())


def build_peft_model(base, **options):
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options))
    with torch.no_grad():
        for parameter in get_trainable_parameters(model).values():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize(
    ("build_model", "options", "inputs"),
    [
        (
            build_tiny_llama,
            {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\..*q_proj": 20}},
            TOKENS,
        ),
        (build_tied_llama, {"modules_to_save": ["lm_head"]}, TOKENS),
        (build_tied_llama, {"modules_to_save": ["embed_tokens", "lm_head"]}, TOKENS),
        (build_tied_llama, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, TOKENS),
        (build_tied_llama, {"target_modules": ["q_proj", "lm_head"]}, TOKENS),
        (build_tiny_llama, {"init_lora_weights": "nora"}, TOKENS),
        (build_tiny_gpt2, {"fan_in_fan_out": True, "bias": "lora_only"}, TOKENS),
        (build_tiny_vit, {"target_modules": ["qkv"], "modules_to_save": ["head"], "bias": "all"}, IMAGES),
        (build_tiny_convnet, {"target_modules": ["2"]}, {"input": IMAGES["x"]}),
    ],
)
def test_imported_lora_matches_peft_after_a_training_step(build_model, options, inputs, tmp_path):
    base = build_model()
    peft_model = build_peft_model(base, **options)
    peft_model.save_pretrained(tmp_path)
    imported_model = fp.load_adapter(base, tmp_path)
    assert_same_logits(imported_model, peft_model, inputs)
    initial_logits = compute_logits(imported_model, inputs)
    for model in (imported_model, peft_model):
        compute_logits(model, inputs).sin().mean().backward()
        torch.optim.SGD(get_trainable_parameters(model).values(), lr=0.5).step()
    assert not torch.allclose(compute_logits(imported_model, inputs), initial_logits, atol=1e-3)
    assert_same_logits(imported_model, peft_model, inputs)


def edit_config(directory, **fields):
    path = directory / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_directories_of_earlier_releases(tmp_path):
    """Pickled weights, the module names of transformers 4, and peft's doubled out_proj."""
    base = transformers.ViTForImageClassification(transformers.ViTConfig(**VISION_CONFIG))
    peft_model = build_peft_model(base, target_modules=["q_proj"])
    peft_model.save_pretrained(tmp_path / "vit", safe_serialization=False)
    tensors = torch.load(path := tmp_path / "vit/adapter_model.bin")
    renamed_tensors = {
        k.replace("layers", "encoder.layer").replace("q_proj", "attention.query"): v for k, v in tensors.items()
    }
    torch.save(renamed_tensors, path)
    assert_same_logits(fp.load_adapter(base, tmp_path / "vit"), peft_model, {"pixel_values": IMAGES["x"]})

    base = build_tiny_encoder()
    build_peft_model(base, target_modules=["self_attn"], rank_pattern={"self_attn": 2}).save_pretrained(tmp_path)
    edit_config(tmp_path, peft_version="0.18.1")
    peft_model = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)
    assert_same_logits(fp.load_adapter(base, tmp_path), peft_model, SEQUENCE)


def test_from_pretrained_builds_the_base_of_a_peft_directory(tmp_path):
    build_tiny_llama().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=5)
    base.resize_token_embeddings(VOCAB_SIZE + 3, mean_resizing=False)
    peft_model = build_peft_model(base, task_type="SEQ_CLS")
    peft_model.save_pretrained(tmp_path / "lora")
    imported_model = fp.from_pretrained(tmp_path / "lora")
    assert_same_logits(imported_model, peft_model, {"input_ids": 54 + TOKENS["input_ids"]})
    assert imported_model.score.weight.requires_grad and not imported_model.get_input_embeddings().weight.requires_grad


@pytest.mark.parametrize(
    ("options", "edits", "message"),
    [
        ({"use_dora": True}, {}, "DoRA"),
        ({"init_lora_weights": "pissa"}, {}, "pissa"),
        ({"lora_bias": True}, {}, "lora_bias"),
        ({}, {"trainable_token_indices": [3]}, "holds no trainable_tokens_delta"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, {}, "lora_embedding"),
        ({}, {"peft_type": "IA3"}, "IA3"),
        ({}, {"use_next_years_variant": True}, "use_next_years_variant"),
        ({}, {"r": 9}, "has rank 4.*declares 9"),
        ({}, {"lora_alpha": "six"}, "alpha"),
        ({}, {"rank_pattern": {"(": 1}}, "damaged"),
    ],
)
def test_unsupported_configs_are_refused_by_name(options, edits, message, tmp_path):
    base = build_tiny_llama()
    build_peft_model(base, **options).save_pretrained(tmp_path)
    edit_config(tmp_path, **edits)
    with pytest.raises(ValueError, match=message):
        fp.load_adapter(base, tmp_path)
    assert not named_tensors.get_adapter_layers(base)


def test_damaged_files_and_other_models_are_refused(tmp_path):
    build_peft_model(build_tiny_llama()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"layers\.1"):
        fp.load_adapter(build_tiny_llama(num_hidden_layers=1), tmp_path)
    with pytest.raises(ValueError, match=r"layers\.2"):
        fp.load_adapter(build_tiny_llama(num_hidden_layers=3), tmp_path)
    tensors = load_file(path := tmp_path / "adapter_model.safetensors")
    save_file(dict(list(tensors.items())[:-1]), tmp_path / "incomplete")
    (tmp_path / "incomplete").replace(path)
    with pytest.raises(ValueError, match=r"lora_B\.weight is missing"):
        fp.load_adapter(build_tiny_llama(), tmp_path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="truncated"):
        fp.load_adapter(build_tiny_llama(), tmp_path)


def test_a_lora_without_its_head_is_refused_unless_the_checkpoint_has_one(tmp_path):
    build_tiny_llama().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
    (peft_model := build_peft_model(base)).save_pretrained(tmp_path / "lora")
    with pytest.raises(ValueError, match=r"holds score\.weight, which would be random"):
        fp.from_pretrained(tmp_path / "lora")
    base.save_pretrained(tmp_path / "base")
    assert_same_logits(fp.from_pretrained(tmp_path / "lora"), peft_model, TOKENS)


def test_a_llava_lora_as_its_training_scripts_write_it(tmp_path):
    """It is marked CAUSAL_LM, has the module names of transformers 4, and stores its projector in a second file."""
    build_tiny_llava().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "base")
    peft_model = build_peft_model(base, task_type="CAUSAL_LM", target_modules=r".*language_model.*\.q_proj")
    perturb_trainable(peft_model.model.model.multi_modal_projector.requires_grad_())
    peft_model.save_pretrained(tmp_path)
    tensors = load_file(path := tmp_path / "adapter_model.safetensors")
    save_file(
        {k.replace("model.language_model.", "language_model.model."): v.clone() for k, v in tensors.items()}, path
    )
    edit_config(tmp_path, target_modules=r"(?!.*vision_model).*\.q_proj")
    projector = {name: value for name, value in peft_model.state_dict().items() if "projector" in name}
    torch.save(projector, tmp_path / "non_lora_trainables.bin")
    assert_same_logits(model := fp.from_pretrained(tmp_path), peft_model, build_llava_batch())
    assert model.model.multi_modal_projector.linear_1.weight.requires_grad

    torch.save({"base_model.model.model.mm_projector.weight": torch.zeros(2)}, tmp_path / "non_lora_trainables.bin")
    with pytest.raises(ValueError, match=r"non_lora_trainables\.bin holds model\.mm_projector"):
        fp.from_pretrained(tmp_path)


def test_tie_weights_keeps_a_head_that_peft_untied(tmp_path):
    base = build_tied_llama()
    (peft_model := build_peft_model(base, modules_to_save=["lm_head"])).save_pretrained(tmp_path)
    fp.load_adapter(base, tmp_path).tie_weights()
    assert_same_logits(base, peft_model, TOKENS)


def test_export_keeps_each_layers_rank_and_gives_vllm_one_scale(tmp_path):
    base = build_tiny_llama()
    peft_model = build_peft_model(base, rank_pattern={"v_proj": 2})
    peft_model.save_pretrained(tmp_path / "first")
    fp.export_lora(fp.load_adapter(copy.deepcopy(base), tmp_path / "first"), tmp_path / "second")
    exported = peft.PeftModel.from_pretrained(base, tmp_path / "second")
    assert_same_logits(exported, peft_model, TOKENS)
    attention, config = exported.model.model.layers[0].self_attn, exported.peft_config["default"]
    assert (attention.q_proj.r["default"], attention.v_proj.r["default"]) == (4, 2)
    assert attention.q_proj.scaling["default"] == attention.v_proj.scaling["default"] == config.lora_alpha / config.r


@pytest.mark.parametrize(
    ("build_model", "options"),
    [
        (build_tied_llama, {"trainable_token_indices": [65, 3]}),
        (build_tied_llama, {"trainable_token_indices": {"embed_tokens": [64, 65], "lm_head": [66]}}),
        (build_tiny_llama, {"trainable_token_indices": {"embed_tokens": [64], "lm_head": [64, 65]}}),
        (build_tiny_llama, {"trainable_token_indices": [64, 65], "modules_to_save": ["lm_head"]}),
    ],
)
def test_token_rows_and_dropout_survive_import_and_export(build_model, options, tmp_path):
    build_model().save_pretrained(tmp_path / "base")

    def load_resized_base():
        base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
        base.resize_token_embeddings(VOCAB_SIZE + 3, mean_resizing=False)
        return base

    inputs = {"input_ids": torch.tensor([[3, 4, 64, 65, 66]])}
    peft_model = build_peft_model(load_resized_base(), task_type="CAUSAL_LM", lora_dropout=0.25, **options)
    peft_model.save_pretrained(tmp_path / "first")
    assert_same_logits(model := fp.from_pretrained(tmp_path / "first"), peft_model, inputs)
    assert model.get_nb_trainable_parameters()[0] == peft_model.get_nb_trainable_parameters()[0]
    fp.export_lora(model, tmp_path / "second")
    exported = peft.PeftModel.from_pretrained(load_resized_base(), tmp_path / "second")
    assert_same_logits(exported, peft_model, inputs)
    assert exported.peft_config["default"].lora_dropout == 0.25


@pytest.mark.parametrize("options", [{"trainable_token_indices": [3]}, {"modules_to_save": ["embed_tokens"]}])
def test_import_follows_the_base_ties_while_the_active_adapter_unties_the_head(options, tmp_path):
    base = build_tied_llama()
    (peft_model := build_peft_model(copy.deepcopy(base), **options)).save_pretrained(tmp_path)
    model = fp.adapt(base, peft.LoraConfig(modules_to_save=["lm_head"]))
    assert_same_logits(fp.load_adapter(model, tmp_path, name="imported"), peft_model, TOKENS)


def test_token_rows_beside_an_untied_head_are_exported_in_the_embedding(tmp_path):
    base, config = build_tied_llama(), peft.LoraConfig(trainable_token_indices=[3], modules_to_save=["lm_head"])
    (model := perturb_trainable(fp.adapt(copy.deepcopy(base), config))).save_pretrained(tmp_path)
    assert_same_logits(fp.load_adapter(copy.deepcopy(base), tmp_path), model, TOKENS)
    assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path), model, TOKENS)


@pytest.mark.parametrize(
    ("build_model", "options"),
    [
        (build_tiny_llama, {}),
        (build_tiny_llama, {"target_modules": ["q_proj", "lm_head"]}),
        (build_tied_llama, {"modules_to_save": ["embed_tokens"]}),
    ],
)
def test_a_resized_head_stays_frozen_in_the_saved_directory(build_model, options, tmp_path):
    (base := build_model()).resize_token_embeddings(VOCAB_SIZE + 3, mean_resizing=False)
    (model := perturb_trainable(fp.adapt(copy.deepcopy(base), peft.LoraConfig(**options)))).save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True)
    assert_same_logits(loaded, model, TOKENS)
    assert loaded.get_nb_trainable_parameters()[0] == model.get_nb_trainable_parameters()[0]


def build_resized_t5():
    """Resizing makes the encoder's, the decoder's and the shared embedding one module."""
    config = transformers.T5Config(vocab_size=VOCAB_SIZE, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    (model := transformers.T5ForConditionalGeneration(config)).resize_token_embeddings(VOCAB_SIZE + 3)
    return model


def test_token_rows_of_a_module_with_several_names_are_saved_and_exported(tmp_path):
    base, inputs = build_resized_t5(), TOKENS | {"decoder_input_ids": TOKENS["input_ids"]}
    model = perturb_trainable(fp.adapt(copy.deepcopy(base), fp.LoRAConfig(trainable_token_indices=[3, 65])))
    model.save_pretrained(tmp_path / "whole")
    resumed = fp.adapt(copy.deepcopy(base), fp.LoRAConfig(trainable_token_indices=[3, 65]))
    resumed.load_state_dict(load_file(tmp_path / "whole/model.safetensors"), strict=False)
    assert_same_logits(resumed, model, inputs)
    fp.export_lora(model, tmp_path / "lora")
    assert_same_logits(peft.PeftModel.from_pretrained(base, tmp_path / "lora"), model, inputs)


def test_different_copies_of_a_module_with_several_names_are_refused(tmp_path):
    base = build_resized_t5()
    config = peft.LoraConfig(modules_to_save=["embed_tokens"])
    perturb_trainable(peft.get_peft_model(copy.deepcopy(base), config)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"different values for encoder\.embed_tokens\.weight and decoder"):
        fp.load_adapter(base, tmp_path)


def test_a_directory_with_a_whole_model_and_an_export_loads(tmp_path):
    build_tiny_llama().save_pretrained(tmp_path / "base")
    model = fp.adapt(transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base"), fp.LoRAConfig())
    perturb_trainable(model).save_pretrained(tmp_path / "output")
    fp.export_lora(model, tmp_path / "output")
    assert_same_logits(fp.from_pretrained(tmp_path / "output"), model, TOKENS)
