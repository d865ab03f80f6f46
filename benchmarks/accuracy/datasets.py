"""Writes two data sets that Debian packages as `train/CLASS/` and `test/CLASS/` directories."""

import contextlib
import gzip
from pathlib import Path

import numpy as np
from PIL import Image

from fused_peft.recipes.examples import shuffle_items

FASHION_MNIST_SOURCE = Path("/usr/share/datasets/fashion-mnist")  # from the package dataset-fashion-mnist
FASHION_MNIST_CLASSES = "t-shirt,trouser,pullover,dress,coat,sandal,shirt,sneaker,bag,ankle boot".split(",")  # noqa: SIM905
CLIP_ART_SOURCE = Path("/usr/share/openclipart/png")  # from the package openclipart-png
# The library's categories with at least 50 images, except "special" and "unsorted", which have no common subject.
CLIP_ART_CLASSES = (  # noqa: SIM905
    "animals buildings computer food geography office people plants recreation shapes signs_and_symbols tools "
    "transportation"
).split()
CLIP_ART_CLASS_LIMIT, CLIP_ART_SIZE, CLIP_ART_MAX_PIXELS = 200, 224, 2**24


def write_fashion_mnist(source: Path, output_directory: Path, train_size: int, test_size: int | None) -> None:
    """Write the first `train_size` training and `test_size` test images (Xiao, Rasul and Vollgraf; MIT license)."""
    for split, prefix, count in (("train", "train", train_size), ("test", "t10k", test_size)):
        images = _read_idx(source / f"{prefix}-images-idx3-ubyte.gz", header_size=16).reshape(-1, 28, 28)
        labels = _read_idx(source / f"{prefix}-labels-idx1-ubyte.gz", header_size=8)
        for index, label in enumerate(labels[:count]):
            path = output_directory / split / FASHION_MNIST_CLASSES[label] / f"{index:05}.png"
            _save_image(Image.fromarray(images[index]), path)


def write_clip_art(source: Path, output_directory: Path, train_size: int, test_size: int | None) -> None:
    """Write Open Clip Art Library images (public domain), labeled by their top-level category.

    Each class contributes at most `CLIP_ART_CLASS_LIMIT` distinct images. A random `train_size` of all are the
    training split, and the rest, up to `test_size`, are the test split.
    """
    images: dict[bytes, tuple[str, Image.Image]] = {}  # keyed by pixels, which removes duplicates
    for name in CLIP_ART_CLASSES:
        # A symlink is a second category of an image, and the file's own directory is its first.
        paths = [path for path in sorted((source / name).rglob("*.png")) if not path.is_symlink()]
        for path in shuffle_items(paths)[:CLIP_ART_CLASS_LIMIT]:
            with contextlib.suppress(Image.DecompressionBombError), Image.open(path) as file:
                if file.width * file.height <= CLIP_ART_MAX_PIXELS:
                    image = Image.alpha_composite(Image.new("RGBA", file.size, "white"), file.convert("RGBA"))
                    image = image.convert("RGB").resize((CLIP_ART_SIZE, CLIP_ART_SIZE), Image.Resampling.BICUBIC)
                    images.setdefault(image.tobytes(), (name, image))
    if len(images) <= train_size:
        raise ValueError(f"{source} has {len(images)} usable images, and --train-size is {train_size}")
    for index, (name, image) in enumerate(shuffle_items(list(images.values()))[: test_size and train_size + test_size]):
        _save_image(image, output_directory / ("train" if index < train_size else "test") / name / f"{index:05}.webp")


def _read_idx(path: Path, header_size: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_size)


def _save_image(image: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
