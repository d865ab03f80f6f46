"""``make gpu``: the tests, the sanitizers and the benchmarks on a GPU, offline and within a time limit.

Every stage logs to the output directory as it runs and has its own timeout, so one that hangs or fails does not
affect the others. The stages that time nothing run concurrently, and compile the kernels for the later ones.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

_LOG_TAIL_LINES = 25  # printed for a stage that failed


class Stage(NamedTuple):
    name: str  # a stage named "<name>.warm-<label>" only compiles for the stage <name>, and is selected with it
    command: list[str]
    environment: tuple[tuple[str, str], ...] = ()
    allows_timeout: bool = False  # a benchmark's first rows are a result; an incomplete check is a failure


class Phase(NamedTuple):
    weight: float  # its fraction of the time limit; unused time goes to the later phases
    stages: list[Stage]  # run concurrently


def plan_phases(output_directory: Path, scratch_directory: Path, rehearse: bool) -> list[Phase]:
    python, device = [sys.executable, "-u", "-m"], "cpu" if rehearse else "cuda"
    check = [*python, "fused_peft", "check", "--device", device]
    worker_count = 0 if rehearse else min(12, os.cpu_count() or 1)
    tests = [*python, "pytest", "-m", "gpu", "-n", str(worker_count), "--dist", "loadgroup", "-q", "--tb=short"]
    tests += ["-p", "benchmarks.pytest_failures", "--no-summary", "--continue-on-collection-errors"]

    def make_benchmark(name: str, module: str, *arguments: str, directory: Path = output_directory) -> Stage:
        command = [*python, module, *arguments, "--device", device, "--output", str(directory)]
        if rehearse:
            return Stage(name, [*command, "--toy"], (("TRITON_INTERPRET", "1"),), allows_timeout=True)
        return Stage(name, command, (("TMPDIR", str(scratch_directory)),) * (name == "finetune"), allows_timeout=True)

    def make_suite(name: str, *arguments: str) -> Stage:
        precision = ["--precision", "fp32"] if rehearse else []  # many CPUs emulate half precision, slowly
        return make_benchmark(name, "benchmarks", name, *arguments, *precision)

    def make_warm_up(name: str, label: str, *arguments: str) -> Stage:
        arguments = "benchmarks", name, "--warm-up", *arguments
        stage = make_benchmark(f"{name}.warm-{label}", *arguments, directory=scratch_directory)
        # Inductor must not keep the tiles that it selects on a busy GPU.
        return stage._replace(environment=(("TORCHINDUCTOR_AUTOTUNE_LOCAL_CACHE", "0"),))

    def make_sanitizer(tool: str) -> Stage:
        command = check if rehearse else ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *check]
        # Without the caching allocator every tensor is a separate allocation, so an overrun is detected.
        return Stage(tool, command, (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"),))

    # One process for each set of kernel variants.
    variants = {"7b": "7B.*checkpointed$", "2b": "2B.*checkpointed$", "dropout": "dropout"}
    decoder_warm_ups = [
        make_warm_up("decoder", f"{contender}-{variant}", "--only", pattern, "--contenders", f"{contender}+liger")
        for contender in ("our-lora", "our-orflex", "unsloth-lora")
        for variant, pattern in variants.items()
    ]
    other_warm_ups = [
        *(make_warm_up(name, "ours", "--contenders", "ours", "Kronecker") for name in ("steps", "layers")),
        *(make_warm_up("compiled", name, "--contenders", f"{name} compiled") for name in ("paper", "LoRA", "ours")),
    ]
    finetune = ["--only", "command", *([] if rehearse else ["--epochs", "5"])]
    return [
        # The check comes first, since it builds the extension.
        Phase(7, [Stage("check", check), *decoder_warm_ups, *other_warm_ups]),
        Phase(9, [make_suite("decoder")]),
        Phase(12, [Stage("tests", tests), make_sanitizer("memcheck"), make_sanitizer("racecheck")]),
        Phase(3, [make_suite("profile")]),
        Phase(5, [make_suite("steps")]),
        Phase(6, [make_benchmark("tiles", "benchmarks.tile_sweep")]),
        Phase(3, [make_suite("device", *(["--only", "MLP|12,608|reflections"] if rehearse else []))]),
        Phase(3, [make_suite("layers", "graphed")]),
        Phase(3, [make_suite("compiled")]),
        Phase(3, [make_benchmark("finetune", "benchmarks.finetune", *finetune)]),
    ]


def run_stages(stages: list[Stage], timeout: float, output_directory: Path) -> Iterator[tuple[str, str]]:
    """Run the stages concurrently for at most ``timeout`` seconds, and yield each one's name and outcome."""
    deadline, running = time.monotonic() + timeout, []
    with contextlib.ExitStack() as cleanup:
        for stage in stages:
            if not shutil.which(stage.command[0]):
                yield stage.name, f"failed: {stage.command[0]} is not on PATH"
                continue
            environment = os.environ | {"HF_HUB_OFFLINE": "1"} | dict(stage.environment)
            log = cleanup.enter_context((output_directory / f"{stage.name}.log").open("w"))
            process = subprocess.Popen(stage.command, stdout=log, stderr=log, env=environment, start_new_session=True)
            cleanup.callback(_kill_process_group, process)
            running.append((stage, process))
        for stage, process in running:
            try:
                status = process.wait(max(0, deadline - time.monotonic()))
                yield stage.name, f"failed: exit status {status}" if status else "passed"
            except subprocess.TimeoutExpired:
                yield stage.name, "incomplete" if stage.allows_timeout else "failed: timeout"


def _kill_process_group(process: subprocess.Popen) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_phases(phases: list[Phase], timeout: float, output_directory: Path, device_name: str) -> dict[str, str]:
    start, outcomes = time.monotonic(), {}
    for index, (weight, stages) in enumerate(phases):
        phase_timeout = (start + timeout - time.monotonic()) * weight / sum(later.weight for later in phases[index:])
        for name, outcome in run_stages(stages, phase_timeout, output_directory):
            outcomes[name], log_path = outcome, output_directory / f"{name}.log"
            print(f"{time.monotonic() - start:4.0f} s  {name}: {outcome} (see {log_path})", flush=True)
            if outcome.startswith("failed") and log_path.exists():
                print(*log_path.read_text(errors="replace").splitlines()[-_LOG_TAIL_LINES:], sep="\n", flush=True)
            summary = {"device": device_name, "torch": torch.__version__, "stages": outcomes}
            (output_directory / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
    return outcomes


def select_stages(phases: list[Phase], names: list[str] | None, rehearse: bool) -> list[Phase]:
    """The phases with only the stages in ``names`` and their warm-ups. ``None`` selects all."""
    known_names = [stage.name for phase in phases for stage in phase.stages if "." not in stage.name]
    if unknown := set(names or ()) - set(known_names):
        raise ValueError(f"no stage is named {min(unknown)}; they are {', '.join(known_names)}")
    phases = [
        Phase(weight, [stage for stage in stages if stage.name.partition(".")[0] in (names or known_names)])
        for weight, stages in phases
    ]
    if rehearse:  # one stage at a time, since a CPU may have two cores; the interpreter compiles nothing
        return [Phase(weight, [stage]) for weight, stages in phases for stage in stages if "." not in stage.name]
    return [phase for phase in phases if phase.stages]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--output", default=Path("runs/gpu"), type=Path, help="the directory for logs and results")
    parser.add_argument("--seconds", default=460.0, type=float, help="the time limit for all stages together")
    parser.add_argument("--stages", nargs="+", help="run only these")
    parser.add_argument("--rehearse", action="store_true", help="run every stage at a tiny size on the CPU")
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("no CUDA GPU is visible; --rehearse runs the same stages on the CPU")
    with tempfile.TemporaryDirectory() as scratch_directory:
        phases = plan_phases(options.output, Path(scratch_directory), options.rehearse)
        try:
            phases = select_stages(phases, options.stages, options.rehearse)
        except ValueError as error:
            parser.error(str(error))
        options.output.mkdir(parents=True, exist_ok=True)
        device_name = "CPU rehearsal" if options.rehearse else torch.cuda.get_device_name()
        outcomes = run_phases(phases, options.seconds, options.output, device_name)
    return int(any(outcome.startswith("failed") for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
