# ruff: noqa: F401, F811 (fixtures are imported, then named as arguments)
"""The commands in the docs run, on tiny models and data."""

import json
import re
import shlex
import shutil
from pathlib import Path

from benchmarks import finetune
from benchmarks.accuracy.__main__ import main as run_accuracy_benchmark
from tests.recipes.fixtures import (
    color_dataset,
    run_cli,
    vit_directory,
    vlm_directory,
    write_color_images,
    write_parquet_shard,
)

DOCS = Path(__file__).parents[2] / "docs"


def read_code_blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def read_commands(page, program):
    lines = "".join(read_code_blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line.removeprefix(program)) for line in lines if line.startswith(program)]


def test_commands_in_the_recipes_page(tmp_path, monkeypatch, vit_directory, vlm_directory):
    monkeypatch.chdir(tmp_path)
    write_color_images(Path("photos"), 3)
    write_parquet_shard(Path("beans/data/train-00000-of-00001.parquet"), [0, 1])
    write_parquet_shard(Path("beans/data/test-00000-of-00001.parquet"), [0, 1])
    for directory in ("images", "new-photos"):
        Path(directory).mkdir()
    for number, name in enumerate(["scan.png", "images/0001.jpg", "images/0002.jpg"]):
        shutil.copy(f"photos/red/{number}.png", name)
    shutil.copy("scan.png", "new-photos")
    Path("labels.csv").write_text(read_code_blocks("recipes.md", "text")[0] + "scan.png,beagle,train")
    other = json.dumps({"image": "images/0001.jpg", "question": "which", "answer": "red"})
    Path("qa.jsonl").write_text("".join(read_code_blocks("recipes.md", "json")) + other)

    overrides = {
        "finetune": ["--model", vit_directory, "--image-size", 32],
        "finetune-vqa": ["--model", vlm_directory, "--rank", 2],
    }
    actual = read_commands("recipes.md", "fused-peft ")
    assert len(actual) >= 7
    for command in actual:
        assert run_cli(*command, *([*overrides[command[0]], "--epochs", 1] if command[0] in overrides else [])) == 0, (
            command
        )


def test_the_comparison_at_full_size(tmp_path, monkeypatch, vit_directory, color_dataset):
    monkeypatch.chdir(tmp_path)
    for name in ("fashion-mnist", "clip-art"):
        shutil.copytree(color_dataset, f"runs/{name}")
    (command,) = (
        command for command in read_commands("accuracy.md", "python -m benchmarks.accuracy ") if "224" in command
    )
    overrides = (
        f"--model {vit_directory} --train-size 10 --test-size 2 --epochs 1 --methods srsa --lrs 0.01 --seconds 0"
        " --jobs 1"
    )
    assert run_accuracy_benchmark([*command, *overrides.split()]) == 0
    results = json.loads(Path(command[-1]).read_text())
    assert results["setup"]["settings"]["image_size"] == 224
    assert [run["seed"] for run in results["runs"]] == [0, 0, 1, 1, 2, 2]


def test_end_to_end_benchmark(tmp_path):
    finetune.main(["--toy", "--device", "cpu", "--precision", "fp32", "--output", str(tmp_path)])
    results = json.loads((tmp_path / "finetune.json").read_text())
    assert "torch" in results["machine"] and len(results["rows"]) == 2
    assert all(row[name]["images/s"] > 0 for row in results["rows"].values() for name in ("ours", finetune.BASELINE))
