"""The SRSA paper's protocol: select the learning rate on a validation split, retrain on all images, then test."""

import contextlib
import itertools
import multiprocessing
import statistics
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.accuracy.methods import CLASSIFIER_METHODS, Method, count_parameters
from benchmarks.accuracy.results import Record, Results, select_best_lr
from benchmarks.timing import measure_median_ms
from fused_peft.recipes import classify, data, reports
from fused_peft.recipes.examples import Splits, hash_examples, hold_out_by_class, shuffle_items
from fused_peft.recipes.readers.tables import VTAB_TRAIN, read_vtab_list
from fused_peft.recipes.runtime import Runtime
from fused_peft.recipes.settings import Settings
from fused_peft.recipes.training import Trainer


@dataclass(frozen=True)
class Experiment:
    """What all runs on one data set share. Each run replaces `settings.lr` and `settings.seed`."""

    directory: Path | None  # None selects the digits
    train_size: int | None
    test_size: int | None
    settings: Settings
    runtime: Runtime

    def read_splits(self) -> tuple[Splits, list[str]]:
        """Return the sampled splits, and the classes of the whole data set."""
        splits = data.read_splits("classify", data.DataSource(self.directory))
        return sample_splits(splits, self.train_size, self.test_size), splits.classes


def find_datasets(sources: list[str]) -> Iterator[tuple[str, Path | None]]:
    """Yield each data set's name and directory. A directory of VTAB-1k tasks yields all of them."""
    for source in sources:
        if source == "digits":
            yield source, None
            continue
        root = Path(source).resolve()
        for directory in sorted(file.parent for file in root.glob(f"*/{VTAB_TRAIN}")) or [root]:
            yield directory.name, directory


def sample_splits(splits: Splits, train_size: int | None, test_size: int | None) -> Splits:
    return replace(splits, train=shuffle_items(splits.train)[:train_size], test=shuffle_items(splits.test)[:test_size])


def build_search_splits(directory: Path | None, splits: Splits) -> Splits:
    """Return the training and validation examples of the learning-rate search, which exclude `splits.test`."""
    if directory and (directory / "val200.txt").exists():
        return Splits(read_vtab_list(directory / "train800.txt"), read_vtab_list(directory / "val200.txt"))
    validation = splits.load_validation()
    return Splits(splits.train, validation) if validation else hold_out_by_class(splits.train)


@lru_cache(maxsize=2)
def _load_experiment(experiment: Experiment) -> tuple[nn.Module, classify.ClassificationTask, dict[str, Splits]]:
    splits, classes = experiment.read_splits()
    base, task = classify.load_model_and_task(experiment.settings, classes)
    task.preload_examples(splits.train, [], experiment.runtime)
    return base, task, {"test": splits, "validation": build_search_splits(experiment.directory, splits)}


def measure_run(experiment: Experiment, key: Record) -> Record:
    """Train and score the run with this "method", "split", "lr" and "seed". Returns `key` with the results."""
    base, task, splits_by_name = _load_experiment(experiment)
    method, splits = CLASSIFIER_METHODS[key["method"]], splits_by_name[key["split"]]
    model = method.build_model(base, key["seed"])
    run = key | count_parameters(model)
    settings = replace(experiment.settings, lr=key["lr"], seed=key["seed"])
    trainer = Trainer(model, task, splits.train, settings, experiment.runtime)
    try:
        with method.use_backend():
            losses = trainer.train(progress=False)
    except FloatingPointError:  # a method may diverge at a rate of the grid
        return run | {"accuracy": 0.0, "last_epoch_loss": None}
    scores = task.score_examples(method.merge_model(model), splits.test, experiment.runtime)
    loss = statistics.mean(losses[-trainer.batches.steps_per_epoch :])
    return run | {"accuracy": round(reports.compute_accuracy(scores), 5), "last_epoch_loss": round(loss, 4)}


@contextlib.contextmanager
def _start_workers(job_count: int) -> Iterator[Executor | None]:
    if job_count == 1:
        yield None
        return
    # CUDA cannot be used after a fork.
    pool = ProcessPoolExecutor(job_count, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def compare_methods(
    results: Results,
    experiments: dict[str, Experiment],
    methods: list[str],
    lrs: list[float],
    seeds: list[int],
    job_count: int,
) -> None:
    """Add the missing runs to `results`: the search over `lrs` with the first seed, then every seed at the best rate.

    `job_count` processes run concurrently on one device.
    """
    for name, experiment in experiments.items():
        splits, _ = experiment.read_splits()
        fingerprint = hash_examples(splits.train + splits.test).fingerprint
        description = {"train": len(splits.train), "test": len(splits.test), "fingerprint": fingerprint}
        stored = results.read_content().get("data", {})
        if stored.get(name, description) != description:
            raise ValueError(f"{results.path} holds runs on different images under the name {name}")
        results.update_content(data=stored | {name: description})

    def add_runs(split: str, runs: list[tuple[str, str, float, int]]) -> None:
        keys = [{"data": name, "method": m, "split": split, "lr": lr, "seed": seed} for name, m, lr, seed in runs]
        jobs = [
            partial(measure_run, experiments[str(key["data"])], key) for key in keys if not results.find_runs(**key)
        ]
        if pool:
            jobs = (future.result for future in as_completed(map(pool.submit, jobs)))  # type: ignore[assignment]
        for job in jobs:
            results.add_run(job())

    with _start_workers(job_count) as pool:
        add_runs("validation", list(itertools.product(experiments, methods, lrs if len(lrs) > 1 else [], seeds[:1])))
        final_runs = [
            (name, method, select_best_lr(results.find_runs(data=name, method=method)) or lrs[0], seed)
            for seed, name, method in itertools.product(seeds, experiments, methods)
        ]
        add_runs("test", final_runs)


def time_steps(results: Results, runtime: Runtime, seconds: float) -> dict[str, float]:
    """Return the median milliseconds of a training step of each stored method. The methods are interleaved."""
    settings = Settings(**results.setup["settings"], lr=1e-3)
    digits = data.load_digits_splits()  # the step time does not depend on the pixel values
    base, task = classify.load_model_and_task(settings, digits.classes)
    examples = [digits.train[i % len(digits.train)] for i in range(settings.batch_size)]
    batch = runtime.move_batch(task.collate(examples, np.random.RandomState(0)))

    def run_step(method: Method, trainer: Trainer) -> None:
        with method.use_backend():
            trainer.run_step(batch)

    steps = {
        name: partial(run_step, method, Trainer(method.build_model(base, 0), task, examples, settings, runtime))
        for name, method in CLASSIFIER_METHODS.items()
        if results.find_runs(method=name)
    }
    return measure_median_ms(steps, runtime.device, seconds)
