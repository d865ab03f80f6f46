# ruff: noqa: F401, F811 (fixtures are imported, then named as arguments)
import gzip
import json

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.accuracy import compare, datasets, report
from benchmarks.accuracy.__main__ import main
from benchmarks.accuracy.methods import CLASSIFIER_METHODS
from fused_peft.recipes import classify
from fused_peft.recipes.settings import Settings
from fused_peft.recipes.training import Trainer
from tests.recipes.fixtures import (
    CPU_RUNTIME,
    color_dataset,
    question_file,
    read_class_splits,
    vit_directory,
    vlm_directory,
)

SMALL = ["--image-size", 32, "--epochs", 1, "--batch-size", 8, "--precision", "fp32"]


def run_benchmark(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.mark.parametrize("name", CLASSIFIER_METHODS)
def test_each_method_trains_its_own_copy_and_merges(vit_directory, color_dataset, name):
    settings, splits = Settings(str(vit_directory), 1, 0.01, 8, image_size=32), read_class_splits(color_dataset)
    base, task = classify.load_model_and_task(settings, splits.classes)
    method = CLASSIFIER_METHODS[name]
    model = method.build_model(base, seed=0)
    with method.use_backend():
        Trainer(model, task, splits.train, settings, CPU_RUNTIME).train()
    images = task.prepare_images(task.collate(splits.test, None))
    logits = model.eval()(images)
    merged = method.merge_model(model)
    torch.testing.assert_close(merged(images), logits, rtol=1e-4, atol=1e-4)
    trained = merged.state_dict()
    changed = {key for key, tensor in base.state_dict().items() if not torch.equal(tensor, trained[key])}
    attention = {f"blocks.{i}.attn.{layer}.weight" for i in (0, 1) for layer in ("qkv", "proj")}
    assert changed == {"head.weight", "head.bias"} | (attention if method.config_class else set())


def test_compare_selects_on_validation_resumes_and_reports(tmp_path, capsys, vit_directory, color_dataset):
    file = tmp_path / "results.json"
    command = ["compare", "--data", color_dataset, "--model", vit_directory, *SMALL, "--results", file, "--seconds", 0]
    command += ["--methods", "head", "srsa", "--lrs", 0.01, 1e37]  # the second diverges
    assert run_benchmark(*command, "--seeds", 0) == 0
    first = json.loads(file.read_text())["runs"]
    srsa_runs = [(run["split"], run["lr"]) for run in first if run["method"] == "srsa"]
    assert srsa_runs == [("validation", 0.01), ("validation", 1e37), ("test", 0.01)]

    assert run_benchmark(*command, "--seeds", 0, 1) == 0
    assert run_benchmark("time", "--results", file, "--seconds", 0.01) == 0
    content = json.loads(file.read_text())
    assert content["runs"][:6] == first and [run["seed"] for run in content["runs"][6:]] == [1, 1]
    assert content["step_time"]["milliseconds"].keys() == {"head", "srsa"}
    assert "| SRSA | 1,536 | " in capsys.readouterr().out
    assert Image.open(tmp_path / "results.png").width > 500

    (page := tmp_path / "page.md").write_text("Before\n<!-- results -->\nstale\n<!-- end of results -->\nAfter\n")
    assert run_benchmark("report", "--results", file, "--page", page) == 0
    text = page.read_text(encoding="utf-8")
    assert capsys.readouterr().out in text and "(results.png)" in text and "stale" not in text
    assert text.startswith("Before\n") and text.endswith("\nAfter\n")

    assert run_benchmark(*command, "--epochs", 2) == 1
    assert "different settings" in capsys.readouterr().err


def test_concurrent_jobs_give_the_sequential_results(tmp_path, vit_directory, color_dataset):
    command = ["compare", "--data", color_dataset, "--model", vit_directory, *SMALL, "--seconds", 0, "--device", "cpu"]
    command += ["--methods", "srsa", "--lrs", 0.01, "--seeds", 0]
    runs = []
    for job_count in (1, 2):
        path = tmp_path / f"{job_count}.json"
        assert run_benchmark(*command, "--jobs", job_count, "--results", path) == 0
        runs += json.loads(path.read_text())["runs"]
    assert len(runs) == 2 and runs[0] == pytest.approx(runs[1], abs=1e-3)


def test_vtab_search_uses_the_validation_lists(tmp_path):
    for task in ("dtd", "eurosat"):
        (tmp_path / task).mkdir()
        for name in ("train800val200", "train800", "val200", "test"):
            (tmp_path / task / f"{name}.txt").write_text(f"{name}.png 0\n")
    tasks = dict(compare.find_datasets([str(tmp_path), "digits"]))
    assert tasks == {"dtd": tmp_path / "dtd", "eurosat": tmp_path / "eurosat", "digits": None}
    splits = compare.build_search_splits(tasks["dtd"], read_class_splits(tasks["dtd"]))
    assert (splits.train[0].source.name, splits.test[0].source.name) == ("train800.png", "val200.png")


def build_run_record(data, accuracy, split="test", lr=0.1):
    counts = {"adapter_parameters": 110_000, "head_parameters": 40_000}
    return {"data": data, "method": "srsa", "split": split, "lr": lr, "accuracy": accuracy, **counts}


def test_vtab_table_has_group_means_and_task_mean(tmp_path):
    runs = [build_run_record(*pair) for pair in {"dmlab": 0.3, "dtd": 0.6, "cifar": 0.8, "eurosat": 0.9}.items()]
    header, _, row = report.format_table(report.compute_scores({"runs": runs})).splitlines()
    assert header == (
        "| Method | cifar | dtd | Natural mean | eurosat | Specialized mean | dmlab | Structured mean"
        " | Mean total | Params (M) |"
    )
    assert row == "| SRSA | 80.0 | 60.0 | 70.0 | 90.0 | 90.0 | 30.0 | 30.0 | 65.0 | 0.15 |"
    settings = {"model": "vit", "image_size": None, "epochs": 1, "batch_size": 1}
    report.plot_scores({"runs": runs, "setup": {"settings": settings}}, tmp_path / "plot.png")
    assert Image.open(tmp_path / "plot.png").width > 500


def test_vtab_total_reproduces_the_paper():
    row = "76.7 94.7 73.4 99.4 91.9 86 57.6 87.9 95.5 85.9 76.1 82.5 64.2 51.8 82.7 84.9 52.7 34.2 48.3"
    tasks = [names[0] for group in report.VTAB_GROUPS.values() for names in group]
    runs = [build_run_record(task, float(percent) / 100) for task, percent in zip(tasks, row.split(), strict=True)]
    assert report.format_table(report.compute_scores({"runs": runs})).endswith("| 62.7 | 75.1 | 0.15 |")


def test_test_accuracy_never_chooses_the_learning_rate():
    runs = [build_run_record("x", 0.9, "validation", 0.1), build_run_record("x", 0.8, "validation", 0.2)]
    runs += [
        build_run_record("x", 0.5),
        build_run_record("x", 0.6),
        build_run_record("x", 0.7),
        build_run_record("x", 1.0, lr=0.2),
    ]
    assert report.format_table(report.compute_scores({"runs": runs})).endswith("| 110,000 | 60.0 ± 10.0 | 0.1† |")


def test_vqa_matches_the_parameter_counts(tmp_path, vlm_directory, question_file):
    file = tmp_path / "results.json"
    assert (
        run_benchmark("vqa", "--model", vlm_directory, "--data", question_file, "--rank", 2, *SMALL, "--results", file)
        == 0
    )
    runs = {run["method"]: run for run in json.loads(file.read_text())["runs"]}
    assert list(runs) == ["base", "orflex", "lora"]
    one_rank = 2 * 3 * (32 + 64)
    assert abs(runs["orflex"]["adapter_parameters"] - runs["lora"]["adapter_parameters"]) <= one_rank / 2


def test_fashion_mnist_writer(tmp_path):
    pixels = np.random.RandomState(0).randint(0, 256, (3, 28, 28), dtype=np.uint8)
    for prefix in ("train", "t10k"):
        (tmp_path / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + pixels.tobytes()))
        (tmp_path / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + bytes([9, 1, 9])))
    command = ["fashion-mnist", tmp_path / "out", "--source", tmp_path, "--train-size", 2]
    assert run_benchmark(*command) == 0
    splits = read_class_splits(tmp_path / "out")
    assert (len(splits.train), len(splits.test), splits.classes) == (2, 3, ["ankle boot", "trouser"])
    np.testing.assert_array_equal(Image.open(tmp_path / "out/train/trouser/00001.png"), pixels[1])
    assert run_benchmark(*command) == 1


def test_clip_art_writer_skips_symlinks_and_duplicates(tmp_path):
    source = tmp_path / "png"
    for name, colors in {"animals": ["red", "green", "#0000"], "food": ["red", "blue"]}.items():
        (source / name / "nested").mkdir(parents=True)
        for color in colors:
            Image.new("RGBA", (5, 9), color).save(source / name / f"nested/{color}.png")
    Image.new("RGB", (5, 9), "yellow").save(tmp_path / "linked.png")
    (source / "food/link.png").symlink_to(tmp_path / "linked.png")
    assert run_benchmark("clip-art", tmp_path / "out", "--source", source, "--train-size", 3) == 0
    paths = sorted(tmp_path.glob("out/*/*/*"))
    assert [path.parts[-3] for path in paths] == ["test", "train", "train", "train"]
    assert sorted(path.parent.name for path in paths) == ["animals"] * 3 + ["food"]
    assert {Image.open(path).size for path in paths} == {(datasets.CLIP_ART_SIZE,) * 2}
