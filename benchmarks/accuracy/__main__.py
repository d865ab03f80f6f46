"""Accuracy of SRSA and ORFLEX beside peft's methods. Every command resumes from its --results file."""

import argparse
import importlib.metadata
import platform
import sys
from dataclasses import asdict, replace
from pathlib import Path

import torch

from benchmarks.accuracy import compare, datasets, report
from benchmarks.accuracy.methods import CLASSIFIER_METHODS, DEFAULT_METHODS
from benchmarks.accuracy.results import Record, Results
from benchmarks.timing import disable_malloc_trimming
from fused_peft.cli.main import (
    add_device_options,
    add_settings_options,
    build_settings,
    parse_positive_int,
    report_errors,
)
from fused_peft.recipes import data
from fused_peft.recipes.examples import hash_examples
from fused_peft.recipes.runtime import Runtime
from fused_peft.recipes.settings import CLASSIFY, VQA, VQA_DIGITS


def _describe_setup(args: argparse.Namespace, settings: Record, runtime: Runtime) -> Record:
    sizes = {"train_size": args.train_size, "test_size": args.test_size}
    return {"settings": settings, **sizes, "precision": runtime.precision}


def _describe_machine(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.get_num_threads()} {platform.machine()} thread(s)"


def _get_versions(*packages: str) -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in packages}


def _run_compare(args: argparse.Namespace) -> None:
    runtime, settings = Runtime.detect(args.device, args.precision), build_settings(args, CLASSIFY)
    shared_settings = {name: value for name, value in asdict(settings).items() if name not in ("lr", "seed")}
    results = Results(args.results, _describe_setup(args, shared_settings, runtime))
    results.update_content(machine=_describe_machine(runtime.device), versions=_get_versions("torch", "timm", "peft"))
    job_runtime = runtime if args.jobs == 1 else replace(runtime, workers=0)
    experiments = {
        name: compare.Experiment(directory, args.train_size, args.test_size, settings, job_runtime)
        for name, directory in compare.find_datasets(args.data)
    }
    compare.compare_methods(results, experiments, args.methods, args.lrs, args.seeds, args.jobs)
    _run_time(args)


def _run_time(args: argparse.Namespace) -> None:
    results = Results(args.results)
    if args.seconds:
        runtime = Runtime.detect(args.device, results.setup["precision"])
        milliseconds = compare.time_steps(results, runtime, args.seconds)
        machine = _describe_machine(runtime.device)
        results.update_content(step_time={"machine": machine, "torch": torch.__version__, "milliseconds": milliseconds})
    _run_report(args)


def _run_report(args: argparse.Namespace) -> None:
    content, plot_path = Results(args.results).read_content(), args.plot or args.results.with_suffix(".png")
    print(report.format_table(report.compute_scores(content)))
    report.plot_scores(content, plot_path)
    if args.page:
        report.update_page(content, args.page, plot_path)


def _run_vqa(args: argparse.Namespace) -> None:
    from benchmarks.accuracy import vqa  # transformers' models are slow to import

    runtime = Runtime.detect(args.device, args.precision)
    settings = asdict(build_settings(args, VQA if args.data else VQA_DIGITS))
    splits = compare.sample_splits(data.read_splits("vqa", data.DataSource(args.data)), args.train_size, args.test_size)
    setup = {"adapter": {"rank": args.rank}, "fingerprint": hash_examples(splits.train + splits.test).fingerprint}
    results = Results(args.results, _describe_setup(args, settings, runtime) | setup)
    vqa.compare_methods(results, splits, runtime)
    rows = [[r["label"], f"{r['adapter_parameters']:,}", f"{100 * r['accuracy']:.1f}"] for r in results.find_runs()]
    print(report.format_markdown([["Model", "Adapter parameters", "Accuracy"], *rows]))


def _run_families(args: argparse.Namespace) -> int:
    from benchmarks.accuracy import families

    runtime = Runtime.detect(args.device, args.precision or "fp32")
    versions = _get_versions("torch", "timm", "transformers")
    results = Results(args.results, families.SETUP | {"precision": runtime.precision, "versions": versions})
    counts = families.check_families(results, args.only, runtime)
    print(dict(counts))
    return int(counts["does not learn"] > 0)


def _run_dataset_writer(args: argparse.Namespace) -> None:
    if args.directory.exists() and any(args.directory.iterdir()):
        raise ValueError(f"{args.directory} is not empty")
    args.write_dataset(args.source, args.directory, args.train_size, args.test_size)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    comparison = commands.add_parser("compare", help="compare the methods on image directories or VTAB-1k")
    timing = commands.add_parser("time", help="time a training step of each stored method, and redraw the plot")
    reporting = commands.add_parser("report", help="print the table and draw the plot of a comparison")
    vqa = commands.add_parser("vqa", help="compare ORFLEX with LoRA on a vision-language model")
    families = commands.add_parser("families", help="check that `finetune` learns on each model family")

    runners = _run_compare, _run_time, _run_report, _run_vqa, _run_families
    for command, run in zip((comparison, timing, reporting, vqa, families), runners, strict=True):
        command.set_defaults(run=run)
        command.add_argument("--results", type=Path, required=True, help="a JSON file")
        if command is not reporting:
            add_device_options(command, precision=command is not timing)
    for command in (comparison, timing, reporting):
        command.add_argument("--plot", type=Path, help="default: beside the results")
        command.add_argument("--page", type=Path, help="a Markdown file whose marked results section is replaced")
    for command in (comparison, timing):
        command.add_argument("--seconds", type=float, default=25, help="time budget for step timing; 0 skips it")
    for command in (comparison, vqa):
        command.add_argument("--train-size", type=parse_positive_int, help="the maximum number of training examples")
        command.add_argument("--test-size", type=parse_positive_int, help="the maximum number of test examples")

    comparison.add_argument("--data", nargs="+", required=True, help="directories, or the word digits")
    comparison.add_argument("--methods", nargs="+", choices=list(CLASSIFIER_METHODS), default=DEFAULT_METHODS)
    comparison.add_argument("--lrs", nargs="+", type=float, default=[1e-3, 3e-3, 1e-2, 3e-2], help="the search grid")
    comparison.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    comparison.add_argument("--jobs", type=parse_positive_int, default=1, help="concurrent runs on the device")
    add_settings_options(comparison, CLASSIFY, CLASSIFY, skip=("lr", "seed"))

    vqa.add_argument("--data", type=Path, help="as for finetune-vqa (default: the digits)")
    vqa.add_argument("--rank", type=parse_positive_int, default=32, help="ORFLEX's rank, which determines LoRA's")
    add_settings_options(vqa, VQA, VQA_DIGITS)

    families.add_argument("--only", default="", help="a regular expression for 'library/member'")

    for name, write_dataset, source in (
        ("fashion-mnist", datasets.write_fashion_mnist, datasets.FASHION_MNIST_SOURCE),
        ("clip-art", datasets.write_clip_art, datasets.CLIP_ART_SOURCE),
    ):
        writer = commands.add_parser(name, help="write this data set as class directories")
        writer.set_defaults(run=_run_dataset_writer, write_dataset=write_dataset)
        writer.add_argument("directory", type=Path)
        writer.add_argument("--source", type=Path, default=source, help=f"the original files (default: {source})")
        writer.add_argument("--train-size", type=parse_positive_int, default=1000)
        writer.add_argument("--test-size", type=parse_positive_int, help="default: all")
    return parser


def main(argv: list[str] | None = None) -> int:
    args = _build_parser().parse_args(argv)
    return report_errors(lambda: args.run(args))


if __name__ == "__main__":
    disable_malloc_trimming()
    sys.exit(main())
