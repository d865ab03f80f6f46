"""Times the neighbours of every entry of the tile table that this GPU uses, and prints the entries to replace.

All candidates are first compiled on every CPU core. A candidate is rejected if its code has a defect, such as a
register spill, or if it changes the workload's results.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import re
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks import report
from benchmarks.offline_compile import ARCHITECTURES, Launch, OfflineDriver, compile_launch, record_launches
from benchmarks.tile_workloads import WORKLOADS, Workload, emulate_gpu
from fused_peft import verify
from fused_peft.triton_kernels import launch, tile_configs
from fused_peft.triton_kernels.tile_configs import TileConfig, TileKey, override_tile_config

# Results of different tiles differ by rounding only: a few units in the last place of bf16.
MAX_RELATIVE_DIFFERENCE = 0.02
# A smaller gain is within the noise of the measurement.
MIN_SPEEDUP = 1.03
REPEAT_COUNT = 10


class Candidate(NamedTuple):
    config: TileConfig
    launches: list[Launch]  # on meta tensors: those of the kernels that the entry configures


class Sweep(NamedTuple):
    key: TileKey
    workload: Workload
    candidates: list[Candidate]  # the current entry first


def list_neighbors(config: TileConfig) -> Iterator[TileConfig]:
    """Yield the configurations that differ from ``config`` in one field."""
    for field in ("block_m", "block_n", "block_k"):
        for size in (getattr(config, field) // 2, getattr(config, field) * 2):
            neighbor = config._replace(**{field: size})
            # Above 128 accumulators per thread a tile spills, and takes long to compile.
            if size >= 16 and neighbor.block_m * neighbor.block_n <= 128 * 32 * config.num_warps:
                yield neighbor
    yield config._replace(num_warps=4 if config.num_warps == 8 else 8)
    yield config._replace(num_stages=config.num_stages + (1 if config.num_stages < 4 else -1))


def plan_sweeps(workloads: list[Workload], pattern: str) -> list[Sweep]:
    """Pair each entry that matches ``pattern`` with the first workload that uses it, and trace its candidates."""
    sweeps: dict[TileKey, Sweep] = {}
    for workload in workloads:
        keys, current_launches = workload.trace_step()
        for key in keys:
            if key in sweeps or not re.search(pattern, " ".join(key)):
                continue
            traces = {tile_configs.TILE_CONFIGS[key]: current_launches}
            for config in list_neighbors(tile_configs.TILE_CONFIGS[key]):
                with override_tile_config(key, config):
                    traces[config] = workload.trace_step()[1]
            # Every neighbour's launches are compared with the current ones, so the entry's kernels need no list.
            changed = {
                new.kernel.fn
                for launches in traces.values()
                for old, new in zip(current_launches, launches, strict=False)
                if old.constants != new.constants
            }
            candidates = [Candidate(c, [x for x in trace if x.kernel.fn in changed]) for c, trace in traces.items()]
            sweeps[key] = Sweep(key, workload, candidates)
    return list(sweeps.values())


# The forked workers inherit this list, because Triton kernels and meta tensors cannot be pickled.
_candidates_to_compile: list[Candidate] = []


def _compile_candidate(index: int, capability: int) -> list[str]:
    import triton

    triton.runtime.driver.set_active(OfflineDriver(capability))
    limit = ARCHITECTURES.get(capability, ARCHITECTURES[89]).shared_memory_bytes
    try:
        return [d for x in _candidates_to_compile[index].launches for d in compile_launch(x).find_defects(limit)]
    except (triton.TritonError, RuntimeError) as error:
        return [f"does not compile: {str(error).strip().splitlines()[-1]}"]


def compile_candidates(sweeps: list[Sweep], capability: int) -> dict[tuple[TileKey, TileConfig], list[str]]:
    """Fill Triton's disk cache in parallel, and return each candidate's defects."""
    _candidates_to_compile[:] = [candidate for sweep in sweeps for candidate in sweep.candidates]
    count, keys = len(_candidates_to_compile), [(sweep.key, c.config) for sweep in sweeps for c in sweep.candidates]
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("fork")) as pool:
        return dict(zip(keys, pool.map(_compile_candidate, range(count), [capability] * count), strict=True))


def time_launches(launches: list[Launch], device: torch.device) -> float:
    """Return the microseconds of one run of ``launches``. On a GPU, a CUDA graph excludes the host's time."""
    if device.type != "cuda":
        start = time.perf_counter()
        for recorded in launches:
            launch.dispatch_kernel(*recorded)
        return 1e6 * (time.perf_counter() - start)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for recorded in launches * REPEAT_COUNT:
            launch.dispatch_kernel(*recorded)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return min(start.elapsed_time(end) for start, end in itertools.pairwise(events)) * 1e3 / REPEAT_COUNT


def _match_results(results: dict[str, Tensor], expected: dict[str, Tensor]) -> bool:
    return all(
        (results[name].float() - tensor.float()).norm() <= MAX_RELATIVE_DIFFERENCE * tensor.float().norm()
        for name, tensor in expected.items()
    )


def run_sweep(sweep: Sweep, defects: dict[Any, list[str]], device: torch.device) -> dict[TileConfig, float | str]:
    """Return each candidate's microseconds, or the reason for its rejection."""
    outcomes: dict[TileConfig, float | str] = {}
    kernels = {recorded.kernel.fn for recorded in sweep.candidates[0].launches}
    with sweep.workload.prepare_step(device) as step:
        expected = verify.compute_outputs_and_gradients(*step)
        for index, (config, _) in enumerate(sweep.candidates):
            if index and defects.get((sweep.key, config)):
                outcomes[config] = "; ".join(defects[sweep.key, config])
                continue
            with override_tile_config(sweep.key, config), record_launches() as launches:
                results = verify.compute_outputs_and_gradients(*step)
            if _match_results(results, expected):
                outcomes[config] = round(time_launches([x for x in launches if x.kernel.fn in kernels], device), 2)
            else:
                outcomes[config] = "changes the results"
    return outcomes


def format_config(config: TileConfig) -> str:
    return f"TileConfig({', '.join(map(str, config[:5]))}{', use_max_registers=True' * config.use_max_registers})"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.tile_sweep", description=__doc__)
    parser.add_argument("--output", default=Path("runs/tile-sweep"), type=Path, help="the directory of tiles.json")
    parser.add_argument("--device", default="cuda", type=torch.device)
    parser.add_argument("--only", default="", help="a regular expression for '<kernel> <variant> <generation>'")
    parser.add_argument("--compile-only", action="store_true", help="fill Triton's cache, and time nothing")
    parser.add_argument("--toy", action="store_true", help="one small workload, for TRITON_INTERPRET=1 on a CPU")
    options = parser.parse_args(arguments)
    device, properties = options.device, tile_configs.get_gpu_properties(options.device)
    workloads = [WORKLOADS[0]._replace(width=32, token_count=8)] if options.toy else WORKLOADS
    with emulate_gpu(properties):
        sweeps = plan_sweeps(workloads, options.only)
    defects = {}
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        defects = compile_candidates(sweeps, 10 * major + minor)
    if options.compile_only:
        return 0
    options.output.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"machine": report.describe_machine(device), "microseconds": {}}
    for sweep in sweeps:
        outcomes = run_sweep(sweep, defects, device)
        row = {format_config(config): outcome for config, outcome in outcomes.items()}
        results["microseconds"][f"{' '.join(sweep.key)}: {sweep.workload.label}"] = row
        (options.output / "tiles.json").write_text(json.dumps(results, indent=1) + "\n")
        times = {config: outcome for config, outcome in outcomes.items() if isinstance(outcome, float)}
        current, best = times[sweep.candidates[0].config], min(times, key=times.__getitem__)
        key = json.dumps([*sweep.key[:2], properties.generation])[1:-1]
        if current > MIN_SPEEDUP * times[best]:
            print(f"({key}): {format_config(best)},  # {current} -> {times[best]} µs", flush=True)
        else:
            print(f"# ({key}) is unchanged: {current} µs", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
