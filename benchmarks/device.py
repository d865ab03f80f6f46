"""Device times from the profiler: for each contender, and for each kernel.

The profiler slows every later launch in its process, so wall times are measured in another process.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any
from unittest import mock

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile, record_function

import fused_peft as fp
from benchmarks import counting, speed
from benchmarks.cases import Case, Householder
from benchmarks.report import Row
from benchmarks.timing import Step, measure_seconds
from fused_peft.triton_kernels import launch

REPEATS = 3
_OPERATOR_COUNT = 30
_MAX_NAME_LENGTH = 80  # of a CUDA kernel, whose name includes its template arguments


def measure_device_time(case: Case, names: Collection[str], device: torch.device, dtype: torch.dtype) -> Row:
    """Each contender's device time, and that of each of our kernels beside its roofline."""
    row: Row = {}
    for name, step in speed.build_steps(case, names, device, dtype).items():
        times, kernels = _profile_step(step, device)
        row[name] = {"device ms": times.total()}
        for kernel, cost in kernels.items():
            row[f"{name}: {kernel}"] = {"device ms": times[kernel], **_add_roofline(cost, device, dtype)}
    if isinstance(case, Householder) and "ours" in row:  # the extension's kernels: x and y, then x, dy and dx
        megabytes = 5 * case.row_count * case.width * dtype.itemsize / 1e6
        row["ours"] |= _add_roofline({"MB": megabytes}, device, dtype)
    return row


def measure_operator_times(case: Case, names: Collection[str], device: torch.device, dtype: torch.dtype) -> Row:
    """Each contender's device time in total, by kernel, and by PyTorch operator and shapes, the slowest first."""
    row: Row = {}
    for name, step in speed.build_steps(case, names, device, dtype).items():
        times, kernels = _profile_step(step, device)
        row[name] = {"device ms": times.total()}
        for kernel, ms in times.most_common():
            cost = _add_roofline(kernels[kernel], device, dtype) if kernel in kernels else {}
            row[f"{name}: {kernel}"] = {"device ms": ms, **cost}
        is_gpu = device.type == "cuda"
        with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * is_gpu], record_shapes=True) as run:
            measure_seconds(step, device)
        operators = {
            f"{name}: {event.key} {[shape for shape in event.input_shapes if shape]}"[: 2 * _MAX_NAME_LENGTH]: {
                "device ms": (event.self_device_time_total if is_gpu else event.self_cpu_time_total) / 1e3,
                "launches": event.count,
            }
            for event in run.key_averages(group_by_input_shape=True)
            if event.key.startswith("aten::")
        }
        row |= sorted(operators.items(), key=lambda item: -item[1]["device ms"])[:_OPERATOR_COUNT]
    return row


def _add_roofline(cost: dict[str, float], device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """The roofline is the longer of the bytes at a large copy's rate and the FLOPs at a large product's."""
    return {
        "roofline ms": max(cost.get(unit, 0) / rate for unit, rate in _measure_rates(device, dtype).items()),
        **cost,
    }


def _profile_step(step: Step, device: torch.device) -> tuple[Counter[str], Row]:
    """One step's milliseconds by kernel, and each Triton kernel's costs. A CPU runs Triton's interpreter."""
    is_gpu, times = device.type == "cuda", Counter[str]()
    with contextlib.nullcontext() if is_gpu else fp.backend("triton"):
        measure_seconds(step, device)  # creates the bases and compiles
        activities = [ProfilerActivity.CUDA if is_gpu else ProfilerActivity.CPU]
        with profile(activities=activities) as profiler, record_kernel_costs() as kernels:
            measure_seconds(step, device, REPEATS)
    for event in profiler.events():
        if is_gpu and event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            times[event.name[:_MAX_NAME_LENGTH]] += event.time_range.elapsed_us() / 1e3 / REPEATS
        elif not is_gpu:
            times[event.name] += event.self_cpu_time_total / 1e3 / REPEATS
    if missing := [name for name in kernels if not times[name]]:
        raise RuntimeError(f"the profiler did not record {missing}; is CUPTI allowed on this machine?")
    return times, {name: {unit: total / REPEATS for unit, total in costs.items()} for name, costs in kernels.items()}


@contextlib.contextmanager
def record_kernel_costs() -> Iterator[dict[str, Counter[str]]]:
    """Sums the launches, bytes and FLOPs of each Triton kernel in the block."""
    kernels: dict[str, Any] = {}
    dispatch = launch.dispatch_kernel

    def record_launch(kernel: Any, grid: Any, device: torch.device, args: Any, constants: Any) -> None:
        cost = counting.describe_triton_launch(kernel, args, constants)
        costs = {"launches": 1, "MB": cost.moved_bytes / 1e6, "GFLOP": cost.flops / 1e9}
        kernels.setdefault(cost.name, Counter()).update(costs)
        with record_function(cost.name):  # for the profiler on a CPU
            dispatch(kernel, grid, device, args, constants)

    with mock.patch.object(launch, "dispatch_kernel", record_launch):
        yield kernels


@functools.cache
def _measure_rates(device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """The MB and GFLOP that this device processes per millisecond."""
    side = 8192 if device.type == "cuda" else 64
    a, b = torch.randn(2, side, side, device=device, dtype=dtype)
    large_tensor = a.repeat(4, 1)  # far larger than the L2 cache
    copy, product = (
        _profile_step(step, device)[0].total() for step in (large_tensor.neg, functools.partial(torch.mm, a, b))
    )
    return {"MB": 2 * large_tensor.nbytes / 1e6 / copy, "GFLOP": 2 * side**3 / 1e9 / product}
