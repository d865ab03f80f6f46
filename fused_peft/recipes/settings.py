"""Training settings and each recipe's defaults. `--help` imports this module, so it imports no optional library."""

import math
from dataclasses import dataclass, replace

CACHE_GB = 4.0  # decoded training images, per process
CHECKPOINT_SECONDS = 60


@dataclass(frozen=True)
class Settings:
    """Everything that determines the trained weights, apart from the data and the adapter config.

    The field names are stored in adapter files and checkpoints.

    Raises:
        ValueError: A value is out of range.
    """

    model: str
    epochs: int
    lr: float
    batch_size: int  # summed over all ranks
    weight_decay: float = 0.01
    warmup: float = 0.1  # fraction of all steps
    seed: int = 0
    image_size: int | None = None  # None selects the pretraining size
    dropout: float = 0.0
    augment: bool = False

    def __post_init__(self) -> None:
        for name in ("epochs", "lr", "batch_size", "image_size"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be a positive number, got {value}")
        for name, limit in (("weight_decay", math.inf), ("warmup", 1), ("dropout", 1), ("seed", 2**32)):
            if not 0 <= getattr(self, name) < limit:
                raise ValueError(f"{name} must be at least 0 and below {limit}, got {getattr(self, name)}")


CLASSIFY = Settings("vit_base_patch16_224.augreg_in21k", epochs=100, lr=3e-3, batch_size=32)
VQA = Settings("HuggingFaceTB/SmolVLM-256M-Instruct", epochs=3, lr=5e-4, batch_size=8)
# Without --data, a run is a demonstration that finishes in minutes on two CPU cores.
CLASSIFY_DIGITS = replace(CLASSIFY, epochs=2, image_size=64)
VQA_DIGITS = replace(VQA, epochs=1, image_size=256)
DEFAULTS = {"classify": (CLASSIFY, CLASSIFY_DIGITS), "vqa": (VQA, VQA_DIGITS)}
DEFAULT_METHODS = {"classify": "srsa", "vqa": "orflex"}
