# ruff: noqa: F401, F811 (fixtures are imported, then named as arguments)
import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fused_peft as fp
from tests.recipes.fixtures import (
    color_dataset,
    finetune_arguments,
    finetune_vqa_arguments,
    load_adapter_weights,
    question_file,
    run_cli,
    run_cli_for_error,
    run_cli_until_interrupt,
    save_fixed_vit,
    vit_directory,
    vlm_directory,
    write_color_images,
)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory, finetune_arguments):
    directory = tmp_path_factory.mktemp("classifier")
    assert run_cli(*finetune_arguments, "--output", directory) == 0
    return directory


def test_finetune_evaluate_and_predict(tmp_path, capsys, finetune_arguments, color_dataset, device):
    on_device = ["--device", device.type]
    assert run_cli(*finetune_arguments, *on_device, "--output", tmp_path, "--basis", "kaiming", "--rank", 2) == 0
    assert capsys.readouterr().out.endswith("Test accuracy after the last epoch: 100.00% on 6 examples\n")
    files = {path.name for path in tmp_path.glob("[!.]*")}
    assert files == {"adapter.safetensors", "accuracy.csv", "loss.png", "trained-on.txt"}
    assert Image.open(tmp_path / "loss.png").width > 500
    assert fp.read_metadata(tmp_path)["classes"] == ["blue sky", "green", "red"]
    assert all(tensor.any() for tensor in load_adapter_weights(tmp_path).values())

    assert run_cli("evaluate", tmp_path, "--data", color_dataset, *on_device) == 0
    assert capsys.readouterr().out == "Accuracy: 100.00% on 6 examples\n"

    assert run_cli("predict", tmp_path, color_dataset / "test/red/0.png", color_dataset / "test/green", *on_device) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["class"] for line in lines] == ["red", "green", "green"]
    assert lines[2]["image"] == str(color_dataset / "test/green/1.png")


def test_evaluate_matches_class_names_and_excludes_training_images(tmp_path, capsys, finetune_arguments):
    images = write_color_images(tmp_path / "images", 10)
    assert run_cli(*finetune_arguments, "--data", images, "--epochs", 2, "--output", tmp_path / "run") == 0
    assert run_cli("evaluate", tmp_path / "run", "--data", images) == 0
    assert capsys.readouterr().out.endswith("Accuracy: 100.00% on 6 examples\n")

    evaluate = ["evaluate", tmp_path / "run", "--data", images]
    for path in sorted(images.glob("*/*")):
        path.rename(path.with_name(f"{9 - int(path.stem)} renamed.png"))
    Image.new("RGB", (12, 12), (200, 40, 40)).save(images / "green/new and wrong.png")
    shutil.rmtree(images / "blue sky")
    assert run_cli(*evaluate) == 0
    assert capsys.readouterr().out == "Accuracy: 80.00% on 5 examples\n"
    assert run_cli(*evaluate, "--include-trained") == 0
    assert capsys.readouterr().out == "Accuracy: 95.24% on 21 examples\n"

    (images / "red").rename(images / "pink")
    assert "not trained on a class 'pink'" in run_cli_for_error(capsys, *evaluate)
    assert "--data" in run_cli_for_error(capsys, "evaluate", tmp_path / "run")


def test_evaluate_refuses_the_training_split(capsys, classifier, color_dataset):
    assert "--include-trained" in run_cli_for_error(capsys, "evaluate", classifier, "--data", color_dataset / "train")


def test_a_copy_of_a_training_image_is_not_held_out(tmp_path, capsys, finetune_arguments):
    images = write_color_images(tmp_path / "images", 5)
    for path in sorted(images.glob("red/*"))[1:]:
        shutil.copy(images / "red/0.png", path)
    assert run_cli(*finetune_arguments, "--data", images, "--epochs", 1, "--output", tmp_path / "run") == 0
    assert capsys.readouterr().out.endswith(" on 2 examples\n")


def test_run_from_version_0_1_gives_the_same_predictions(tmp_path, capsys):
    base, images = save_fixed_vit(tmp_path / "base"), write_color_images(tmp_path / "images", 10)
    old = [Path(__file__).parent / "recipe_run_1", "--model", base, "--precision", "fp32", "--device", "cpu"]
    assert run_cli("predict", *old, "--", images / "red/0.png", images / "green/0.png") == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["class"] for line in lines] == ["red", "green"]
    assert [line["probability"] for line in lines] == pytest.approx([0.5533, 0.7343], abs=2e-4)
    assert run_cli("evaluate", *old, "--data", images) == 0
    assert capsys.readouterr().out == "Accuracy: 100.00% on 6 examples\n"
    assert run_cli("evaluate", *old, "--data", write_color_images(tmp_path / "new", 3, seed=1)) == 0
    assert capsys.readouterr().out == "Accuracy: 100.00% on 9 examples\n"


@pytest.mark.parametrize("workers", [0, 1])
def test_predict_reports_unreadable_images_and_continues(tmp_path, capsys, classifier, workers):
    write_color_images(tmp_path, 4)
    for path in [*tmp_path.glob("blue sky/*"), tmp_path / "green/1.png"]:  # a whole batch, and one of the next
        path.write_text("not an image")
    (tmp_path / "red/gone.png").symlink_to("nowhere")
    assert run_cli("predict", classifier, tmp_path, "--workers", workers) == 1
    out, err = capsys.readouterr()
    lines = [json.loads(line) for line in out.splitlines()]
    assert [line["class"] for line in lines] == [Path(line["image"]).parent.name for line in lines]
    assert len(lines) == 7 and err.count("error: ") == 6 and "gone.png" in err and "green/1.png" in err


def test_accuracy_table_is_sorted_and_escapes_formulas(tmp_path, finetune_arguments, color_dataset):
    names = {"red": "=1+1", "green": 'grün, "hell"', "blue sky": "$\\frac{$"}
    rows = [
        [path, names[path.parent.name], path.parent.parent.name] for path in sorted(color_dataset.glob("*/*/*.png"))
    ]
    next(row for row in rows if row[1:] == [names["green"], "test"])[1] = names["red"]
    with (tmp_path / "labels.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["path", "label", "split"], *rows])
    assert run_cli(*finetune_arguments, "--data", tmp_path / "labels.csv", "--output", tmp_path) == 0
    assert list(csv.reader((tmp_path / "accuracy.csv").read_text(encoding="utf-8-sig").splitlines())) == [
        ["class", "examples", "correct", "accuracy"],
        ["'=1+1", "3", "2", "0.6667"],
        [names["blue sky"], "2", "2", "1.0"],
        [names["green"], "1", "1", "1.0"],
    ]


def test_existing_file_is_not_overwritten_by_a_report(tmp_path, capsys, finetune_arguments):
    (tmp_path / "accuracy.csv").write_text("mine")
    assert "another accuracy.csv" in run_cli_for_error(capsys, *finetune_arguments, "--output", tmp_path)
    assert (tmp_path / "accuracy.csv").read_text() == "mine"


def test_default_data_is_the_digits(tmp_path, capsys, vit_directory):
    small = ["--image-size", 16, "--epochs", 1, "--batch-size", 512]
    assert run_cli("finetune", "--model", vit_directory, *small, "--output", tmp_path) == 0
    assert "on 355 examples" in capsys.readouterr().out
    assert fp.read_metadata(tmp_path)["classes"] == list("0123456789")


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("finetune_arguments", "--augment --dropout 0.2"),
        ("finetune_arguments", "--precision bf16 --epochs 2"),
        ("finetune_arguments", "--precision fp16 --epochs 2"),
        ("finetune_vqa_arguments", ""),
    ],
)
def test_a_resumed_run_ends_with_the_same_weights(request, tmp_path, capsys, recipe, options):
    command = [*request.getfixturevalue(recipe), *options.split()]
    assert run_cli(*command, "--output", tmp_path / "uninterrupted") == 0
    run_cli_until_interrupt(*command, "--output", tmp_path / "resumed", after=10)
    checkpoint = load_file(tmp_path / "resumed/checkpoint.safetensors")
    values = sum(tensor.numel() for name, tensor in checkpoint.items() if name.endswith("/value"))
    assert 0 < values <= sum(tensor.numel() for tensor in load_adapter_weights(tmp_path / "uninterrupted").values())

    assert run_cli(*command, "--output", tmp_path / "resumed") == 0
    assert "Resuming after step 8" in capsys.readouterr().err
    torch.testing.assert_close(
        load_adapter_weights(tmp_path / "resumed"), load_adapter_weights(tmp_path / "uninterrupted"), rtol=0, atol=0
    )
    assert (tmp_path / "resumed/loss.png").read_bytes() == (tmp_path / "uninterrupted/loss.png").read_bytes()


def test_resume_requires_the_same_settings_and_data(tmp_path, capsys, finetune_arguments, color_dataset):
    command = [*finetune_arguments, "--output", tmp_path / "run"]
    run_cli_until_interrupt(*command, after=5)
    checkpoint = tmp_path / "run/checkpoint.safetensors"
    saved = checkpoint.read_bytes()
    assert "lr was 0.01 and is now 0.02" in run_cli_for_error(capsys, *command, "--lr", 0.02)
    assert "seed was 0 and is now 1" in run_cli_for_error(capsys, *command, "--seed", 1)
    assert "alpha was None and is now 2.0" in run_cli_for_error(capsys, *command, "--alpha", 2)
    assert "method was None and is now lora" in run_cli_for_error(capsys, *command, "--method", "lora")
    assert "rank was" in run_cli_for_error(capsys, *command, "--rank", 3)
    edited = shutil.copytree(color_dataset, tmp_path / "edited")
    Image.new("RGB", (12, 12)).save(edited / "train/red/0.png")
    assert "data fingerprint was" in run_cli_for_error(capsys, *command, "--data", edited)
    assert checkpoint.read_bytes() == saved

    checkpoint.write_bytes(saved[:-100])
    assert "damaged" in run_cli_for_error(capsys, *command)
    assert run_cli(*command, "--overwrite") == 0


def test_resume_requires_the_same_base_weights(tmp_path, capsys, finetune_arguments, vit_directory):
    path = shutil.copytree(vit_directory, tmp_path / "base") / "model.safetensors"
    command = [*finetune_arguments, "--model", path.parent, "--output", tmp_path / "run"]
    run_cli_until_interrupt(*command, after=5)
    tensors = load_file(vit_directory / path.name)
    tensors["blocks.1.mlp.fc2.weight"][3, 5] += 1e-3
    save_file(tensors, path)
    assert "base model fingerprint was" in run_cli_for_error(capsys, *command)


def test_resume_rejects_a_modified_checkpoint(tmp_path, capsys, finetune_arguments):
    command, path = [*finetune_arguments, "--output", tmp_path], tmp_path / "checkpoint.safetensors"
    run_cli_until_interrupt(*command, after=5)
    with safe_open(path, "pt") as file:
        metadata, tensors = file.metadata(), {name: tensor.clone() for name, tensor in load_file(path).items()}
    counters = json.dumps(json.loads(metadata["counters"]) | {"steps_done": 8})
    for changed_tensors, changed_metadata in (
        ({"head.bias/exp_avg": tensors["head.bias/exp_avg"] + 1}, {}),
        ({}, {"counters": counters}),
        ({}, {"description": "{"}),
    ):
        save_file(tensors | changed_tensors, path, metadata | changed_metadata)
        assert "it is damaged" in run_cli_for_error(capsys, *command)


def test_checkpoint_from_version_0_2_resumes(tmp_path, capsys, monkeypatch):
    """Version 0.2.0 wrote the checkpoint after step 4 of this command, and the adapter at its end."""
    monkeypatch.chdir(tmp_path)
    save_fixed_vit(Path("base"))
    write_color_images(Path("images"), 5)
    options = "--data images --image-size 32 --epochs 2 --batch-size 4 --lr 0.01 --precision fp32 --device cpu"
    command = ["finetune", "--model", "local-dir:base", *options.split(), "--output", "run"]
    stored, path = Path(__file__).parent / "recipe_run_2", Path("run/checkpoint.safetensors")
    path.parent.mkdir()
    with safe_open(stored / path.name, "pt") as file:
        save_file(load_file(stored / path.name) | {"head.bias/value": torch.zeros(4)}, path, file.metadata())
    assert "head.bias/value differs" in run_cli_for_error(capsys, *command)
    shutil.copy(stored / path.name, path)
    assert run_cli(*command) == 0
    assert "Resuming after step 4" in capsys.readouterr().err
    torch.testing.assert_close(load_adapter_weights(Path("run")), load_adapter_weights(stored), rtol=0, atol=1e-4)


def test_copies_with_different_labels_are_reported(tmp_path, capsys, finetune_arguments):
    images = write_color_images(tmp_path / "images", 3)
    shutil.copy(images / "red/0.png", images / "green/copy.png")
    assert run_cli(*finetune_arguments, "--data", images, "--epochs", 1, "--output", tmp_path / "run") == 0
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "different label" in line)
    assert "0.png (red)" in line and "copy.png (green)" in line


def test_method_lora_trains_only_low_rank_factors(tmp_path, capsys, finetune_arguments):
    assert run_cli(*finetune_arguments, "--method", "lora", "--output", tmp_path) == 0
    assert capsys.readouterr().out.endswith("100.00% on 6 examples\n")
    weights = load_adapter_weights(tmp_path)
    assert {name.rpartition(".")[2] for name in weights if name.startswith("blocks")} == {"down", "up"}
    assert 8 in weights["blocks.0.attn.proj.down"].shape and weights["blocks.0.attn.proj.up"].any()


def test_failed_checkpoint_write_keeps_the_previous_checkpoint(tmp_path, capsys, finetune_arguments, classifier):
    resource = pytest.importorskip("resource")
    command = [*finetune_arguments, "--output", tmp_path]
    run_cli_until_interrupt(*command, after=5)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limits[1]))  # a full disk
    try:
        assert "too large. Free some disk space" in run_cli_for_error(capsys, *command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert run_cli(*command) == 0
    assert "Resuming after step 4" in capsys.readouterr().err
    torch.testing.assert_close(load_adapter_weights(tmp_path), load_adapter_weights(classifier), rtol=0, atol=0)


def test_overwrite_keeps_the_old_adapter_until_training_completes(tmp_path, capsys, finetune_arguments, classifier):
    directory = shutil.copytree(classifier, tmp_path / "run")
    command, saved = (
        [*finetune_arguments, "--output", directory, "--seed", 1],
        (directory / "adapter.safetensors").read_bytes(),
    )
    assert "finished run" in run_cli_for_error(capsys, *command)
    run_cli_until_interrupt(*command, "--overwrite", after=5)
    assert "finished run" in run_cli_for_error(capsys, *command)
    assert (directory / "adapter.safetensors").read_bytes() == saved
    assert run_cli(*command, "--overwrite") == 0
    assert fp.read_metadata(directory)["settings"]["seed"] == 1


def test_output_directory_is_locked(tmp_path, capsys, finetune_arguments):
    with FileLock(tmp_path / ".lock"):
        assert "another run" in run_cli_for_error(capsys, *finetune_arguments, "--output", tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--data nowhere", "nowhere: No such file"),
        ("--model no_such_vit", "cannot load no_such_vit"),
        ("--epochs 0", "epochs must be"),
        ("--dropout 1", "dropout must be"),
        ("--rank -1", "rank"),
        ("--method lora --basis kaiming", "--basis does not apply to --method lora"),
        ("--target-modules nothing", "nothing"),
        ("--device cuda:99", "no device cuda:99"),
        ("--workers -1", "workers"),
        ("--cache-gb -1", "cache-gb"),
        ("--fsdp", "torchrun"),
        ("--lr 1e30", "the loss became"),
    ],
)
def test_invalid_option_prints_one_line_and_saves_nothing(tmp_path, capsys, finetune_arguments, options, message):
    assert message in run_cli_for_error(capsys, *finetune_arguments, "--output", tmp_path, *options.split())
    assert not (tmp_path / "adapter.safetensors").exists()


def test_wrong_command_for_the_recipe_names_the_right_one(tmp_path, capsys, classifier, color_dataset):
    assert "fused-peft predict" in run_cli_for_error(
        capsys, "ask", classifier, color_dataset / "test/red/0.png", "which"
    )
    assert "adapter.safetensors" in run_cli_for_error(capsys, "predict", tmp_path, color_dataset)


def test_model_option_locates_a_moved_base(tmp_path, capsys, finetune_arguments, vit_directory, color_dataset):
    base = shutil.copytree(vit_directory, tmp_path / "base")
    assert run_cli(*finetune_arguments, "--epochs", 1, "--model", base, "--output", tmp_path) == 0
    command = ["predict", tmp_path, color_dataset / "test/red/0.png"]
    base.rename(tmp_path / "moved")
    assert str(base) in run_cli_for_error(capsys, *command)
    assert run_cli(*command, "--model", tmp_path / "moved") == 0
