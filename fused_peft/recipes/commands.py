"""The recipe commands. Both recipes run the same sequence: read, adapt, train, save, test."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch
from torch import nn

import fused_peft as fp
from fused_peft.integrations import sources
from fused_peft.recipes import data, liger, reports, run
from fused_peft.recipes.examples import Example, Splits, hash_examples
from fused_peft.recipes.readers.files import filter_images, find_files
from fused_peft.recipes.run import RunDescription, RunDirectory
from fused_peft.recipes.runtime import Runtime, get_rank_and_world_size
from fused_peft.recipes.settings import DEFAULT_METHODS, Settings
from fused_peft.recipes.training import Trainer

log = logging.getLogger(__name__)

CONFIG_CLASSES: dict[str, Any] = {"srsa": fp.SRSAConfig, "orflex": fp.ORFLEXConfig, "lora": fp.LoRAConfig}


def finetune(
    recipe: str,
    splits: Splits,
    settings: Settings,
    adapter_options: dict[str, Any],
    output_directory: Path,
    runtime: Runtime,
    overwrite: bool = False,
    checkpoint_every: int | None = None,
) -> reports.ExampleScores | None:
    """Train an adapter, save it, and test the saved file.

    Args:
        recipe: "classify" or "vqa".
        splits: The training and test examples.
        settings: The base model and the optimizer's settings.
        adapter_options: Keyword arguments for the adapter config, and "method" if it is not the recipe's default.
        output_directory: Receives the adapter and the reports. A checkpoint in it is resumed.
        runtime: The device and precision.
        overwrite: Replace a finished run, or a checkpoint that cannot be resumed.
        checkpoint_every: The checkpoint interval in steps. None checkpoints by elapsed time.

    Returns:
        The test scores on rank 0, and None on other ranks.

    Raises:
        ValueError: An option or an example is invalid, or `output_directory` holds another run.
        FloatingPointError: The loss is not finite.
    """
    config = _build_adapter_config(recipe, adapter_options, settings.seed)
    description = {
        "recipe": recipe,
        "settings": asdict(settings),
        "adapter": adapter_options,
        "precision": runtime.precision,
        "classes": splits.classes if recipe == "classify" else None,
    }

    # A function, so that the model is freed before the process group is destroyed and the adapter is reloaded.
    def train_adapter(output: RunDirectory) -> list[Example]:
        torch.manual_seed(settings.seed)
        model, task = _load_base_model(description, runtime)
        task.validate_examples(splits.train + splits.test)
        fp.adapt(model, config)
        checkpoint_fields = {run.BASE_FINGERPRINT: run.compute_base_fingerprint(model)}
        description["data fingerprint"], keys = task.preload_examples(splits.train, splits.test, runtime)
        if recipe == "classify":
            _warn_of_conflicting_labels(splits.train + splits.test, keys)
        test, trained_keys = _exclude_trained_images(splits, keys)
        log.info(
            "Training on %d examples, with %d for the test, in %s on %s, in %d process(es)",
            *(len(splits.train), len(test), runtime.precision, runtime.device, get_rank_and_world_size()[1]),
        )
        with liger.patch_language_model(model) if recipe == "vqa" and runtime.uses_liger else contextlib.nullcontext():
            log.info("%s", fp.summary(model))
            trainer = Trainer(model, task, splits.train, settings, runtime)
            output.train_with_checkpoints(trainer, description | checkpoint_fields, checkpoint_every)
        output.save_results(model, trainer, description, trained_keys)
        return test

    with runtime.join_process_group(), (output := RunDirectory(output_directory, overwrite)).acquire_lock():
        test = train_adapter(output)
    if not output.is_writer:
        return None
    log.info("Saved the adapter in %s", output_directory)
    # The reported accuracy is that of the saved file, loaded as `evaluate` loads it.
    scores = FinishedRun(output_directory, runtime).score_examples(test)
    reports.write_accuracy_table(scores, output_directory / reports.ACCURACY_TABLE)
    return scores


def _build_adapter_config(recipe: str, adapter_options: dict[str, Any], seed: int) -> Any:
    options: dict[str, Any] = {**adapter_options, "seed": seed}
    config_class = CONFIG_CLASSES[options.pop("method", DEFAULT_METHODS[recipe])]
    if unsupported := options.keys() - {field.name for field in fields(config_class) if field.init}:
        raise ValueError(f"--{min(unsupported).replace('_', '-')} does not apply to --method {config_class.method}")
    return config_class(**options)


def _exclude_trained_images(splits: Splits, keys: list[str]) -> tuple[list[Example], set[str]]:
    """Return the test examples, and the image keys that `evaluate` must exclude."""
    trained_keys, test_keys = set(keys[: len(splits.train)]), keys[len(splits.train) :]
    untrained = [example for example, key in zip(splits.test, test_keys, strict=True) if key not in trained_keys]
    if duplicate_count := len(splits.test) - len(untrained):
        action = "Excluding" if splits.is_held_out else "The test split has"
        log.warning("%s %d test example(s) whose image is also a training image", action, duplicate_count)
    if not splits.is_held_out:  # a given test split is used whole, so that its accuracy compares with published ones
        return splits.test, trained_keys - set(test_keys)
    if not untrained:
        raise ValueError("the data has too few distinct images to hold out a test split")
    return untrained, trained_keys


def _warn_of_conflicting_labels(examples: list[Example], keys: list[str]) -> None:
    """Report copies of an image in different classes. Public data sets have a few, so they are not an error."""
    originals = dict(zip(keys, examples, strict=True))
    if conflicts := [
        (e, originals[key]) for e, key in zip(examples, keys, strict=True) if e.answer != originals[key].answer
    ]:
        names = (f"{example.location or str(example.source)} ({example.answer})" for example in conflicts[0])
        log.warning("%d image(s) have a copy with a different label, such as %s and %s", len(conflicts), *names)


class FinishedRun:
    """Evaluation and inference with an adapter that `finetune` saved, or with an export of it.

    Args:
        directory: The run's output directory, its LoRA export or its merged export.
        runtime: The device and precision.
        base_model: The base model's current name or path, if it has moved. A merged export needs none.

    Raises:
        ValueError: No recipe wrote the adapter.
    """

    def __init__(self, directory: Path, runtime: Runtime, base_model: str | None = None) -> None:
        self.directory, self.runtime = directory, runtime
        self.description = fp.read_metadata(directory)
        self.recipe = self.description.get("recipe", "")
        if self.recipe not in ("classify", "vqa"):
            raise ValueError(f"no recipe wrote the adapter in {directory}; load it with fused_peft.load_adapter")
        self.is_merged = sources.is_merged_directory(sources.resolve_source(directory))
        if base_model or self.is_merged:
            self.description["settings"]["model"] = str(directory) if self.is_merged else base_model

    def score_examples(self, examples: list[Example]) -> reports.ExampleScores:
        model, task = self._load_model(examples)
        return task.score_examples(model, examples, self.runtime)

    def read_test_examples(self, source: data.DataSource, include_trained: bool = False) -> list[Example]:
        """Return the test split of `source`, or else all of it, without the run's training images."""
        if source.data is None:
            digits = data.read_splits(self.recipe, source)
            if not self._matches_fingerprint(digits):
                raise ValueError(f"{self.directory} was not trained on the digits: pass the test data as --data")
            return digits.train + digits.test if include_trained else digits.test
        examples = data.read_test_split(self.recipe, source, self.description["classes"] or ())
        return examples if include_trained else self._filter_untrained(examples)

    def _filter_untrained(self, examples: list[Example]) -> list[Example]:
        directory = self.directory if self.directory.is_dir() else self.directory.parent
        if (trained_keys := run.read_trained_keys(directory, self.description)) is None:
            if self._matches_fingerprint(splits := data.hold_out_test_split(self.recipe, examples)):
                log.info("This is the run's training data: testing on its held-out split")
                return splits.test
            log.warning(
                "%s has no %s, so any training images in this data are scored", directory, run.TRAINED_KEYS_FILE
            )
            return examples
        keys = hash_examples(examples).keys
        untrained = [example for example, key in zip(examples, keys, strict=True) if key not in trained_keys]
        if not untrained:
            raise ValueError("the run trained on all of these images; pass --include-trained to score them")
        if len(untrained) < len(examples):
            log.info("Excluding %d example(s) whose image the run trained on", len(examples) - len(untrained))
        return untrained

    def _matches_fingerprint(self, splits: Splits) -> bool:
        return hash_examples(splits.train + splits.test).fingerprint == self.description["data fingerprint"]

    def classify_images(self, inputs: list[Path]) -> Iterator[dict[str, Any] | Exception]:
        """Yield a prediction for each image in the files and directories `inputs`, or the error from reading it."""
        if self.recipe != "classify":
            raise ValueError(f"the adapter in {self.directory} answers questions: use `fused-peft ask`")
        paths, errors = [], list[Exception]()
        for source in inputs:
            paths += filter_images(find_files(source, errors.append)) if source.is_dir() else [source]
        yield from errors
        if not paths:
            raise ValueError(f"no image in {', '.join(map(str, inputs))}")
        model, task = self._load_model([])
        for path, result in zip(paths, task.predict(model, list(map(Example, paths)), self.runtime), strict=True):
            if isinstance(result, Exception):
                yield result
            else:
                yield {"image": str(path), "class": result[0], "probability": round(result[1], 4)}

    def answer_question(self, image: Path, question: str, max_tokens: int) -> str:
        if self.recipe != "vqa":
            raise ValueError(f"the adapter in {self.directory} classifies images: use `fused-peft predict`")
        examples = [Example(image, question=question)]
        model, task = self._load_model(examples)
        return task.generate_answers(model, examples, self.runtime, max_tokens)[0]

    def _load_model(self, examples: list[Example]) -> tuple[nn.Module, Any]:
        logging.disable(logging.WARNING)  # transformers warns of an untrained head, which the adapter then replaces
        try:
            model, task = _load_base_model(self.description, self.runtime, reset_head=False)
        finally:
            logging.disable(logging.NOTSET)
        task.validate_examples(examples)
        if not self.is_merged:
            fp.load_adapter(model, self.directory)
            model = fp.merge(model) if self.recipe == "classify" else model
        return model.requires_grad_(False), task


def _load_base_model(description: RunDescription, runtime: Runtime, reset_head: bool = True) -> tuple[nn.Module, Any]:
    settings = Settings(**description["settings"])
    # timm and transformers each take seconds to import, and a run needs only one.
    if description["recipe"] == "classify":
        from fused_peft.recipes import classify

        return classify.load_model_and_task(settings, description["classes"], reset_head)
    from fused_peft.recipes import vqa

    return vqa.load_model_and_task(settings, runtime)
