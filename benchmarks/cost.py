"""The launches, bytes, FLOPs and estimated device time of each case on a GPU, counted on any machine."""

import dataclasses
from collections import Counter
from collections.abc import Collection

import torch

from benchmarks import decoder
from benchmarks.cases import CONTENDERS, KRONECKER, Case, GatedMLP, Generate, LanguageStep, Layer, VisionStep
from benchmarks.counting import META, Counts, count_step
from benchmarks.report import Row

CASES = [
    *decoder.STEPS,
    VisionStep("ViT-B", 32),
    VisionStep("ViT-B", 32, autocast=True),
    VisionStep("ViT-L", 32),
    VisionStep("Swin-B", 32),
    LanguageStep("SmolVLM", 8192),
    Generate("SmolVLM", "ORFLEX", 1),
    Generate("SmolVLM", "SRSA", 1),
    GatedMLP("7B", 8192),
    Layer("SRSA", 768, 768, 12608),
    Layer("SRSA", 768, 768, 12608, KRONECKER),
    Layer("SRSA", 768, 2304, 6304, {"slices": 3}),
    Layer("SRSA", 768, 768, 1),
    Layer("SRSA", 4096, 4096, 256),
    Layer("SRSA", 4096, 4096, 8192, KRONECKER),
    Layer("ORFLEX", 576, 1536, 2048),
    Layer("ORFLEX", 576, 1536, 1),
    Layer("ORFLEX", 4096, 4096, 4096),
    Layer("ORFLEX", 4096, 4096, 4096, {"dropout": 0.1}),
]


def count_case(case: Case, names: Collection[str] = CONTENDERS, count_calls: bool = True) -> dict[str, Counts]:
    """The counts in bf16, by contender. For `Generate`: what its tokens add after the first, without the prompt."""
    workloads = case.build(names, META, torch.bfloat16)
    autocast = torch.bfloat16 if case.autocast else None
    if not isinstance(case, Generate):
        return {name: count_step(workload, autocast, count_calls) for name, workload in workloads.items()}
    lengths = [dataclasses.replace(case, token_count=tokens) for tokens in (1, 1 + case.token_count)]
    results = {}
    for name, workload in workloads.items():
        short, long = (count_step(workload._replace(forward=length.generate), None, count_calls) for length in lengths)
        launches = list((Counter(long.launches) - Counter(short.launches)).elements())
        results[name] = Counts(forward_calls=long.forward_calls - short.forward_calls, launches=launches)
    return results


def measure_counts(case: Case, names: Collection[str], device: torch.device, dtype: torch.dtype) -> Row:
    """The counts are those of a GPU in bf16, whatever ``device`` and ``dtype`` are."""
    results = count_case(case, names, count_calls=not isinstance(case, decoder.DecoderStep))
    row: Row = {}
    for name, counts in results.items():
        row[name] = {"Python calls": counts.python_calls} if counts.python_calls else {}
        row[name] |= {
            "launches": counts.launch_count,
            "GFLOP": counts.flops / 1e9,
            "MB moved": counts.moved_bytes / 1e6,
            "MB saved": counts.saved_bytes / 1e6,
            "MB peak": counts.peak_bytes / 1e6,
            "estimated ms": counts.estimated_ms,
        }
        if (floor := results.get(decoder.FLOOR)) is not None:
            row[name]["% over the floor"] = 100 * (counts.estimated_ms / floor.estimated_ms - 1)
    return row
