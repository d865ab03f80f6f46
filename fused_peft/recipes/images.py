"""Decodes an image file to 8-bit RGB, as an image viewer displays it."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
# For transparent pixels. A black or white background would hide a drawing of the same color.
BACKGROUND_COLOR = (128, 128, 128, 255)
_WHITE_IS_ZERO = 0  # a value of TIFF's PhotometricInterpretation


def is_image_name(name: str) -> bool:
    return "." + name.rpartition(".")[2].lower() in SUFFIXES and "." in name


def read_image(source: Path | bytes) -> Image.Image:
    """Decode an image, applying its EXIF orientation, bit depth and transparency.

    Args:
        source: A file's path or contents.

    Returns:
        An image of mode RGB.

    Raises:
        ValueError: The file is unreadable, or its white level is unknown.
    """
    try:
        with Image.open(source if isinstance(source, Path) else io.BytesIO(source)) as file:
            tags, is_16_bit = dict(getattr(file, "tag_v2", {})), _has_16_bits(file)
            image = ImageOps.exif_transpose(file)
        if image.mode[0] in "IF":
            image = _convert_gray_to_8_bits(image, tags)
        elif is_16_bit:  # Pillow keeps only each value's high byte, so dim and black pixels are indistinguishable
            channel_max = np.asarray(image.convert("RGB")).max(-1)
            _require_16_bit_range(dim=channel_max < 16, bright=channel_max >= 16)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, BACKGROUND_COLOR), image.convert("RGBA"))
        return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "unknown image format" if isinstance(error, UnidentifiedImageError) else error
        name = f" {source}" if isinstance(source, Path) else ""
        raise ValueError(f"cannot read the image{name}: {getattr(error, 'strerror', None) or reason}") from error


def _has_16_bits(file: Any) -> bool:
    """Read the bit depth from the decoder arguments (a raw mode, or a PPM's maximum), which loading discards."""
    arguments = [tile[3] if isinstance(tile[3], tuple) else (tile[3],) for tile in file.tile]
    return any(entry == ("RGB", 65535) or re.search(";16[BLN]", str(entry[:1])) for entry in arguments)


def _convert_gray_to_8_bits(image: Image.Image, tiff_tags: dict[int, Any]) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    pixels = np.asarray(image)
    low, high = pixels.min(), pixels.max()
    if image.mode == "F" or low < 0 or high > 65535:
        raise ValueError(f"its values range from {low} to {high}, so the white level is unknown; save it with 8 bits")
    white = 4095 if tiff_tags.get(ExifTags.Base.BitsPerSample) == (12,) else 65535
    if white == 65535:
        _require_16_bit_range(dim=(pixels > 0) & (pixels < 4096), bright=pixels >= 4096)
    if tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:  # Pillow inverts only up to 8 bits
        pixels = white - pixels
    return Image.fromarray(np.rint(pixels * (255 / white)).astype(np.uint8))


def _require_16_bit_range(dim: np.ndarray, bright: np.ndarray) -> None:
    """Values below 4,096 may be 12-bit data or a nearly black image. A few hot pixels do not distinguish them."""
    dim_count, bright_count = int(dim.sum()), int(bright.sum())
    if bright_count < dim_count and bright_count <= max(1, dim_count // 100):
        raise ValueError(
            "it has 16 bits, but nearly all values fit in 12, so the white level is unknown; save it with 8 bits"
        )
