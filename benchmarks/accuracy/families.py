"""Checks that `fused-peft finetune` learns on each family that the coverage table lists as working.

A small member of the family, with random weights, learns three noisy colors. It passes if the saved adapter, loaded
again, classifies new images, and if the adapter's layers, not only the head, were updated.
"""

import collections
import json
import re
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from torch import nn

from benchmarks import model_coverage
from benchmarks.accuracy.results import Record, Results
from fused_peft.recipes import commands, data, reports
from fused_peft.recipes.runtime import Runtime
from fused_peft.recipes.settings import Settings
from fused_peft.serialization.adapter_file import FILE_NAME

SETUP: Record = {"train_size": 6, "test_size": 9, "epochs": 12, "lr": 0.01, "least_accuracy": 0.85}
_COLORS = np.array([(200, 40, 40), (40, 200, 40), (40, 40, 200)])
_SMALL_SIZE = 64


def write_color_images(root: Path) -> Path:
    random = np.random.RandomState(0)
    for split in ("train", "test"):
        for index in range(SETUP[f"{split}_size"]):
            (root / split / str(index % 3)).mkdir(parents=True, exist_ok=True)
            pixels = _COLORS[index % 3] + random.randint(-4, 5, (8, 8, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(root / split / str(index % 3) / f"{index}.png")
    return root


@torch.no_grad()
def _simulate_pretraining(model: nn.Module, shape: tuple[int, ...], mean: Any, std: Any) -> None:
    """Replace zero-initialized scales, which disable their blocks, and calibrate the batch norm statistics."""
    model_coverage._reinitialize_small_parameters(model)
    if norms := [module for module in model.modules() if getattr(module, "running_mean", None) is not None]:
        colors = torch.tensor((_COLORS / 255 - mean) / std).float().repeat(2, 1)[:, :, None, None]
        for norm in norms:
            norm.momentum = 1.0  # type: ignore[assignment]
        model.train()(colors + torch.randn(6, *shape) / 2)


def _save_timm(member: str, directory: Path) -> None:
    name, _, depth = member.partition(":")
    arguments = {"depth": int(depth)} if depth else {}
    model = timm.create_model(name, **arguments)
    _simulate_pretraining(model, *(model.pretrained_cfg[key] for key in ("input_size", "mean", "std")))
    timm.models._hub.save_for_hf(model, directory, model_args=arguments, safe_serialization=True)


def _save_transformers(model_type: str, directory: Path) -> None:
    model: Any
    model, inputs = model_coverage.build_vision_case(model_type)
    if model_type == "perceiver":  # its config uses other names for the sizes
        model.config.update({"num_latents": 8, "d_latents": 64, "num_self_attends_per_block": 1, "image_size": 32})
        model, inputs = type(model)(model.config), {"inputs": torch.empty(1, 3, 32, 32)}
    shape = next(iter(inputs.values())).shape[1:]
    _simulate_pretraining(model, shape, mean=0.5, std=0.5)
    model.save_pretrained(directory)
    if model_type == "siglip2":  # takes patches
        processor = transformers.Siglip2ImageProcessor()
    elif model_type == "imagegpt":  # takes color ids
        processor = transformers.ImageGPTImageProcessor(clusters=np.eye(3).tolist())
    else:
        processor = transformers.ViTImageProcessor(size={"height": shape[-2], "width": shape[-1]})
    processor.save_pretrained(directory)


SAVERS = {"timm": _save_timm, "transformers vision": _save_transformers}


def check_family(key: str, runtime: Runtime, image_size: int | None = None, **adapter: Any) -> Record:
    """Fine-tune the model of row `key` of the coverage table, such as "timm/levit_128s"."""
    library, _, member = key.partition("/")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as temporary_directory:
        base, output = Path(temporary_directory, "base"), Path(temporary_directory, "run")
        base.mkdir()
        SAVERS[library](member, base)
        splits = data.read_splits("classify", data.DataSource(write_color_images(Path(temporary_directory, "data"))))
        settings = Settings(str(base), SETUP["epochs"], SETUP["lr"], SETUP["train_size"], image_size=image_size)
        accuracy = reports.compute_accuracy(
            commands.finetune("classify", splits, settings, adapter, output, runtime) or []
        )
        updated = [
            bool(tensor.any()) for name, tensor in load_file(output / FILE_NAME).items() if name.endswith(".lam")
        ]
    status = "learns" if accuracy >= SETUP["least_accuracy"] and any(updated) else "does not learn"
    return {"status": status, "accuracy": round(accuracy, 3), "layers": len(updated), "layers_that_moved": sum(updated)}


def _check_at_supported_size(key: str, runtime: Runtime, excluded: list[str] | None) -> Record:
    """Try a small image size first. Some models accept only their pretraining size."""
    for size in (_SMALL_SIZE, None):
        try:
            return {"image_size": size} | check_family(key, runtime, size, exclude_modules=excluded)
        except ValueError as error:
            reason = re.sub(r"\S+/base\b", "it", str(error))
    return {"status": "refused", "reason": " ".join(reason.split())[:200]}


def check_families(results: Results, only: str, runtime: Runtime) -> collections.Counter[str]:
    """Add the missing rows. Of transformers' models, only those that it offers as image classifiers count."""
    transformers.logging.set_verbosity_error()
    for key, row in json.loads(model_coverage.RESULTS_PATH.read_text(encoding="utf-8"))["models"].items():
        library, _, member = key.partition("/")
        is_classifier = library == "timm" or (library in SAVERS and member in model_coverage.CLASSIFIERS)
        if is_classifier and row["status"].startswith("works") and re.search(only, key):
            results.measure_if_missing(partial(_check_at_supported_size, key, runtime, row.get("excluded")), model=key)
    return collections.Counter(row["status"] for row in results.find_runs())
