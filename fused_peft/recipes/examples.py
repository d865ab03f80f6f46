"""The example type that every reader returns, held-out splits, and content hashes of examples."""

import hashlib
import json
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image
from tqdm import tqdm

from fused_peft.recipes.images import read_image

T = TypeVar("T")


@dataclass(frozen=True)
class Example:
    """A labeled image, or a conversation about at most one image."""

    source: Path | bytes | None  # an image file or its contents; None for a text-only conversation
    answer: str = ""  # for a classifier, the class name
    question: str = ""
    location: str = ""  # the line, row or record that lists the example, for error messages
    history: tuple[tuple[str, str], ...] = ()  # the preceding (question, answer) turns

    def load_image(self) -> Image.Image:
        if self.source is None:
            raise self.build_error("the example has no image")
        try:
            return read_image(self.source)
        except ValueError as error:
            raise self.build_error(str(error)) from error

    @property
    def texts(self) -> list[str]:
        """Questions and answers, alternating."""
        return [*(text for turn in self.history for text in turn), self.question, self.answer]

    def iter_turns(self) -> Iterator["Example"]:
        """Yield each prefix of the conversation that ends in an answer."""
        for index, (question, answer) in enumerate(self.history):
            yield replace(self, question=question, answer=answer, history=self.history[:index])
        yield self

    def build_error(self, message: str) -> ValueError:
        return ValueError(f"{self.location}: {message}" if self.location else message)


# Keyed by "train", "validation" and "test"; unsplit data is "train". Loading is lazy, so an error in an unused split
# is never raised. A split without labels loads as an empty list.
SplitLoaders = dict[str, Callable[[], list[Example]]]


@dataclass(frozen=True)
class Splits:
    train: list[Example]
    test: list[Example]
    load_validation: Callable[[], list[Example]] = list
    is_held_out: bool = False  # `test` was sampled from unsplit data

    @property
    def classes(self) -> list[str]:
        """In natural sort order, so that VTAB's label 10 follows 9."""
        names = {example.answer for example in self.train + self.test}
        return sorted(names, key=lambda name: (int(name) if name.isdecimal() else -1, name))


def normalize_text(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())  # macOS stores accents decomposed


def shuffle_items(items: Sequence[T]) -> list[T]:
    """Return a fixed permutation of `items`. RandomState's stream is the same in every NumPy release."""
    return [items[index] for index in np.random.RandomState(0).permutation(len(items))]


def hold_out_by_class(examples: list[Example]) -> Splits:
    """Hold out a fifth of each class as the test split."""
    by_class = defaultdict(list)
    for example in shuffle_items(examples):
        by_class[example.answer].append(example)
    train, test = [], []
    for members in by_class.values():
        train += members[_count_held_out(members) :]
        test += members[: _count_held_out(members)]
    return Splits(train, test, is_held_out=True)


def hold_out_by_image(examples: list[Example]) -> Splits:
    """Hold out a fifth of the images, each with all its questions, as the test split."""
    sources = shuffle_items(list(dict.fromkeys(example.source or example for example in examples)))
    test_sources = set(sources[: _count_held_out(sources)])
    train = [example for example in examples if (example.source or example) not in test_sources]
    test = [example for example in examples if (example.source or example) in test_sources]
    return Splits(train, test, is_held_out=True)


def _count_held_out(items: Sequence[object]) -> int:
    return max(len(items) // 5, min(len(items) - 1, 1))


class DataHashes(NamedTuple):
    fingerprint: str  # hash of all pixels and texts, in order
    keys: list[str]  # per example: hash of its pixels, or of its texts if it has no image


def hash_examples(
    examples: Sequence[Example], on_image: Callable[[int, Image.Image], None] | None = None
) -> DataHashes:
    """Decode and hash every image.

    Args:
        examples: The examples to hash.
        on_image: Called from a worker thread with each example's index and decoded image.

    Returns:
        The hashes, which do not depend on file names or encodings.

    Raises:
        ValueError: An image cannot be decoded.
    """

    def hash_example(index: int) -> tuple[bytes, str]:
        example = examples[index]
        texts = json.dumps(example.texts).encode()
        image = None if example.source is None else example.load_image()
        if image and on_image:
            on_image(index, image)
        pixels = image.tobytes() if image else b""
        key = hashlib.sha256(repr(image.size).encode() + pixels if image else texts)
        return hashlib.sha256(texts + pixels).digest(), key.hexdigest()[:16]

    with ThreadPoolExecutor() as pool:
        results = pool.map(hash_example, range(len(examples)))
        hashes = list(tqdm(results, "Reading", len(examples), leave=False, delay=2, unit="image"))
    fingerprint = hashlib.sha256(b"".join(digest for digest, _ in hashes)).hexdigest()[:16]
    return DataHashes(fingerprint, [key for _, key in hashes])
