"""Images per second of `fused-peft finetune`, beside a loop of timm, peft's LoRA and a DataLoader.

The whole command is timed from the interpreter's start to its exit: imports, loading, training, saving and the test.
The input pipeline is timed separately, after the first epoch, from the file or cache to the normalized device batch.
The images are generated JPEGs and the weights are random, so nothing is downloaded.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import timm
from PIL import Image

from benchmarks import finetune_peft, report, timing
from fused_peft.cli.main import add_device_options, parse_positive_int
from fused_peft.recipes import classify, data
from fused_peft.recipes.runtime import Runtime
from fused_peft.recipes.settings import CLASSIFY
from fused_peft.recipes.training import Trainer

CLASSES, BATCH_SIZE, PHOTO_SIZE = 10, 32, (500, 375)  # the size of a typical ImageNet photo
BASELINE = "timm + peft"

Measurements = Iterator[tuple[str, dict[str, float]]]  # yielded per implementation, as each is measured


@dataclass(frozen=True)
class Workload:
    model: str
    images: int  # to train on; a fifth as many are tested
    epochs: int


GPU_WORKLOAD = Workload("vit_base_patch16_224", 1000, 30)
CPU_WORKLOAD = Workload("vit_tiny_patch16_224", 256, 3)
TOY_WORKLOAD = Workload("test_vit", 10, 1)
INPUT_IMAGES = 1000


def write_photos(root: Path, count: int) -> Path:
    """Write JPEGs of smooth shapes plus noise, which compress about as well as photos."""
    random = np.random.RandomState(0)
    noise = random.randint(-12, 12, (*PHOTO_SIZE[::-1], 3), dtype=np.int16)
    for split, size in (("train", count), ("test", max(CLASSES, count // 5))):
        for index in range(size):
            shapes = Image.fromarray(random.randint(12, 244, (12, 16, 3), dtype=np.uint8)).resize(PHOTO_SIZE)
            directory = root / split / str(index % CLASSES)
            directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray((np.asarray(shapes) + noise).clip(0, 255).astype(np.uint8)).save(
                directory / f"{index}.jpg", quality=90
            )
    return root


def time_commands(workload: Workload, base: Path, photos: Path, runtime: Runtime) -> Measurements:
    our_command = ["fused_peft", "finetune"]
    commands = {BASELINE: [finetune_peft.__name__], "ours": our_command}
    if runtime.device.type == "cuda":
        commands["ours --compile"] = [*our_command, "--compile"]
    options = {"model": base, "data": photos, "epochs": workload.epochs, "batch-size": BATCH_SIZE}
    options |= {"device": runtime.device, "precision": runtime.precision}
    for name, command in commands.items():
        with tempfile.TemporaryDirectory() as output:
            arguments = [f"--{option}={value}" for option, value in (options | {"output": output}).items()]
            start = time.perf_counter()
            result = subprocess.run([sys.executable, "-m", *command, *arguments], capture_output=True, text=True)
            seconds = time.perf_counter() - start
        if result.returncode:
            raise RuntimeError(f"{name} failed:\n{result.stderr}")
        yield name, {"images/s": round(workload.images * workload.epochs / seconds, 1), "s": round(seconds, 1)}


def time_input_pipeline(base: Path, photos: Path, runtime: Runtime) -> Measurements:
    """The median of three epochs, after one that is not timed."""
    splits = data.read_splits("classify", data.DataSource(photos))

    def build_epoch(augment: bool) -> timing.Step:
        settings = replace(CLASSIFY, model=str(base), epochs=1, batch_size=BATCH_SIZE, augment=augment)
        model, task = classify.load_model_and_task(settings, splits.classes)
        task.preload_examples(splits.train, [], runtime)
        loader = Trainer(model, task, splits.train, settings, runtime).build_loader()
        return lambda: [task.prepare_images(runtime.move_batch(batch)).shape for batch, _ in loader]

    config = timm.data.resolve_model_data_config(timm.create_model(f"local-dir:{base}"))
    baseline_loader = finetune_peft.build_loader(photos / "train", config, BATCH_SIZE, runtime.device, shuffle=True)
    epochs = {
        BASELINE: lambda: [images.to(runtime.device, non_blocking=True).shape for images, _ in baseline_loader],
        "ours": build_epoch(augment=False),
        "ours --augment": build_epoch(augment=True),
    }
    for name, epoch in epochs.items():
        seconds = statistics.median([timing.measure_seconds(epoch, runtime.device) for _ in range(4)][1:])
        yield name, {"images/s": round(len(splits.train) / seconds, 1), "s": round(seconds, 4)}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.finetune", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_device_options(parser)
    parser.add_argument(
        "--epochs", type=parse_positive_int, help=f"default: {GPU_WORKLOAD.epochs}, or {CPU_WORKLOAD.epochs} on a CPU"
    )
    parser.add_argument("--only", choices=["input", "command"], help="time just this")
    parser.add_argument("--toy", action="store_true", help="try the code on a tiny model; the figures mean nothing")
    parser.add_argument("--output", default=Path("runs/benchmarks"), type=Path, help="a directory for finetune.json")
    options = parser.parse_args(arguments)
    runtime = Runtime.detect(options.device, options.precision)
    workload = TOY_WORKLOAD if options.toy else GPU_WORKLOAD if runtime.device.type == "cuda" else CPU_WORKLOAD
    workload = replace(workload, epochs=options.epochs or workload.epochs)

    options.output.mkdir(parents=True, exist_ok=True)
    machine = report.describe_machine(runtime.device) | {"precision": runtime.precision}
    rows: dict[str, report.Row] = {}

    def record_measurements(name: str, measurements: Measurements) -> None:
        for implementation, values in measurements:
            rows.setdefault(name, {})[implementation] = values
            report.save_results(options.output / "finetune.json", machine, rows)  # a run may be cut short

    with tempfile.TemporaryDirectory() as temporary_directory:
        model, base = timm.create_model(workload.model), Path(temporary_directory, "base")
        base.mkdir()
        timm.models._hub.save_for_hf(model, base, safe_serialization=True)
        size = f"{model.pretrained_cfg['input_size'][1]} px, batch {BATCH_SIZE}"
        if options.only != "command":
            count = workload.images if options.toy else INPUT_IMAGES
            photos = write_photos(Path(temporary_directory, "input"), count)
            record_measurements(f"input side, {count:,} images, {size}", time_input_pipeline(base, photos, runtime))
        if options.only != "input":
            photos = write_photos(Path(temporary_directory, "command"), workload.images)
            name = f"whole command, {workload.model}, {workload.images:,} images, {workload.epochs} epochs, {size}"
            record_measurements(name, time_commands(workload, base, photos, runtime))
    print(report.format_tables(rows))


if __name__ == "__main__":
    main()
