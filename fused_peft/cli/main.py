"""The `fused-peft` command. It imports timm and transformers only when a command needs them."""

import argparse
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fused_peft.cli import convert
from fused_peft.recipes import settings
from fused_peft.recipes.settings import Settings

if TYPE_CHECKING:
    from fused_peft.recipes.commands import FinishedRun
    from fused_peft.recipes.data import DataSource
    from fused_peft.recipes.runtime import Runtime

RECIPE_MODULES = {"PIL", "matplotlib", "num2words", "pyarrow", "sklearn", "timm", "torchvision", "tqdm", "transformers"}
ADAPTER_OPTIONS = ("rank", "alpha", "basis", "basis_scale", "reflections", "target_modules", "exclude_modules")
EXPECTED_ERRORS = ValueError, OSError, FloatingPointError, ModuleNotFoundError
# Patterns for an error's class names and message. The classes belong to optional libraries, and safetensors reports
# an errno only as text.
REMEDIES = {
    "No space left on|File too large|quota exceeded": "Free some disk space, and run the command again",
    r"httpx2?\.TransportError": "The download from the Hub failed; check the connection, and run the command again",
    r"\.SafetensorError": "A weights file is damaged or incomplete; download or copy it again",
    r"\.OutOfMemoryError": "Use a smaller --batch-size or --image-size",
}
SETTINGS_HELP = {
    "model": (str, "a timm name, a Hub id or a directory"),
    "epochs": (int, "passes over the training data"),
    "lr": (float, "AdamW's peak learning rate"),
    "batch_size": (int, "examples per step, summed over all processes"),
    "weight_decay": (float, "AdamW's weight decay"),
    "warmup": (float, "fraction of the steps before the cosine decay"),
    "image_size": (int, "in pixels"),
    "seed": (int, "for the bases, the initialization and the data order"),
}


def main(argv: Sequence[str] | None = None) -> int:
    args = _build_parser().parse_args(argv)
    return report_errors(lambda: args.run(args), args.traceback)


def report_errors(command: Callable[[], int | None], traceback: bool = False) -> int:
    """Run `command` with logging to stderr, and return its exit status. An expected error is printed as one line."""
    log, handler = logging.getLogger("fused_peft"), logging.StreamHandler()
    if os.environ.get("RANK", "0") == "0":
        log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        return command() or 0
    except KeyboardInterrupt:
        print("\nInterrupted. A training run continues from its checkpoint if you run it again.", file=sys.stderr)
        return 130
    except Exception as error:
        if traceback or not (isinstance(error, EXPECTED_ERRORS) or _find_remedy(error)):
            raise
        _print_error(error)
        return 1
    finally:
        log.removeHandler(handler)


def _print_error(error: Exception) -> None:
    message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
    message = f"{message.rstrip('. ')}. {remedy}" if (remedy := _find_remedy(error)) else message
    print("error:", " ".join(message.split("\n")), file=sys.stderr)


def _find_remedy(error: Exception) -> str | None:
    if isinstance(error, ModuleNotFoundError) and (error.name or "").split(".")[0] in RECIPE_MODULES:
        return 'In the fused-peft directory, run: pip install ".[recipes]"'
    text = " ".join([*(f"{cls.__module__}.{cls.__name__}" for cls in type(error).__mro__), str(error)])
    return next((remedy for pattern, remedy in REMEDIES.items() if re.search(pattern, text)), None)


def _run_finetune(args: argparse.Namespace) -> None:
    from fused_peft.recipes import commands, data, reports

    run_settings = build_settings(args, args.defaults if args.data else args.digits_defaults)
    if Path(run_settings.model).is_dir():  # the adapter must find its base from any working directory
        run_settings = replace(run_settings, model=str(Path(run_settings.model).resolve()))
    options = _get_explicit_options(args, ADAPTER_OPTIONS)
    if options.get("basis") == "none":
        options["basis"] = None
    if args.method != settings.DEFAULT_METHODS[args.recipe]:  # checkpoints of version 0.2.0 have no method
        options["method"] = args.method
    runtime = _build_runtime(args)
    splits = data.read_splits(args.recipe, _build_data_source(args))
    scores = commands.finetune(
        args.recipe, splits, run_settings, options, args.output, runtime, args.overwrite, args.checkpoint_every
    )
    if scores:
        print(f"Test accuracy after the last epoch: {reports.compute_accuracy(scores):.2%} on {len(scores)} examples")


def _run_evaluate(args: argparse.Namespace) -> None:
    from fused_peft.recipes import reports

    run = _open_run(args)
    scores = run.score_examples(run.read_test_examples(_build_data_source(args), args.include_trained))
    print(f"Accuracy: {reports.compute_accuracy(scores):.2%} on {len(scores)} examples")


def _run_predict(args: argparse.Namespace) -> int:
    exit_status = 0
    for prediction in _open_run(args).classify_images(args.images):
        if isinstance(prediction, Exception):
            _print_error(prediction)
            exit_status = 1
        else:
            print(json.dumps(prediction))
    return exit_status


def _run_ask(args: argparse.Namespace) -> None:
    print(_open_run(args).answer_question(args.image, args.question, args.max_tokens))


def _run_check(args: argparse.Namespace) -> int:
    from fused_peft.cli.check import run_checks

    return 0 if run_checks(args.device) else 1


def _open_run(args: argparse.Namespace) -> "FinishedRun":
    from fused_peft.recipes.commands import FinishedRun

    return FinishedRun(args.adapter, _build_runtime(args), args.model)


def _build_runtime(args: argparse.Namespace) -> "Runtime":
    from fused_peft.recipes.runtime import Runtime

    return Runtime.detect(**_get_explicit_options(args, Runtime))


def _build_data_source(args: argparse.Namespace) -> "DataSource":
    from fused_peft.recipes.data import DataSource

    return DataSource(**_get_explicit_options(args, DataSource))


def _get_explicit_options(args: argparse.Namespace, options: Any) -> dict[str, Any]:
    """Return the arguments that the user passed, among `options`: a tuple of names, or a dataclass."""
    names = options if isinstance(options, tuple) else [field.name for field in fields(options)]
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def build_settings(args: argparse.Namespace, defaults: Settings) -> Settings:
    return replace(defaults, **_get_explicit_options(args, Settings))


def add_settings_options(
    parser: argparse.ArgumentParser, defaults: Settings, digits_defaults: Settings, skip: Sequence[str] = ()
) -> Any:
    """Add an option for each `Settings` field that both recipes use, except `skip`. Returns the argument group."""
    group = parser.add_argument_group("training")
    for name, (value_type, help_text) in SETTINGS_HELP.items():
        value, digits_value = getattr(defaults, name), getattr(digits_defaults, name)
        default = "the model's own" if value is None else str(value)
        default += "" if digits_value == value else f"; {digits_value} on the digits"
        if name not in skip:
            group.add_argument(f"--{name.replace('_', '-')}", type=value_type, help=f"{help_text} (default: {default})")
    return group


def add_device_options(parser: argparse.ArgumentParser, precision: bool = True) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    if precision:
        parser.add_argument("--precision", choices=["bf16", "fp16", "fp32"], help="default: the device's fastest")


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def _add_data_options(parser: argparse.ArgumentParser, formats: str, has_labels: bool = True) -> Any:
    group = parser.add_argument_group("data")
    group.add_argument("--data", type=Path, help=f"{formats} (default: the digits)")
    group.add_argument("--image-folder", type=Path, help="root of listed image paths (default: the file's directory)")
    if has_labels:
        group.add_argument("--label-column", metavar="NAME", help="the column of class names in a CSV or Parquet file")
    return group


def _add_training_options(parser: argparse.ArgumentParser, recipe: str, formats: str) -> tuple[Any, Any]:
    """Add the options that both recipes take. Returns the training and adapter argument groups."""
    defaults, digits_defaults = settings.DEFAULTS[recipe]
    parser.set_defaults(recipe=recipe, defaults=defaults, digits_defaults=digits_defaults)
    data = _add_data_options(parser, formats, has_labels=recipe == "classify")
    data.add_argument("--test-data", type=Path, help="in the same formats (default: --data's test split, or a fifth)")
    parser.add_argument("--output", type=Path, required=True, help="a directory; an unfinished run in it is resumed")
    parser.add_argument("--overwrite", action="store_true", help="replace another run in that directory")
    interval_help = f"default: every {settings.CHECKPOINT_SECONDS} seconds"
    parser.add_argument("--checkpoint-every", type=parse_positive_int, metavar="STEPS", help=interval_help)
    parser.add_argument("--fsdp", action="store_true", help="under a launcher, shard with FSDP2 instead of DDP")
    training = add_settings_options(parser, defaults, digits_defaults)
    adapter = parser.add_argument_group("adapter", "The defaults are the paper's main setting, or rank 8 for LoRA.")
    method = settings.DEFAULT_METHODS[recipe]
    adapter.add_argument("--method", choices=[method, "lora"], default=method, help=f"default: {method}")
    adapter.add_argument("--rank", type=int, help="rank of the low-rank update")
    adapter.add_argument("--alpha", type=float, help="the low-rank update is scaled by alpha / rank")
    adapter.add_argument("--reflections", type=int, help="length of the Householder chain")
    adapter.add_argument("--target-modules", nargs="+", metavar="NAME", help="layers to adapt, by name or role")
    adapter.add_argument("--exclude-modules", nargs="+", metavar="NAME", help="layers to exclude from the targets")
    return training, adapter


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fused-peft", description="Fine-tune with fused SRSA, ORFLEX and LoRA layers."
    )
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    def add_command(name: str, run: Callable[..., int | None], help_text: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=help_text, description=help_text)
        subparser.set_defaults(run=run)
        subparser.add_argument("--traceback", action="store_true", help="print an error's traceback")
        add_device_options(subparser, precision=run is not _run_check)
        if run in (_run_finetune, _run_evaluate, _run_predict):
            subparser.add_argument("--workers", type=int, help="processes that load images (default: 0 on a CPU)")
        if run in (_run_evaluate, _run_predict, _run_ask):
            subparser.add_argument("adapter", type=Path, help="a finished run's directory, or an export of it")
            subparser.add_argument("--model", help="the base model's current location, if it has moved")
        return subparser

    finetune = add_command(
        "finetune", _run_finetune, "train a vision transformer to classify images, with SRSA or LoRA"
    )
    finetune.add_argument("--compile", action="store_true", help="compile the step, and replay it as CUDA graphs")
    finetune.add_argument("--cache-gb", type=float, help=f"memory for decoded images (default: {settings.CACHE_GB:g})")
    training, adapter = _add_training_options(finetune, "classify", "class directories, CSV, Parquet or a VTAB-1k task")
    training.add_argument("--dropout", type=float, help="on the residual branches (default: 0)")
    training.add_argument("--augment", action="store_true", help="random crop and flip, not plain resizing")
    adapter.add_argument("--basis", choices=["orthonormal", "kaiming", "kronecker", "none"], help="SRSA's frozen basis")

    vqa = add_command("finetune-vqa", _run_finetune, "train a vision-language model on questions, with ORFLEX or LoRA")
    _, adapter = _add_training_options(vqa, "vqa", "questions and answers in JSON or Parquet, or LLaVA's conversations")
    vqa.add_argument("--no-liger", dest="liger", action="store_false", help="do not use Liger's kernels on a GPU")
    adapter.add_argument("--basis-scale", type=int, help="basis columns per unit of rank")

    evaluate = add_command("evaluate", _run_evaluate, "measure a saved adapter's accuracy")
    _add_data_options(evaluate, "as for the command that trained it")
    evaluate.add_argument("--include-trained", action="store_true", help="also score the images that it trained on")

    predict = add_command("predict", _run_predict, "classify images with a saved adapter; prints JSON Lines")
    predict.add_argument("images", type=Path, nargs="+", help="image files, or directories of them")

    ask = add_command("ask", _run_ask, "answer a question about an image with a saved adapter")
    ask.add_argument("image", type=Path)
    ask.add_argument("question")
    ask.add_argument("--max-tokens", type=parse_positive_int, default=128, help="maximum answer length (default: 128)")

    convert.add_commands(commands)
    add_command("check", _run_check, "show which backend runs here, and verify it against the reference")
    return parser
