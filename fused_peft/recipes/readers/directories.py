"""One directory per class, optionally with split directories above or below."""

import logging
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection
from functools import partial
from pathlib import Path

from fused_peft.recipes.examples import Example, SplitLoaders
from fused_peft.recipes.images import is_image_name
from fused_peft.recipes.readers import files
from fused_peft.recipes.readers.files import list_subdirectories, parse_split, split_words

log = logging.getLogger(__name__)

_CONTAINER_NAMES = "data", "dataset", "images", "imgs"
_EVALUATION_NAMES = "test", "testing", "val", "validation", "holdout"  # not "valid", which is a common class name


def read_directories(root: Path, classes: Collection[str] = ()) -> SplitLoaders:
    """Read the layouts `CLASS/`, `SPLIT/CLASS/` and `CLASS/SPLIT/`.

    Args:
        root: The data set's directory.
        classes: Names that are known to be classes, which resolve an ambiguous layout.

    Returns:
        A loader for each split.

    Raises:
        ValueError: A directory could be either a split or a class.
    """
    children = list_subdirectories(root)
    if _is_wrapper(children, classes) and not parse_split(children[0].name):
        return read_directories(children[0], classes)
    if splits := _find_splits(root):
        return {split: partial(_read_split, directory, split, classes) for split, directory in splits.items()}
    class_splits = [_find_splits(child) for child in children]
    if children and all(len(splits) > 1 for splits in class_splits):
        by_split = defaultdict(list)
        for split, directory in (item for splits in class_splits for item in splits.items()):
            if len(list_subdirectories(directory)) > 1:
                raise ValueError(f"{root} holds several data sets; pass one of them, such as {directory.parent}")
            by_split[split].append((_get_class_name(directory.parent), directory))
        return {split: partial(_read_classes, directories, split) for split, directories in by_split.items()}
    if root.name not in ("train", "val", "test") and not all(_get_class_name(child) in classes for child in children):
        _check_children_are_classes(children)
    return {"train": partial(_read_split, root, "train", classes)}


def _get_class_name(directory: Path) -> str:
    return unicodedata.normalize("NFC", directory.name)  # macOS stores accents decomposed


def _list_images(directory: Path) -> list[Path]:
    return [path for path in files.iter_entries(directory) if is_image_name(path.name) and path.is_file()]


def _is_wrapper(children: list[Path], classes: Collection[str]) -> bool:
    """Return whether `children` is one directory that only nests the data, as an extracted archive does."""
    return len(children) == 1 and _get_class_name(children[0]) not in classes and bool(list_subdirectories(children[0]))


def _find_splits(parent: Path) -> dict[str, Path]:
    """Return the split directories in `parent`. They differ only in the split word, or they have subdirectories.

    The classes "bullet train" and "test tube" meet neither condition.
    """
    children = list_subdirectories(parent)
    candidates = {child: split for child in children if (split := parse_split(child.name))}
    splits = {split: child for child, split in candidates.items()}
    stems = {tuple(word for word in split_words(child.name) if not parse_split(word)) for child in candidates}
    share_stem = len(splits) > 1 and len(stems) < len(candidates)
    if not share_stem and not ((len(splits) > 1 or len(children) == 1) and any(map(list_subdirectories, candidates))):
        return {}
    for child, split in candidates.items():
        if child != splits[split]:
            raise ValueError(f"{child} and {splits[split]} could each be the {split} split; use --data and --test-data")
    if skipped := [child for child in children if child not in candidates]:
        log.warning("Skipped %d directories beside the splits, such as %s", len(skipped), skipped[0])
    return splits


def _check_children_are_classes(children: list[Path]) -> None:
    """Reject a directory that is named like a test split, or that appears to hold classes of its own."""
    nested_names = {child: [path.name for path in list_subdirectories(child)] for child in children}
    counts = Counter(name for names in nested_names.values() for name in names)
    for child, names in nested_names.items():
        is_container = parse_split(child.name) or child.name.lower() in _CONTAINER_NAMES
        holds_classes = len(names) > 1 and (is_container or any(counts[name] > 1 for name in names))
        if holds_classes or " ".join(split_words(child.name)) in _EVALUATION_NAMES:
            raise ValueError(
                f"cannot tell whether {child} is a class or a split. If it is a split, pass the splits as --data and "
                "--test-data. If it is a class, put all the classes into a directory called train"
            )


def _read_split(root: Path, split: str, classes: Collection[str]) -> list[Example]:
    children = list_subdirectories(root)
    if _is_wrapper(children, classes) and not _list_images(children[0]):
        return _read_split(children[0], split, classes)
    if not children and split == "train":
        raise ValueError(f"{root} has no class directories; if a table labels its images, pass that file")
    if skipped := _list_images(root):
        log.warning("Skipped %d image(s) outside any class directory, such as %s", len(skipped), skipped[0])
    return _read_classes([(_get_class_name(child), child) for child in children], split)


def _read_classes(directories: list[tuple[str, Path]], split: str) -> list[Example]:
    examples, visited = [], dict[Path, Path]()
    for name, directory in directories:
        paths = files.filter_images(files.find_files(directory, visited=visited))
        if not paths and split == "train":
            raise ValueError(f"the class directory {directory} holds no image")
        examples += [Example(path, name) for path in paths]
    for path in sorted(set(visited.values()) - {directory for _, directory in directories}):
        if split == "train" and parse_split(path.name) in ("test", "validation"):
            raise ValueError(f"{path} is a test or validation split among the training images; move or rename it")
    return examples
