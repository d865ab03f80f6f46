"""An export predicts what the trained model predicts, for each model family and each export format."""

import json
import os
import stat

import huggingface_hub
import numpy as np
import peft
import pytest
import timm
import torch
import transformers
from PIL import Image

import fused_peft as fp
from fused_peft.recipes import classifiers
from fused_peft.recipes.settings import Settings
from tests.recipes.fixtures import run_cli, run_cli_for_error, save_timm_model, write_color_images
from tests.stack_helpers import build_tiny_tokenizer, compute_logits, perturb_trainable
from tests.tiny_models import VISION_CONFIG, VOCAB_SIZE, build_llava_batch, build_tiny_llama, build_tiny_llava

IMAGES = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
INPUT_IDS = torch.arange(1, 13).view(2, 6)
LABELS = ["cat", "dog", "newt"]
METADATA = {"epochs": 3}


class Family:
    """A base checkpoint, the calls with which its library loads it, and an adapter config."""

    inputs, labels, config = {"input_ids": INPUT_IDS}, None, fp.SRSAConfig()
    model_class = transformers.AutoModelForCausalLM

    def save_base(self, directory):
        self.build_base().save_pretrained(directory)
        build_tiny_tokenizer().save_pretrained(directory)

    def build_base(self):
        return build_tiny_llama(tie_word_embeddings=True)

    def load_model(self, directory):
        return self.model_class.from_pretrained(directory)

    def load_base(self, directory):
        return self.load_model(directory)

    def train_model(self, directory):
        return perturb_trainable(fp.adapt(self.load_base(directory), self.config))

    def get_labels(self, model):
        return list(model.config.id2label.values())


class AdaptedTiedHead(Family):
    config = fp.SRSAConfig(target_modules=["q", "lm_head"])


class AddedTokens(Family):
    inputs = {"input_ids": INPUT_IDS + 54}  # noqa: RUF012

    def load_base(self, directory):
        model = self.load_model(directory)
        model.resize_token_embeddings(VOCAB_SIZE + 3, mean_resizing=False)
        return model


class BartWithUntiedHead(Family):
    inputs = {"input_ids": INPUT_IDS, "decoder_input_ids": INPUT_IDS}  # noqa: RUF012
    model_class = transformers.AutoModelForSeq2SeqLM

    def build_base(self):
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
        sizes = {f"{stack}_{name}": value for stack in ("encoder", "decoder") for name, value in sizes.items()}
        return transformers.BartForConditionalGeneration(transformers.BartConfig(vocab_size=64, d_model=16, **sizes))

    def train_model(self, directory):
        config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
        perturb_trainable(peft.get_peft_model(self.load_base(directory), config)).save_pretrained(directory / "lora")
        return fp.from_pretrained(directory / "lora")


class Llava(Family):
    config = fp.SRSAConfig(basis=None, rank=2, modules_to_save=["multi_modal_projector"])
    model_class = transformers.AutoModelForImageTextToText

    def build_base(self):
        self.inputs = build_llava_batch()
        return build_tiny_llava()


class TransformersViT(Family):
    inputs, labels = {"pixel_values": IMAGES}, LABELS
    model_class = transformers.AutoModelForImageClassification

    def build_base(self):
        return transformers.ViTModel(transformers.ViTConfig(**VISION_CONFIG))

    def load_base(self, directory):
        return self.model_class.from_pretrained(directory, id2label=dict(enumerate(LABELS)))


class TimmViT(Family):
    inputs, labels = {"x": IMAGES}, LABELS

    def save_base(self, directory):
        save_timm_model(directory, "test_vit", depth=1, img_size=16)

    def load_model(self, directory, **options):
        return timm.create_model(f"local-dir:{directory}", pretrained=True, **options)

    def load_base(self, directory):
        model = self.load_model(directory, num_classes=3)
        model.pretrained_cfg["label_names"] = LABELS
        return model

    def get_labels(self, model):
        return model.pretrained_cfg["label_names"]


def assert_same_logits(actual, expected, inputs):
    actual_logits, expected_logits = (compute_logits(model.eval(), inputs) for model in (actual, expected))
    torch.testing.assert_close(actual_logits, expected_logits, rtol=1e-4, atol=1e-4)


@pytest.fixture
def group_umask():
    previous_umask = os.umask(0o027)
    yield
    os.umask(previous_umask)


@pytest.mark.usefixtures("group_umask")
@pytest.mark.parametrize(
    "family_class", [AdaptedTiedHead, AddedTokens, BartWithUntiedHead, Llava, TransformersViT, TimmViT]
)
def test_every_export_reproduces_the_trained_model(family_class, tmp_path):
    family = family_class()
    base, lora, merged, imported = (tmp_path / name for name in ("base", "lora", "merged", "imported"))
    base.mkdir()
    family.save_base(base)
    fp.save_adapter(model := family.train_model(base), tmp_path / "run", METADATA)
    assert run_cli("export", tmp_path / "run", lora) == 0
    assert run_cli("export", tmp_path / "run", merged, "--merged") == 0
    assert run_cli("import", lora, imported) == 0

    assert_same_logits(peft.PeftModel.from_pretrained(family.load_base(base), lora), model, family.inputs)
    assert_same_logits(family.load_model(merged), model, family.inputs)
    for directory in (lora, merged, imported):
        assert_same_logits(loaded := fp.from_pretrained(directory), model, family.inputs)
        assert family.labels is None or family.get_labels(loaded) == family.labels
        assert fp.read_metadata(directory) == METADATA
        assert {stat.S_IMODE(path.stat().st_mode) for path in directory.iterdir()} == {0o640}
        assert (directory / "tokenizer.json").exists() == (family_class is not TimmViT)


@pytest.mark.parametrize("family_class", [AdaptedTiedHead, TimmViT])
def test_lora_export_includes_an_earlier_merge(family_class, tmp_path):
    family = family_class()
    family.save_base(tmp_path)
    model = perturb_trainable(fp.adapt(fp.merge(family.train_model(tmp_path)), family.config))
    fp.export_lora(model, lora := tmp_path / "lora")
    assert_same_logits(peft.PeftModel.from_pretrained(family.load_base(tmp_path), lora), model, family.inputs)
    assert_same_logits(fp.from_pretrained(lora), model, family.inputs)


def test_merged_export_stops_at_the_trained_eos_token_and_has_the_trained_tokenizer(tmp_path):
    (family := Family()).save_base(tmp_path / "base")
    model, tokenizer = family.train_model(tmp_path / "base"), build_tiny_tokenizer()
    model.config.eos_token_id, tokenizer.eos_token = 7, "w7"
    fp.save_adapter(model, tmp_path / "run")
    tokenizer.save_pretrained(tmp_path / "run")
    assert run_cli("export", tmp_path / "run", tmp_path / "merged", "--merged") == 0
    assert family.load_model(tmp_path / "merged").generation_config.eos_token_id == [7]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").eos_token_id == 7


def test_a_base_model_is_not_taken_for_a_merged_export(tmp_path):
    (family := Family()).save_base(tmp_path / "base")
    with pytest.raises(FileNotFoundError, match="no adapter"):
        fp.from_pretrained(tmp_path / "base")
    (model := fp.merge(family.train_model(tmp_path / "base"))).save_pretrained(tmp_path / "merged")
    assert_same_logits(fp.from_pretrained(tmp_path / "merged"), model, family.inputs)
    with pytest.raises(ValueError, match="is a merged model"):
        fp.load_adapter(family.load_base(tmp_path / "base"), tmp_path / "merged")


def test_a_failed_export_leaves_no_output(tmp_path, capsys):
    (family := Family()).save_base(tmp_path / "base")
    fp.save_adapter(family.train_model(tmp_path / "base"), tmp_path / "run")
    assert run_cli("export", tmp_path / "run", tmp_path / "lora", "--rank", 0) == 1
    assert "rank must be" in capsys.readouterr().err and not (tmp_path / "lora").exists()


def save_image_model(name, directory):
    sizes = VISION_CONFIG | {"image_size": 48, "initializer_range": 0.2}
    if name.startswith("test_"):
        return save_timm_model(directory, name, **{"depth": 1} if name == "test_vit" else {})
    if name == "vit":  # takes another image size only with interpolate_pos_encoding=True
        model, processor = (
            transformers.ViTModel(transformers.ViTConfig(**sizes)),
            transformers.ViTImageProcessor(size=48),
        )
    elif name == "siglip":
        model = transformers.SiglipForImageClassification(transformers.SiglipConfig(vision_config=sizes))
        processor = transformers.SiglipImageProcessor(size={"height": 48, "width": 48})
    else:  # a half-precision checkpoint, and a processor that crops
        model = transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).bfloat16()
        processor = transformers.BitImageProcessor(size={"shortest_edge": 56}, crop_size=48)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory


@pytest.mark.parametrize(
    ("name", "augment"),
    [("test_vit", True), ("test_resnet", False), ("vit", False), ("siglip", True), ("dinov2", False)],
)
def test_merged_export_of_a_run_has_its_preprocessing(name, augment, tmp_path):
    write_color_images(tmp_path / "data", 3)
    (base := tmp_path / "base").mkdir()
    options = ["--image-size", 32, "--epochs", 2, "--batch-size", 4, "--lr", 0.02, "--precision", "fp32"]
    options += ["--augment"] * augment + ["--target-modules", "conv3"] * (name == "test_resnet")
    paths = ["--model", save_image_model(name, base), "--data", tmp_path / "data", "--output", tmp_path / "run"]
    assert run_cli("finetune", *paths, *options, "--device", "cpu") == 0
    merged = tmp_path / "merged"
    assert run_cli("export", tmp_path / "run", merged, "--merged") == 0

    # A smooth image, on which resampling filters agree and crops differ.
    x, y = np.meshgrid(np.linspace(0, 255, 96), np.linspace(0, 255, 64))
    image = Image.fromarray(np.stack([x, y, 255 - x], -1).astype(np.uint8))
    if name.startswith("test_"):
        model = timm.create_model(f"local-dir:{merged}", pretrained=True).eval()
        assert run_cli("export", tmp_path / "run", tmp_path / "lora") == 0
        lora_model = fp.from_pretrained(tmp_path / "lora")
        assert timm.data.resolve_model_data_config(lora_model) == timm.data.resolve_model_data_config(model)
        inputs = {"x": timm.data.create_transform(**timm.data.resolve_model_data_config(model))(image)[None]}
    else:
        model = transformers.AutoModelForImageClassification.from_pretrained(merged)
        inputs = transformers.AutoImageProcessor.from_pretrained(merged)(image, return_tensors="pt")

    description = fp.read_metadata(tmp_path / "run")
    run_model, interface = classifiers.build_classifier(
        Settings(**description["settings"]), description["classes"], reset_head=True
    )
    input_format, (pixels,) = interface.input_format, inputs.values()
    expected_bytes = input_format.crop_center(image) if augment else input_format.resize_image(image)
    mean, std = torch.tensor([input_format.mean, input_format.std]).view(2, 3, 1, 1)
    # The libraries crop at whole pixels, which shifts this image by up to 4 of 255 levels.
    torch.testing.assert_close(
        (pixels[0] * std + mean) * 255, torch.tensor(expected_bytes).float(), rtol=0, atol=4.5 if augment else 1.5
    )
    expected_logits = interface.compute_logits(fp.load_adapter(run_model, tmp_path / "run").eval(), pixels)
    torch.testing.assert_close(compute_logits(model, inputs), expected_logits, rtol=1e-4, atol=1e-4)
    assert json.loads((merged / "fused_peft.json").read_text())["metadata"] == description


def test_export_has_the_tokenizer_of_a_hub_id_without_a_namespace(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository, commit_hash = tmp_path / "models--tiny", "a" * 40
    (family := Family()).save_base(repository / "snapshots" / commit_hash)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit_hash)
    fp.save_adapter(family.train_model("tiny"), tmp_path / "run")
    assert run_cli("export", tmp_path / "run", tmp_path / "merged", "--merged") == 0
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")("w7").input_ids == [7]


def test_merging_into_a_quantized_base_names_the_remedy(tmp_path, capsys):
    pytest.importorskip("bitsandbytes")
    (family := Family()).save_base(tmp_path / "base")
    options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    family.model_class.from_pretrained(tmp_path / "base", **options).save_pretrained(tmp_path / "quantized")
    fp.save_adapter(family.train_model(tmp_path / "quantized"), tmp_path / "run")
    arguments = ["export", tmp_path / "run", tmp_path / "merged", "--merged"]
    assert "unquantized base model" in run_cli_for_error(capsys, *arguments)
    assert run_cli(*arguments, "--model", tmp_path / "base") == 0
