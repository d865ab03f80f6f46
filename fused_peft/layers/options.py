"""The options that every adapter layer has, and their validation."""

import dataclasses
import math
import numbers
from typing import Any

# Far above any practical value, and low enough that a corrupt config cannot exhaust memory.
MAX_RANK = 4096
MAX_REFLECTIONS = 1024
MAX_SEED = 2**32 - 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    rank: int
    alpha: float | None = None  # the low-rank path is scaled by alpha / rank; None gives a scale of 1
    seed: int = 0  # of the frozen bases
    reflections: int = 0  # length of the Householder chain
    dropout: float = 0.0

    def __post_init__(self) -> None:
        self._require_integer("rank", 0, MAX_RANK)
        self._require_integer("seed", 0, MAX_SEED)
        self._require_integer("reflections", 0, MAX_REFLECTIONS)
        self._require_number("dropout", 0, 1)
        if self.dropout == 1:
            raise ValueError("dropout must be less than 1, or the adapter's output is always zero")
        if self.alpha is not None:
            self._require_number("alpha", -math.inf, math.inf)

    @property
    def scale(self) -> float:
        return 1.0 if self.alpha is None or self.rank == 0 else self.alpha / self.rank

    # NumPy scalars are converted to Python numbers, which JSON and torch.compile support.
    def _require_integer(self, name: str, low: int, high: int) -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
            raise ValueError(f"{name} must be an integer from {low} to {high}, got {value!r}")
        object.__setattr__(self, name, int(value))

    def _require_number(self, name: str, low: float, high: float) -> None:
        value = getattr(self, name)
        if not isinstance(value, numbers.Real) or not math.isfinite(value) or not low <= float(value) <= high:
            bounds = f" from {low} to {high}" if math.isfinite(low) else ""
            raise ValueError(f"{name} must be a finite number{bounds}, got {value!r}")
        object.__setattr__(self, name, float(value))

    def _require_choice(self, name: str, *choices: Any) -> None:
        if (value := getattr(self, name)) not in choices:
            raise ValueError(f"{name} must be one of {choices}, got {value!r}")
