"""Selects the reader for `--data` and resolves its training and test splits. The default data is the digits."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from fused_peft.recipes.examples import Example, SplitLoaders, Splits, hold_out_by_class, hold_out_by_image
from fused_peft.recipes.images import is_image_name
from fused_peft.recipes.readers import conversations, directories, files, tables

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataSource:
    """The command line's data options."""

    data: Path | None = None
    test_data: Path | None = None
    image_folder: Path | None = None  # the root of listed image paths; defaults to the listing's directory
    label_column: str | None = None


def read_splits(recipe: str, source: DataSource) -> Splits:
    """Read the training and test examples.

    Args:
        recipe: "classify" or "vqa".
        source: The data's paths.

    Returns:
        Splits whose `test` is the first available of `source.test_data`, the test split, the validation split, and a
        held-out fifth of the training examples.

    Raises:
        ValueError: The layout is ambiguous, a row is invalid, or a test class has no training image.
    """
    if source.data is None:
        if source.test_data:
            raise ValueError("--test-data requires --data")
        return load_digits_splits() if recipe == "classify" else load_digit_questions()
    loaders = _find_split_loaders(recipe, source)
    if "train" not in loaders or not (train := loaders["train"]()):
        raise ValueError(f"{source.data} has no labeled training split")
    classes = {example.answer for example in train}
    validation = loaders.get("validation", list)
    if source.test_data:
        splits = Splits(train, read_test_split(recipe, replace(source, data=source.test_data), classes), validation)
    elif test := loaders.get("test", list)():
        splits = Splits(train, test, validation)
    elif test := validation():
        splits = Splits(train, test)
    else:
        log.info("The data has no labeled test split: holding out a fifth of it")
        return hold_out_test_split(recipe, train)
    # VTAB-1k's thousand training images omit some classes.
    if recipe == "classify" and not (source.data / tables.VTAB_TRAIN).exists():
        for example in splits.test:
            if example.answer not in classes:
                location = example.location or str(example.source)
                raise ValueError(f"{location}: the training images have no class {example.answer!r}")
    return splits


def hold_out_test_split(recipe: str, examples: list[Example]) -> Splits:
    return hold_out_by_class(examples) if recipe == "classify" else hold_out_by_image(examples)


def read_test_split(recipe: str, source: DataSource, classes: Collection[str]) -> list[Example]:
    """Return the test split, or else the validation split, or else all examples."""
    loaders = _find_split_loaders(recipe, source, classes)
    for split in ("test", "validation", "train"):
        if examples := loaders.get(split, list)():
            return examples
    raise ValueError(f"{source.data} holds no labeled image")


def _find_split_loaders(recipe: str, source: DataSource, classes: Collection[str] = ()) -> SplitLoaders:
    path = source.data
    assert path is not None
    path.stat()  # raises FileNotFoundError, which is clearer than an unsupported file type
    image_directory = source.image_folder or path.parent
    if shards := _find_parquet_files(path):
        from fused_peft.recipes.readers import parquet  # pyarrow is slow to import

        return parquet.read_parquet(path, shards, recipe, source.image_folder, source.label_column)
    if recipe == "vqa":
        return conversations.read_conversations(path, image_directory)
    if (path / tables.VTAB_TRAIN).exists():
        lists = {"train": tables.VTAB_TRAIN, "test": tables.VTAB_TEST}
        return {split: partial(tables.read_vtab_list, path / name) for split, name in lists.items()}
    if path.is_dir():
        return directories.read_directories(path, classes)
    if path.suffix.lower() in tables.TABLE_SUFFIXES:
        return tables.read_table(path, image_directory, source.label_column)
    raise ValueError(f"{path} is not a directory, a CSV file or a Parquet file; save a spreadsheet as CSV in UTF-8")


def _find_parquet_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.suffix.lower() == ".parquet" else []
    paths = sorted(file for depth in range(3) for file in path.glob("[!._]*/" * depth + "[!._]*.parquet"))
    # In a directory that also has image files, a Parquet file is only their metadata.
    nested_files = (file for directory in files.list_subdirectories(path) for file in files.find_files(directory))
    return [] if paths and any(is_image_name(file.name) for file in nested_files) else paths


def load_digits_splits() -> Splits:
    """Load the 1,797 handwritten digits of E. Alpaydin and C. Kaynak that ship with scikit-learn."""
    from sklearn.datasets import load_digits

    dataset = load_digits()
    images = np.rint(dataset.images * 255 / 16).astype(np.uint8)
    pairs = zip(images, dataset.target, strict=True)
    header = b"P5 8 8 255 "  # PGM format
    return hold_out_by_class([Example(header + image.tobytes(), str(label)) for image, label in pairs])


def load_digit_questions() -> Splits:
    """Load one question per digit: two thirds ask for its value, and the rest ask whether it is even."""

    def add_question(index: int, example: Example) -> Example:
        if index % 3:
            return replace(example, question="Which digit is this? Answer with one digit.")
        answer = "No" if int(example.answer) % 2 else "Yes"
        return replace(example, question="Is this digit even? Answer yes or no.", answer=answer)

    splits = load_digits_splits()
    train, test = ([add_question(*pair) for pair in enumerate(split)] for split in (splits.train, splits.test))
    return replace(splits, train=train, test=test)
