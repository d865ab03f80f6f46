"""Classifier preprocessing. The host resizes each image to uint8, and the device crops a whole batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

# With augmentation, images are cached at this multiple of the input size, so the median crop is not upsampled.
CROP_MARGIN = 1.5
_CROP_AREAS, _CROP_RATIO, _CROP_ATTEMPTS = (0.08, 1.0), 4 / 3, 10  # as in torchvision's RandomResizedCrop


def get_resized_edge(input_size: Sequence[int]) -> int:
    """Return the length of an image's shorter edge before its center is cropped: 256 for an input of 224."""
    return max(input_size) * 8 // 7


@dataclass(frozen=True)
class InputFormat:
    """The input size and normalization of the model's pretraining."""

    size: tuple[int, int]  # height and width
    resampling: Image.Resampling
    mean: tuple[float, ...]
    std: tuple[float, ...]
    is_bgr: bool = False

    def resize_image(self, image: Image.Image, size: tuple[int, int] | None = None) -> np.ndarray:
        """Resize to `size`, by default the input size, without cropping. Returns uint8 `[3, height, width]`."""
        return self._to_channels_first(image.resize((size or self.size)[::-1], self.resampling))

    def crop_center(self, image: Image.Image) -> np.ndarray:
        """Resize the shorter edge to 8/7 of the input size and crop the center. Returns uint8 `[3, height, width]`."""
        (height, width), zoom = self.size, get_resized_edge(self.size) / min(image.size)
        x, y = (image.width - width / zoom) / 2, (image.height - height / zoom) / 2
        return self._to_channels_first(
            image.resize((width, height), self.resampling, (x, y, image.width - x, image.height - y))
        )

    def _to_channels_first(self, image: Image.Image) -> np.ndarray:
        channels = np.asarray(image).transpose(2, 0, 1)
        return channels[::-1] if self.is_bgr else channels


def sample_crops(aspect_ratios: np.ndarray, rng: np.random.RandomState) -> Tensor:
    """Sample a random crop and horizontal flip for each image.

    Args:
        aspect_ratios: `[batch]`, each original image's width divided by its height.
        rng: The source of randomness.

    Returns:
        `[batch, (scale, shift), (x, y)]`, in coordinates in which the image spans -1 to 1.
    """
    count = len(aspect_ratios)
    areas = rng.uniform(*_CROP_AREAS, (count, _CROP_ATTEMPTS))
    stretch = _CROP_RATIO ** rng.uniform(-1, 1, areas.shape) / aspect_ratios[:, None]
    candidates = np.sqrt(np.stack([areas * stretch, areas / stretch], -1))
    scale = candidates[np.arange(count), (candidates <= 1).all(-1).argmax(-1)].clip(max=1)  # the first that fits
    shift = (1 - scale) * rng.uniform(-1, 1, scale.shape)
    scale[:, 0] *= rng.choice([-1, 1], count)  # a negative scale is a flip
    return torch.from_numpy(np.stack([scale, shift], 1)).float()


def crop_images(images: Tensor, crops: Tensor, size: tuple[int, int]) -> Tensor:
    """Apply the `sample_crops` result to `[batch, 3, H, W]` images bilinearly. Returns `[batch, 3, *size]`."""
    height, width = size
    x, y = (
        crops[:, 0, axis, None] * torch.linspace(1 / n - 1, 1 - 1 / n, n, device=crops.device) + crops[:, 1, axis, None]
        for axis, n in enumerate((width, height))
    )
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), -1)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)
