"""SRSA's options, and the frozen bases that they stand for."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Literal

from fused_peft.bases import LazyBasis, Role, get_kronecker_factors, get_lazy_basis, random_basis
from fused_peft.layers.options import Options

MAX_SLICES = 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class SRSAOptions(Options):
    rank: int = 1
    basis: Literal["orthonormal", "kaiming", "kronecker"] | None = "orthonormal"
    slices: int = 1  # equal blocks of the output, each with an adapter of its own: 3 for a fused qkv
    adapted_slices: Sequence[int] | None = None  # which of them, evenly spaced; None means all
    share_within_layer: bool = True  # one basis on both sides of λ
    dropout_target: Literal["bottleneck", "input"] = "bottleneck"  # "input" is peft's, and is for plain LoRA only

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_choice("basis", "orthonormal", "kaiming", "kronecker", None)
        self._require_choice("share_within_layer", True, False)
        if self.rank == 0 and self.basis is None:
            raise ValueError("rank=0 with basis=None leaves nothing to train")
        self._require_choice("dropout_target", "bottleneck", "input")
        if self.dropout_target == "input" and not self.is_plain_lora:
            raise ValueError('dropout_target="input" needs basis=None and reflections=0')
        self._check_slices()

    @property
    def is_plain_lora(self) -> bool:
        return self.basis is None and not self.reflections

    @property
    def chosen_slices(self) -> Sequence[int]:
        return self.adapted_slices or range(self.slices)

    def _check_slices(self) -> None:
        self._require_integer("slices", 1, MAX_SLICES)
        if self.adapted_slices is None:
            return
        chosen = tuple(index for index in range(self.slices) if index in self.adapted_slices)
        gaps = {after - before for before, after in itertools.pairwise(chosen)}
        if not chosen or len(chosen) != len(self.adapted_slices) or len(gaps) > 1:
            raise ValueError(
                f"adapted_slices must be distinct, evenly spaced indices below slices={self.slices}, "
                f"got {self.adapted_slices!r}"
            )
        object.__setattr__(self, "adapted_slices", chosen)


def choose_bases(options: SRSAOptions, in_features: int, width: int) -> tuple[tuple[LazyBasis | None, ...], int]:
    """The left, right, left outer and right outer basis, and the length of λ."""

    def pair(kind: str, left: Role, right: Role, rows: tuple[int, int]) -> list[LazyBasis]:
        roles = left, left if options.share_within_layer else right
        return [
            get_lazy_basis(random_basis, kind, options.seed, int(role), size, min(rows))
            for role, size in zip(roles, rows, strict=True)
        ]

    if options.basis is None:
        return (None,) * 4, 0
    if options.basis != "kronecker":
        return (*pair(options.basis, Role.LEFT, Role.RIGHT, (in_features, width)), None, None), min(in_features, width)
    outer, inner = zip(get_kronecker_factors(in_features), get_kronecker_factors(width), strict=True)
    inners = pair("orthonormal", Role.LEFT, Role.RIGHT, inner)
    return (*inners, *pair("orthonormal", Role.LEFT_OUTER, Role.RIGHT_OUTER, outer)), min(outer) * min(inner)
