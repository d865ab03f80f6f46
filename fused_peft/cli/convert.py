"""The commands `fused-peft export` and `fused-peft import`."""

import argparse
import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import fused_peft as fp
from fused_peft.compat.transformers import is_transformers_model
from fused_peft.integrations.merged_model import save_merged_model
from fused_peft.integrations.processor_files import copy_processor_files
from fused_peft.models.state.base_model import describe_base_model
from fused_peft.recipes import export as recipe_export


def add_commands(subparsers: Any) -> None:
    """Add ``export`` and ``import`` to the result of ``add_subparsers``."""

    def add_command(name: str, run: Any, description: str, source_help: str) -> argparse.ArgumentParser:
        parser = subparsers.add_parser(name, help=description, description=description)
        parser.set_defaults(run=run)
        parser.add_argument("adapter", help=f"{source_help}, or its id on the Hugging Face Hub")
        parser.add_argument("output", type=Path, help="a new or empty directory")
        parser.add_argument("--model", help="the directory or name of the base model, if it has moved")
        parser.add_argument("--traceback", action="store_true", help="show the traceback of an error")
        return parser

    description = "write an SRSA or LoRA adapter in peft's format, or as a merged model"
    formats = add_command(
        "export", _export_adapter, description, "an adapter's directory"
    ).add_mutually_exclusive_group()
    formats.add_argument("--rank", type=int, help="keep the nearest LoRA of this rank (default: the exact one)")
    formats.add_argument("--merged", action="store_true", help="write the base model with the adapter added to it")
    add_command("import", _import_adapter, "convert peft's LoRA to an adapter file", "peft's directory")


def _export_adapter(args: argparse.Namespace) -> None:
    with _create_output(args.output) as directory:
        model, metadata = _load_model(args)
        _copy_companion_files(args, model, metadata, directory)
        if args.merged:
            model = fp.merge(model)
            if metadata.get("recipe") == "classify":
                model = recipe_export.fix_position_embeddings(model, metadata)
            save_merged_model(model, directory, metadata)
            message = f"Wrote the merged model to {args.output}"
        else:
            error = fp.export_lora(model, directory, args.rank)
            message = f"Wrote a LoRA to {args.output}. The relative error of its weight updates is {error:.2%}"
    print(message)


def _import_adapter(args: argparse.Namespace) -> None:
    with _create_output(args.output) as directory:
        model, metadata = _load_model(args)
        _copy_companion_files(args, model, metadata, directory)
        fp.save_adapter(model, directory)
    print(f"Wrote the adapter to {args.output}")


@contextlib.contextmanager
def _create_output(output_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory whose files move to ``output_directory``, so a failure leaves no partial model."""
    if output_directory.exists() and any(output_directory.iterdir()):
        raise ValueError(f"{output_directory} is not empty; choose another directory")
    is_new = not output_directory.exists()
    output_directory.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=output_directory, prefix=".saving-") as directory:
            yield Path(directory)
            for path in list(Path(directory).iterdir()):
                path.rename(output_directory / path.name)
    finally:
        if is_new and not any(output_directory.iterdir()):
            output_directory.rmdir()


def _load_model(args: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    model, metadata = fp.from_pretrained(args.adapter, base=args.model), fp.read_metadata(args.adapter)
    # A classifier trains on fp32 weights whatever the checkpoint's dtype, and half precision would round its update.
    if metadata.get("recipe") == "classify" and getattr(model, "dtype", torch.float32) != torch.float32:
        model = fp.from_pretrained(args.adapter, base=args.model, dtype=torch.float32)
    return model, metadata


def _copy_companion_files(args: argparse.Namespace, model: Any, metadata: dict[str, Any], directory: Path) -> None:
    """Write what predictions depend on besides the weights: the tokenizer, and a recipe's preprocessing."""
    if is_transformers_model(model):
        copy_processor_files(args.adapter, describe_base_model(model) or {}, directory)
    if metadata.get("recipe") in ("classify", "vqa"):
        from fused_peft.recipes.run import TRAINED_KEYS_FILE

        recipe_export.store_preprocessing(model, metadata, directory)
        if (path := Path(args.adapter, TRAINED_KEYS_FILE)).is_file():  # with it, evaluate omits the training images
            shutil.copyfile(path, directory / path.name)
