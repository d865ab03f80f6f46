"""Costs that are paid once: import, adapt, save and load, beside peft's equivalents."""

import collections
import contextlib
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import save_file

import fused_peft as fp
from benchmarks import baselines
from benchmarks.cases import build_model
from benchmarks.report import Row
from benchmarks.timing import Step, measure_seconds
from fused_peft.models.state import row_hashes
from fused_peft.models.state.named_tensors import get_adapter_layers

# Of a 7B model's 32. Every cost except the frozen bases' is proportional to this number.
BLOCK_COUNTS = {"cpu": 8, "cuda": 32}
RANK, ROUND_COUNT = 8, 3


def measure_rows(device: torch.device, dtype: torch.dtype, toy: bool) -> Iterator[tuple[str, Row]]:
    program = "import time, torch; t = time.perf_counter(); import fused_peft; print(time.perf_counter() - t)"
    yield "after torch", {"ours": {"import ms": 1e3 * float(subprocess.check_output([sys.executable, "-c", program]))}}
    vision_name, language_name = ("toy ViT", "toy") if toy else ("ViT-B", "7B")
    yield f"{vision_name}, SRSA", {"ours": _measure_vision_model(vision_name, device, dtype)}
    block_count = 2 if toy else BLOCK_COUNTS[device.type]
    with tempfile.TemporaryDirectory() as directory:
        # Checkpoints of this size are stored and loaded in bf16, on a CPU too.
        write_checkpoint(language_name, block_count, Path(directory, "base"))
        for step, row in compare_with_peft(Path(directory), device, 1 if toy else ROUND_COUNT).items():
            yield f"{block_count} blocks of {language_name} in bf16, LoRA: {step}", row


def _measure_vision_model(name: str, device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    with device:
        model = build_model(name, dtype)
    base = baselines.copy_sharing_weights(model)

    def compute_bases() -> None:
        for basis in (basis for layer in get_adapter_layers(model).values() for basis in layer.get_frozen_bases()):
            basis.get_tensor(device, dtype)

    with tempfile.TemporaryDirectory() as directory:
        steps: dict[str, Step] = {
            # A seed that no other benchmark uses, so that the bases are not cached.
            "adapt": functools.partial(fp.adapt, model, fp.SRSAConfig(seed=1)),
            "bases": compute_bases,
            "save_adapter": functools.partial(fp.save_adapter, model, directory),
            "load_adapter": functools.partial(fp.load_adapter, base, directory),
            "merge": functools.partial(fp.merge, model),
        }
        return {f"{name} ms": 1e3 * measure_seconds(step, device) for name, step in steps.items()}


def write_checkpoint(name: str, block_count: int, directory: Path) -> None:
    """Write one shard for each block. All have the same values, which saves initializing them."""
    model, weight_map = build_model(name, torch.bfloat16), dict[str, str]()
    model.config.num_hidden_layers = block_count
    model.config.save_pretrained(directory)
    for index in range(block_count):
        tensors = {key.replace("layers.0.", f"layers.{index}."): value for key, value in model.state_dict().items()}
        tensors = {key: value for key, value in tensors.items() if key not in weight_map}
        save_file(tensors, directory / (file_name := f"model-{index}.safetensors"), {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file_name)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def compare_with_peft(directory: Path, device: torch.device, round_count: int) -> dict[str, Row]:
    """Return the medians of each step for LoRA on every linear layer of ``directory/base``, after a warm-up round."""
    import peft
    import transformers

    options: dict[str, Any] = {"dtype": torch.bfloat16, "device_map": str(device)}
    load_base = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, directory / "base", **options)
    peft_config = peft.LoraConfig(r=RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    steps: dict[str, dict[str, Any]] = {
        "ours": {
            "adapt": lambda model: fp.adapt(model, fp.LoRAConfig(rank=RANK, target_modules="all-linear")),
            "save_adapter": lambda model: fp.save_adapter(model, directory / "ours"),
            "from_pretrained": lambda _: fp.from_pretrained(directory / "ours", **options),
        },
        "peft": {
            "adapt": lambda model: peft.get_peft_model(model, peft_config),
            "save_adapter": lambda model: model.save_pretrained(directory / "peft"),
            "from_pretrained": lambda _: peft.AutoPeftModelForCausalLM.from_pretrained(directory / "peft", **options),
        },
    }
    samples = collections.defaultdict(list)
    for _ in range(1 + round_count):
        for contender, functions in steps.items():
            model = load_base()
            base_bytes = sum(parameter.nbytes for parameter in model.parameters())
            for step, function in functions.items():
                results: list[Any] = []
                with _measure_base_reads() as reads:
                    seconds = measure_seconds(lambda: results.append(function(model)), device)  # noqa: B023
                model = results.pop()  # save_adapter returns None, which frees the model before from_pretrained
                figures = {"total ms": 1e3 * seconds, "reading the base ms": 1e3 * reads["seconds"]}
                figures |= {"other ms": 1e3 * (seconds - reads["seconds"]), "base reads": reads["bytes"] / base_bytes}
                samples[step, contender].append(figures)
    rows: dict[str, Row] = collections.defaultdict(dict)
    for (step, contender), (warm_up, *rounds) in samples.items():
        rows[step][contender] = {key: statistics.median(figures[key] for figures in rounds) for key in warm_up}
    return rows


@contextlib.contextmanager
def _measure_base_reads() -> Iterator[dict[str, float]]:
    """Sum the time and the bytes of the row hashes. They end with a copy to the CPU, so a GPU's time is included."""
    totals, hash_rows = {"seconds": 0.0, "bytes": 0.0}, row_hashes._hash_rows

    def hash_and_measure(tensor: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
        start = time.perf_counter()
        hashes = hash_rows(tensor, *args, **options)
        totals["seconds"] += time.perf_counter() - start
        totals["bytes"] += tensor.nbytes
        return hashes

    with mock.patch.object(row_hashes, "_hash_rows", hash_and_measure):
        yield totals
