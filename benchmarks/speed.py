"""Times the cases, in eager mode, compiled or in a CUDA graph. The most important cases come first."""

import gc
import traceback
from collections.abc import Collection
from typing import Any

import torch

from benchmarks import decoder
from benchmarks.cases import KRONECKER, Case, GatedMLP, Generate, Householder, LanguageStep, Layer, VisionStep, Workload
from benchmarks.report import Row
from benchmarks.timing import Step, measure_host_ms, measure_median_ms, measure_seconds

EAGER = "frozen", "paper", "compact WY", "LoRA", "ours", "Kronecker"
COMPILED = "paper compiled", "LoRA compiled", "ours compiled"
GRAPHED = "frozen graphed", "paper graphed", "LoRA graphed", "ours graphed"

# A CPU gets smaller batches, so that two cores finish in minutes.
CPU_STEPS = [
    VisionStep("ViT-B", 16),
    LanguageStep("SmolVLM", 1024),
    GatedMLP("7B", 512),
    Generate("SmolVLM", "ORFLEX", 8),
    Generate("SmolVLM", "SRSA", 8),
]
GPU_STEPS = [
    VisionStep("ViT-B", 32),
    GatedMLP("7B", 8192),
    LanguageStep("SmolVLM", 8192),
    VisionStep("ViT-B", 32, autocast=True),
    Generate("SmolVLM", "ORFLEX", 8),
    Generate("SmolVLM", "SRSA", 8),
    VisionStep("ViT-L", 32),
    VisionStep("Swin-B", 32),
]
COMPILED_STEPS = GPU_STEPS[:2]
LAYERS = [
    Layer("SRSA", 768, 768, 12608),
    Layer("SRSA", 768, 768, 12608, KRONECKER),
    Layer("SRSA", 768, 2304, 6304, {"slices": 3}),
    Layer("SRSA", 768, 768, 197),
    Layer("SRSA", 768, 768, 1),
    Layer("SRSA", 96, 96, 100_000),
    Layer("SRSA", 1001, 333, 3000),
    Layer("SRSA", 4096, 4096, 1024, KRONECKER),
    Layer("ORFLEX", 576, 1536, 2048),
    Layer("ORFLEX", 576, 1536, 1),
    Layer("ORFLEX", 4096, 4096, 1024, {"dropout": 0.1}),
    Householder(4096, 3, 64),
    Householder(14336, 3, 384),
    Householder(768, 16, 384),
]
GPU_LAYERS = [
    *LAYERS,
    Layer("SRSA", 2048, 2048, 32768),
    Layer("SRSA", 2048, 2048, 4096, {"dropout": 0.1}),
    Layer("SRSA", 4096, 4096, 65536, KRONECKER),
    Layer("ORFLEX", 4096, 14336, 8192),
]
PROFILED = [*GPU_STEPS[:4], *GPU_LAYERS]
BUDGET_SECONDS = {"cpu": 3.0, "cuda": 1.0}  # of timing for each case, unless three rounds take longer


def build_steps(case: Case, names: Collection[str], device: torch.device, dtype: torch.dtype) -> dict[str, Step]:
    """A name is a contender's, followed by " compiled" or " graphed" for that mode."""
    torch.compiler.reset()
    autocast, steps = dtype if case.autocast else None, {}
    # Each mode has its own modules, so that no two share autograd nodes or streams.
    for mode in ("", " compiled", " graphed") if device.type == "cuda" else ("", " compiled"):
        contenders = [name for name in (*EAGER, *decoder.CONTENDERS) if name + mode in names]
        for name, workload in case.build(list(dict.fromkeys(contenders)), device, dtype).items() if contenders else ():
            module: Any = torch.compile(workload.module, dynamic=False) if mode == " compiled" else workload.module
            step = make_step(workload._replace(module=module), autocast)
            steps[name + mode] = _capture_graph(step) if mode == " graphed" else step
    return steps


def warm_up(case: Case, names: Collection[str], device: torch.device, dtype: torch.dtype) -> Row:
    """Run each step once, which fills the compilers' disk caches."""
    for step in build_steps(case, names, device, dtype).values():
        measure_seconds(step, device)
    return {}


def measure_wall_time(case: Case, names: Collection[str], device: torch.device, dtype: torch.dtype) -> Row:
    """A contender whose first step raises gets no metrics, and the others are still timed."""
    gc.collect()  # the previous case's models have reference cycles
    steps, row = build_steps(case, names, device, dtype), Row()
    for name, step in list(steps.items()):
        try:
            measure_seconds(step, device)
        except Exception:
            traceback.print_exc()
            row[name] = {}
            del steps[name]
    for name, ms in measure_median_ms(steps, device, BUDGET_SECONDS[device.type]).items():
        row[name] = {"ms": ms}
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            allocated_bytes = torch.cuda.memory_allocated(device)
            row[name]["host ms"] = measure_host_ms(steps[name], device, round_count=1 if ms > 50 else 3)
            if name not in GRAPHED:  # whose memory is reserved at capture
                row[name]["MB peak"] = (torch.cuda.max_memory_allocated(device) - allocated_bytes) / 1e6
    return row


def make_step(workload: Workload, autocast: torch.dtype | None = None) -> Step:
    leaves = [tensor for tensor in (workload.x, *workload.module.parameters()) if tensor.requires_grad]
    forward = torch.autocast(workload.x.device.type, autocast)(workload.forward) if autocast else workload.forward
    if workload.dy is None:
        return lambda: forward(workload.module, workload.x)

    def run_step() -> None:
        with workload.context():
            forward(workload.module, workload.x).backward(workload.dy)
        for leaf in leaves:
            leaf.grad = None

    return run_step


def _capture_graph(step: Step) -> Step:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()

    def replay(keep_alive: Step = step) -> None:  # the graph holds raw addresses of the step's tensors
        graph.replay()

    return replay
