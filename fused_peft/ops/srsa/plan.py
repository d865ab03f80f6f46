"""Selects an SRSA plan from shapes and the device type, so that every rank and recomputation selects the same one.

folded    ``F.linear`` with ``W0 + ΔW``, which is prepared once per model call and saved for the backward
refolded  the same matmuls, but the backward folds again, because saving the weight would take too much memory
streamed  like refolded, with one pass over x and dy instead of ``G = dyᵀ x``; for a Kronecker basis or none
direct    applies ΔW's factors to the tokens
"""

import math
from typing import Literal, NamedTuple

Plan = Literal["folded", "refolded", "streamed", "direct"]

UNREACHABLE_TOKEN_COUNT = 2**62
# A layer up to this width saves its folded weight at any token count: 5 MB for a square one.
MAX_NARROW_WIDTH = 1536


class Costs(NamedTuple):
    """Costs in the multiply-adds that a large matmul performs in the same time."""

    launch: int
    element: int  # one element of an elementwise pass


# From an H100's data sheet, 4·10¹⁴ multiply-adds and 3·10¹² bytes per second, and an assumed 10 µs per launch.
COSTS = {"gpu": Costs(launch=2**32, element=256), "cpu": Costs(launch=2**21, element=32)}
# Added to a frozen layer's forward and backward; a Triton launch counts twice. A group shares the fold's launches.
LAUNCH_COUNTS = {"direct": 12, "folded": 1, "refolded": 8, "streamed": 8}


class Crossovers(NamedTuple):
    """The minimum token count for each choice."""

    fold: int  # folding is cheaper than the direct plan
    save_weight: int  # the folded weight is saved for the backward: 0 for a narrow layer, else `weight_fits`
    weight_fits: int  # the folded weight is no larger than the activation that the direct plan saves
    stream: int  # streaming is cheaper than computing G


def compute_crossovers(
    costs: Costs, in_features: int, width: int, slices: int, adapters: int, rank: int, basis: str | None, reflect: bool
) -> Crossovers:
    """Return the crossovers of a layer with ``slices`` output slices of ``width``, ``adapters`` of them adapted."""
    column_count, is_narrow = min(in_features, width), max(in_features, width) <= MAX_NARROW_WIDTH
    weight_size, token_size = adapters * width * in_features, in_features + adapters * width
    # The multiply-adds of the basis for each element of a token or of a weight.
    depth = {None: 0, "kronecker": math.isqrt(in_features) + math.isqrt(width)}.get(basis, column_count)
    low_rank, passes = 3 * adapters * rank * (in_features + width), (2 if basis is None else 5) * costs.element

    # Each plan's cost is (fixed cost, cost per token).
    direct = (
        LAUNCH_COUNTS["direct"] * costs.launch,
        token_size * (2 * depth + passes) + low_rank + reflect * in_features * 6 * costs.element,
    )
    per_weight = (2 if is_narrow else 3) * depth + 4 * rank + 6 * costs.element + reflect * (depth + 16 * costs.element)
    folded = LAUNCH_COUNTS["folded" if is_narrow else "refolded"] * costs.launch + weight_size * per_weight, weight_size
    fold, stream = _compute_break_even(folded, direct), UNREACHABLE_TOKEN_COUNT
    if basis in (None, "kronecker") and not reflect:
        streamed = (
            LAUNCH_COUNTS["streamed"] * costs.launch + weight_size * (depth + 2 * rank + passes),
            token_size * (depth + costs.element) + low_rank,
        )
        stream = max(_compute_break_even(streamed, direct), _compute_break_even(streamed, folded))
    weight_fits = math.ceil(slices * width * in_features / column_count)
    return Crossovers(min(fold, stream), 0 if is_narrow else weight_fits, weight_fits, stream)


def _compute_break_even(plan: tuple[int, int], other: tuple[int, int]) -> int:
    """Return the token count from which ``plan`` costs no more than ``other``, or 0 if its fixed cost is lower."""
    overhead, saving = plan[0] - other[0], other[1] - plan[1]
    return 0 if overhead <= 0 else math.ceil(overhead / saving) if saving > 0 else UNREACHABLE_TOKEN_COUNT
