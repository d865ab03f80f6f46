"""The SRSA paper's recipe: image classification with a vision transformer."""

import contextlib
import logging
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm import tqdm

from fused_peft.recipes import classifiers, pixels
from fused_peft.recipes.examples import DataHashes, Example, hash_examples
from fused_peft.recipes.reports import ExampleScores
from fused_peft.recipes.runtime import Batch, Runtime
from fused_peft.recipes.settings import Settings

log = logging.getLogger(__name__)

Prediction = tuple[str, float]  # the most probable class and its probability


class ClassificationTask:
    """Batching, loss and inference for an image classifier. Implements `training.Task`."""

    def __init__(self, interface: classifiers.ModelInterface, classes: list[str], settings: Settings) -> None:
        self.input_format, self.compute_logits = interface
        self.classes, self.settings = classes, settings
        self.class_indices = {name: index for index, name in enumerate(classes)}
        height, width = self.input_format.size
        margin = pixels.CROP_MARGIN if settings.augment else 1
        self.training_size = round(margin * height), round(margin * width)
        self._cache: dict[Example, tuple[np.ndarray, float]] = {}  # resized image and original aspect ratio

    def validate_examples(self, examples: Sequence[Example]) -> None:
        for example in examples:
            if example.answer not in self.class_indices:
                raise example.build_error(f"the adapter was not trained on a class {example.answer!r}")

    def preload_examples(self, train: list[Example], test: list[Example], runtime: Runtime) -> DataHashes:
        """Decode and hash all images, and cache as many training images as fit in `runtime.cache_gb`."""
        count = min(len(train), int(runtime.cache_gb * 2**30) // (3 * self.training_size[0] * self.training_size[1]))
        if count < len(train):
            log.info("Caching %d of %d decoded images; increase --cache-gb to cache more", count, len(train))

        def cache_image(index: int, image: Image.Image) -> None:
            if index < count:
                self._cache[train[index]] = self._resize_for_training(image)

        return hash_examples(train + test, cache_image)

    def is_cached(self, examples: Sequence[Example]) -> bool:
        return all(example in self._cache for example in examples)

    def _resize_for_training(self, image: Image.Image) -> tuple[np.ndarray, float]:
        resized = self.input_format.resize_image(image, self.training_size)
        return np.ascontiguousarray(resized), image.width / image.height

    def collate(self, examples: Sequence[Example], rng: np.random.RandomState) -> Batch:
        entries = [self._cache.get(example) or self._resize_for_training(example.load_image()) for example in examples]
        images, aspect_ratios = zip(*entries, strict=True)
        labels = torch.tensor([self.class_indices[example.answer] for example in examples])
        batch = self._stack_images(images) | {"labels": labels}
        return batch | {"crops": pixels.sample_crops(np.array(aspect_ratios), rng)} if self.settings.augment else batch

    def _stack_images(self, images: Sequence[np.ndarray]) -> Batch:
        statistics = torch.tensor([self.input_format.mean, self.input_format.std]).view(2, 3, 1, 1)
        return {"pixels": torch.from_numpy(np.stack(images)).contiguous(), "statistics": statistics}

    def prepare_images(self, batch: Batch) -> Tensor:
        """Crop and normalize the batch on its device. Returns fp32 `[batch, 3, height, width]`."""
        images = batch["pixels"].float()
        if "crops" in batch:
            images = pixels.crop_images(images, batch["crops"], self.input_format.size)
        return images.div_(255).sub_(batch["statistics"][0]).div_(batch["statistics"][1])

    def compute_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        images = self.prepare_images(batch)
        # Up to 65 tokens, CPU flash attention takes 2 to 4 times as long as the math backend
        # (forward plus backward, bf16), which is a third of the step.
        use_math_backend = images.is_cpu and max(images.shape[2:]) <= 128
        with sdpa_kernel(SDPBackend.MATH) if use_math_backend else contextlib.nullcontext():
            return F.cross_entropy(self.compute_logits(model, images).float(), batch["labels"])

    def collate_for_inference(self, examples: Sequence[Example]) -> tuple[Batch | None, list[str | None]]:
        """Return a batch of the decodable images, and each example's decoding error or None."""
        images, errors = [], list[str | None]()
        preprocess = self.input_format.crop_center if self.settings.augment else self.input_format.resize_image
        for example in examples:
            try:
                images.append(preprocess(example.load_image()))
                errors.append(None)
            except ValueError as error:
                errors.append(str(error))
        return self._stack_images(images) if images else None, errors

    @torch.no_grad()
    def predict(self, model: nn.Module, examples: list[Example], runtime: Runtime) -> list[Prediction | ValueError]:
        """Return each example's prediction, or the error from decoding its image."""
        runtime.cast_frozen_weights(model).to(runtime.device).eval()
        batches = runtime.build_inference_loader(examples, self.settings.batch_size, self.collate_for_inference)
        maxima, errors = [], []
        for batch, batch_errors in tqdm(batches, "Classifying", leave=False, delay=2):
            errors += batch_errors
            if batch:
                with runtime.autocast():
                    logits = self.compute_logits(model, self.prepare_images(runtime.move_batch(batch)))
                maxima.append(logits.float().softmax(-1).max(-1))
        # Copied to the host after the loop, so that no batch synchronizes the device.
        pairs = (pair for best in maxima for pair in zip(best.indices.tolist(), best.values.tolist(), strict=True))
        predictions = ((self.classes[index], probability) for index, probability in pairs)
        return [ValueError(error) if error else next(predictions) for error in errors]

    def score_examples(self, model: nn.Module, examples: list[Example], runtime: Runtime) -> ExampleScores:
        scores = []
        for prediction, example in zip(self.predict(model, examples, runtime), examples, strict=True):
            if isinstance(prediction, ValueError):
                raise prediction
            scores.append((example.answer, prediction[0] == example.answer))
        return scores


def load_model_and_task(
    settings: Settings, classes: list[str], reset_head: bool = True
) -> tuple[nn.Module, ClassificationTask]:
    """Load `settings.model` in fp32 and build its task. The arguments are those of `build_classifier`."""
    model, interface = classifiers.build_classifier(settings, classes, reset_head)
    return model, ClassificationTask(interface, classes, settings)
