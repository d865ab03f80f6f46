"""Interleaved timing: every contender runs in every round, so drift in the machine affects all equally."""

import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping

import torch

Step = Callable[[], object]

_MALLOC_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "4000000000", "MALLOC_TRIM_THRESHOLD_": "4000000000"}
# Long enough that the clock's resolution is negligible and a GPU's queue fills.
MIN_SAMPLE_SECONDS = 0.01


def disable_malloc_trimming() -> None:
    """Restart with glibc keeping freed blocks: page faults would slow the baselines more than our layers."""
    if not _MALLOC_ENVIRONMENT.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | _MALLOC_ENVIRONMENT)


def measure_seconds(step: Step, device: torch.device, repeats: int = 1) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return (time.perf_counter() - start) / repeats


def measure_median_ms(steps: Mapping[str, Step], device: torch.device, budget_seconds: float) -> dict[str, float]:
    """Time steps that have been warmed up, in 3 to 25 rounds: as many as fit in about ``budget_seconds``."""
    estimates = {name: measure_seconds(step, device) for name, step in steps.items()}
    repeats = {name: math.ceil(MIN_SAMPLE_SECONDS / seconds) for name, seconds in estimates.items()}
    round_seconds = sum(estimates[name] * repeats[name] for name in steps)
    rounds = range(min(25, max(3, int(budget_seconds / round_seconds))) if steps else 0)
    samples = [{name: measure_seconds(step, device, repeats[name]) for name, step in steps.items()} for _ in rounds]
    return {name: round(1e3 * statistics.median(sample[name] for sample in samples), 4) for name in steps}


def measure_host_ms(step: Step, device: torch.device, round_count: int) -> float:
    """The time to enqueue one step on an idle GPU. It includes waiting if the step synchronises or the queue fills."""
    samples = []
    for _ in range(round_count):
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        step()
        samples.append(time.perf_counter() - start)
    return 1e3 * statistics.median(samples)
