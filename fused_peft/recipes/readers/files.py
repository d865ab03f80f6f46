"""Shared by the readers: directory traversal, text decoding and split names."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from fused_peft.recipes.examples import Example, SplitLoaders
from fused_peft.recipes.images import is_image_name

log = logging.getLogger(__name__)

_SPLIT_WORDS = {
    "train": "train|training|trainval",
    "validation": "val|valid|validation|validate|validating|dev|eval|evaluation",
    "test": "test|testing|holdout",
}

SplitRow = tuple[Any, Example]  # the value of the split column, or "train" if there is none, and the example


def split_words(name: str) -> list[str]:
    """Return the lowercase words of a name such as `seg_train`, `TrainingSet` or `train2017`, without digits."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def parse_split(name: str) -> str | None:
    """Return "train", "validation" or "test" if the words of `name` name exactly one split."""
    text, suffix = " ".join(split_words(name)), "(s|set|data|dataset|images|imgs)?"
    splits = [split for split, words in _SPLIT_WORDS.items() if re.search(rf"\b({words}){suffix}\b", text)]
    return splits[0] if len(splits) == 1 else None


def group_by_split(rows: Iterable[SplitRow]) -> SplitLoaders:
    groups = defaultdict(list)
    for value, example in rows:
        if not (split := parse_split(str(value))):
            raise example.build_error(f"expected train, validation or test as the split, got {value!r:.80}")
        groups[split].append(example)
    return {split: examples.copy for split, examples in groups.items()}


def read_lines(path: Path) -> list[str]:
    """Split only at newlines: `splitlines` would also split inside a JSON string."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}:{line_number}: not UTF-8 text; save the file as UTF-8") from error
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return text.split("\n")


def resolve_image(directory: Path, source: str | bytes) -> Path | bytes:
    """Resolve a listed path, which may have Windows' quotes and backslashes. Encoded images pass through."""
    return source if isinstance(source, bytes) else directory / source.strip().strip('"').replace("\\", "/")


def _raise_error(error: Exception) -> None:
    raise error


def iter_entries(directory: Path, on_error: Callable[[Exception], None] = _raise_error) -> Iterator[Path]:
    """Yield the sorted entries, without hidden files and the metadata of operating systems and archivers."""
    for path in sorted(directory.iterdir()):
        if path.name.startswith(".") or path.name.lower() in {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}:
            continue
        if path.exists():
            yield path
        else:
            on_error(ValueError(f"the symlink {path} is broken; fix or remove it"))


def list_subdirectories(directory: Path) -> list[Path]:
    return [path for path in iter_entries(directory) if path.is_dir()]


def find_files(
    root: Path, on_error: Callable[[Exception], None] = _raise_error, visited: dict[Path, Path] | None = None
) -> list[Path]:
    """Return all files under `root`, sorted. Symlinks are followed, and reaching a directory twice is an error."""
    visited, real_path = {} if visited is None else visited, root.resolve()
    try:
        if root.is_symlink() and root.parent.resolve().is_relative_to(real_path):
            raise ValueError(f"the symlink {root} points to its own ancestor; remove it")
        if visited.setdefault(real_path, root) != root:
            raise ValueError(f"through a symlink, {root} and {visited[real_path]} are the same directory; remove one")
        entries = list(iter_entries(root, on_error))
    except (OSError, ValueError) as error:
        on_error(error)
        return []
    nested = [path for entry in entries if entry.is_dir() for path in find_files(entry, on_error, visited)]
    return sorted([entry for entry in entries if entry.is_file()] + nested)


def filter_images(paths: list[Path]) -> list[Path]:
    if skipped := [path for path in paths if not is_image_name(path.name)]:
        log.warning("Skipped %d file(s) not of a known image type, such as %s", len(skipped), skipped[0])
    return [path for path in paths if is_image_name(path.name)]
