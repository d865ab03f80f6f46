"""Forward plus backward beside the frozen model, the papers' formulas and other libraries' LoRA.

cost      a GPU's launches, bytes, peak memory and estimated device time, counted on any machine
decoder   whole decoder steps beside peft, Liger and Unsloth, timed on a GPU
profile   the device time of our decoder step, by kernel and by operator
steps     whole models, the gated MLP and generate, timed
layers    bare layers and the Householder product, timed
compiled  the first steps again, under torch.compile
graphed   the same in CUDA graphs
device    the device time of steps and layers, and each of our kernels beside its roofline
one-off   import, adapt, save and load, beside peft on a 7B model
"""

import argparse
import contextlib
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import cost, decoder, device, one_off, report, speed, timing
from benchmarks.cases import CONTENDERS, Case
from fused_peft.recipes.runtime import DTYPES, Runtime


class Suite(NamedTuple):
    measure: Callable[[Case, Collection[str], torch.device, torch.dtype], report.Row]
    contenders: Sequence[str]
    cpu_cases: Sequence[Case]
    gpu_cases: Sequence[Case]


SUITES = {
    "cost": Suite(cost.measure_counts, (*CONTENDERS, *decoder.CONTENDERS), cost.CASES, cost.CASES),
    "decoder": Suite(speed.measure_wall_time, decoder.CONTENDERS, (), decoder.STEPS),
    "profile": Suite(device.measure_operator_times, decoder.PROFILED_CONTENDERS, (), decoder.PROFILED_STEPS),
    "steps": Suite(speed.measure_wall_time, speed.EAGER, speed.CPU_STEPS, speed.GPU_STEPS),
    "layers": Suite(speed.measure_wall_time, speed.EAGER, speed.LAYERS, speed.GPU_LAYERS),
    "compiled": Suite(speed.measure_wall_time, ("ours", *speed.COMPILED), speed.CPU_STEPS[:1], speed.COMPILED_STEPS),
    "graphed": Suite(speed.measure_wall_time, ("ours", *speed.GRAPHED), (), speed.COMPILED_STEPS),
    "device": Suite(device.measure_device_time, speed.EAGER, (), speed.PROFILED),
}


def _iter_rows(name: str, runtime: Runtime, options: argparse.Namespace) -> Iterator[tuple[str, report.Row | None]]:
    """A case that raises has None for its row, and does not stop the others."""
    if name == "one-off":
        yield from one_off.measure_rows(runtime.device, runtime.dtype, options.toy)
        return
    suite = SUITES[name]
    measure = speed.warm_up if options.warm_up else suite.measure
    cases = suite.gpu_cases if runtime.device.type == "cuda" or options.toy else suite.cpu_cases
    for case in (case for case in cases if options.only.search(str(case))):
        label, case = (f"toy of {case}", case.make_toy()) if options.toy else (str(case), case)
        try:
            yield label, measure(case, options.contenders or suite.contenders, runtime.device, runtime.dtype)
        except Exception:
            traceback.print_exc()
            yield label, None


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    contenders = sorted({name for suite in SUITES.values() for name in suite.contenders})
    parser.add_argument("suite", choices=[*SUITES, "one-off"], nargs="+")
    parser.add_argument("--device", help="by default a GPU, if there is one")
    parser.add_argument("--precision", choices=DTYPES, help="by default the fastest that the device has")
    parser.add_argument("--only", default="", type=re.compile, help="a regular expression that selects cases by name")
    parser.add_argument("--contenders", nargs="+", choices=contenders, metavar="NAME")
    parser.add_argument("--toy", action="store_true", help="run tiny models, to try the code")
    parser.add_argument("--warm-up", action="store_true", help="run each case once to compile it, and measure nothing")
    parser.add_argument("--output", default=Path("runs/benchmarks"), type=Path, help="the directory for the JSON")
    return parser


def main(arguments: list[str] | None = None) -> int:
    parser = _make_parser()
    options = parser.parse_args(arguments)
    options.output.mkdir(parents=True, exist_ok=True)
    runtime = Runtime.detect(options.device, options.precision)
    if runtime.device.type != "cuda" and not options.toy:
        for suite in (name for name in options.suite if name in SUITES and not SUITES[name].cpu_cases):
            parser.error(f"{suite} needs a CUDA GPU")
    has_failure = False
    for suite in options.suite:
        machine = report.describe_machine(runtime.device) | {"precision": runtime.precision}
        if suite == "cost":
            machine |= {"hardware": "none: counted for a GPU, not timed", "precision": "bf16"}
        rows: dict[str, report.Row] = {}
        label = None
        with torch.compiler.set_stance(force_backend="aot_eager") if options.toy else contextlib.nullcontext():
            for label, row in _iter_rows(suite, runtime, options):
                failed = row is None or not all(row.values())  # a contender that raised has no metrics
                has_failure |= failed
                print(f"{suite}: {label}{' FAILED' * failed}", file=sys.stderr, flush=True)
                if row := {name: metrics for name, metrics in (row or {}).items() if metrics}:
                    rows[label] = {name: {key: round(value, 4) for key, value in row[name].items()} for name in row}
                    report.save_results(options.output / f"{suite}.json", machine, rows)  # the run may be interrupted
        if label is None:
            parser.error(f"--only {options.only.pattern!r} matches no case of {suite}")
        print(f"## {suite} ({machine['hardware']}, {machine['precision']})\n\n{report.format_tables(rows)}\n")
    return int(has_failure)


if __name__ == "__main__":
    timing.disable_malloc_trimming()
    sys.exit(main())
