# ruff: noqa: F401, F811 (fixtures are imported, then named as arguments)
"""Loading timm and transformers base models with different kinds of head."""

import json

import pytest
import timm
import torch
import transformers
from PIL import Image
from torch import nn

import fused_peft as fp
from benchmarks.accuracy import families
from fused_peft.recipes import classify
from fused_peft.recipes.examples import Example
from fused_peft.recipes.settings import Settings
from tests.recipes.fixtures import (
    CPU_RUNTIME,
    color_dataset,
    finetune_arguments,
    run_cli,
    run_cli_for_error,
    save_timm_model,
    vit_directory,
    vlm_directory,
)


def build_test_settings(directory, **changes):
    return Settings(str(directory), epochs=1, lr=0.01, batch_size=4, **changes)


@pytest.fixture(scope="module")
def dinov2_directory(tmp_path_factory):
    """A backbone without a head, like facebook/dinov2-small."""
    directory = tmp_path_factory.mktemp("dinov2")
    config = transformers.Dinov2Config(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=28)
    transformers.Dinov2Model(config).save_pretrained(directory)
    transformers.BitImageProcessor(size={"shortest_edge": 32}, crop_size=28).save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def caformer(tmp_path_factory):
    return save_timm_model(tmp_path_factory.mktemp("caformer"), "caformer_s18.sail_in1k")


@pytest.mark.parametrize("family", ["timm/levit_128s", "timm/caformer_s18", "transformers vision/deit"])
def test_families_with_unusual_heads_learn(family):
    actual = families.check_family(family, CPU_RUNTIME, image_size=32)
    assert actual["status"] == "learns" and actual["accuracy"] == 1


@pytest.mark.parametrize("classes", [3, 512, 2048])  # the last two are the widths inside the head
def test_only_the_last_layer_of_a_head_starts_at_zero(caformer, classes):
    model, _ = classify.load_model_and_task(
        build_test_settings(caformer, image_size=32), list(map(str, range(classes)))
    )
    zeroed = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and not layer.weight.any()]
    assert zeroed == ["head.fc.fc2"]


@pytest.mark.parametrize(("base", "size"), [("vit_directory", 32), ("dinov2_directory", 42)])
def test_run_and_its_exports_give_the_same_predictions(
    request, tmp_path, capsys, finetune_arguments, color_dataset, base, size
):
    base, output, image = request.getfixturevalue(base), tmp_path / "run", color_dataset / "test/green/0.png"
    assert (
        run_cli(*finetune_arguments, "--model", base, "--image-size", size, "--dropout", 0.1, "--output", output) == 0
    )
    assert capsys.readouterr().out.endswith("100.00% on 6 examples\n")
    assert run_cli("predict", output, image, "--precision", "fp32", "--device", "cpu") == 0
    predicted = json.loads(capsys.readouterr().out)

    _, task = classify.load_model_and_task(build_test_settings(base, image_size=size), ["blue sky", "green", "red"])
    images = task.prepare_images(task.collate([Example(image, "green")], None))
    assert run_cli("export", output, tmp_path / "lora") == 0
    assert run_cli("export", output, tmp_path / "merged", "--merged") == 0
    assert run_cli("import", tmp_path / "lora", tmp_path / "imported") == 0
    capsys.readouterr()
    for export in ("lora", "merged", "imported"):
        assert run_cli("predict", tmp_path / export, image, "--precision", "fp32", "--device", "cpu") == 0
        assert json.loads(capsys.readouterr().out) == pytest.approx(predicted, abs=2e-4)
    assert run_cli("evaluate", tmp_path / "merged", "--data", color_dataset) == 0
    assert capsys.readouterr().out == "Accuracy: 100.00% on 6 examples\n"
    if (base / "preprocessor_config.json").exists():
        merged = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "merged")
        labels = list(merged.config.id2label.values())
    else:
        merged = timm.create_model(f"local-dir:{tmp_path / 'merged'}", pretrained=True).eval()
        labels = merged.pretrained_cfg["label_names"]
    for model in (fp.from_pretrained(output), merged):
        best = task.compute_logits(model, images)[0].softmax(0).max(0)
        assert labels[best.indices] == predicted["class"] == "green"
        assert best.values.item() == pytest.approx(predicted["probability"], abs=2e-4)


@pytest.mark.parametrize(
    ("processor", "options"),
    [("BitImageProcessor", {"crop_size": 28}), ("MobileViTImageProcessor", {"size": 32, "crop_size": 28})],
)
def test_preprocessing_matches_the_image_processor(tmp_path, dinov2_directory, processor, options):
    transformers.AutoModel.from_pretrained(dinov2_directory).save_pretrained(tmp_path)
    (processor := getattr(transformers, processor)(**options)).save_pretrained(tmp_path)
    (image := Image.new("RGB", (40, 50), (200, 90, 10))).save(tmp_path / "a.png")
    _, task = classify.load_model_and_task(build_test_settings(tmp_path), ["a", "b"])
    actual = task.prepare_images(task.collate([Example(tmp_path / "a.png", "a")], None))
    torch.testing.assert_close(actual, processor(image, return_tensors="pt")["pixel_values"])


def test_patch_inputs_match_the_image_processor(tmp_path, color_dataset):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Siglip2Config(vision_config=vision | {"patch_size": 4, "num_patches": 9})
    transformers.Siglip2ForImageClassification(config).save_pretrained(tmp_path)
    (processor := transformers.Siglip2ImageProcessor(patch_size=4, max_num_patches=9)).save_pretrained(tmp_path)
    model, task = classify.load_model_and_task(build_test_settings(tmp_path), ["a", "b"])
    nn.init.normal_(model.classifier.weight)
    example = Example(color_dataset / "test/red/0.png", "a")
    expected = model(**processor(example.load_image(), return_tensors="pt")).logits
    torch.testing.assert_close(task.compute_logits(model, task.prepare_images(task.collate([example], None))), expected)


def test_non_classifier_model_prints_one_line(tmp_path, capsys, finetune_arguments, vlm_directory):
    assert "as an image classifier" in run_cli_for_error(
        capsys, *finetune_arguments, "--model", vlm_directory, "--output", tmp_path
    )


def test_dropout_applies_to_the_residual_branches(vit_directory):
    model, _ = classify.load_model_and_task(build_test_settings(vit_directory, dropout=0.3), ["a", "b"])
    rates = {name: m.p for name, m in model.blocks[1].named_modules() if isinstance(m, nn.Dropout) and m.p}
    assert rates == {"attn.proj_drop": 0.3, "mlp.drop2": 0.3}
