"""What a Triton launch costs beyond one pass over its tensor arguments, by kernel name."""

from collections.abc import Callable
from typing import Any, NamedTuple

Arguments = dict[str, Any]  # of one launch, by parameter name


class KernelCost(NamedTuple):
    multiply_adds: Callable[[Arguments], float] = lambda a: 0
    # The operands that the kernel both reads and writes. A tensor that is passed twice is counted twice anyway.
    in_place: Callable[[Arguments], tuple[str, ...]] = lambda a: ()


def _count_fold(a: Arguments) -> float:
    adapted_elements = a["out_ptr"].numel() // a["SLICE_COUNT"] * a["ADAPTER_COUNT"]
    columns = a["J"] if "J" in a else a["COLUMN_COUNT"] / (2 if a["SYMMETRIC"] else 1)  # J: the Kronecker basis
    return adapted_elements * (columns + a["RANK"])


def _count_expand(a: Arguments) -> float:
    return a["token_count"] * a["ADAPTER_COUNT"] * a["WIDTH"] * (a["COLUMN_COUNT"] + a["RANK"])


def _count_stream(a: Arguments) -> float:
    rotations = a["I"] * (a["D"] * (a["C"] + a["J"]) + a["B"] * (a["A"] + a["J"]))
    return a["token_count"] * a["ADAPTER_COUNT"] * (rotations + 2 * a["RANK"] * (a["A"] * a["B"] + a["C"] * a["D"]))


def _count_activation(a: Arguments) -> float:
    return a["tokens"] * a["WIDTH"] * (a["G_COLUMNS"] + a["U_COLUMNS"] + (a["down_ptr"] is not None) * a["H_COLUMNS"])


# A kernel that is not listed is assumed to be bound by memory and to update nothing in place.
KERNEL_COSTS = {
    # SRSA
    "fold_kernel": KernelCost(_count_fold),
    "unfold_kernel": KernelCost(lambda a: a["g_ptr"].numel() * (a["COLUMN_COUNT"] + 2 * a["RANK"])),
    "project_kernel": KernelCost(lambda a: a["token_count"] * a["IN"] * (a["COLUMN_COUNT"] + a["TOTAL_RANK"])),
    "expand_kernel": KernelCost(_count_expand, lambda a: ("y_ptr",) if a["ACCUMULATE"] else ()),
    "expand_backward_kernel": KernelCost(_count_expand),
    "kronecker_fold_kernel": KernelCost(_count_fold),
    "kronecker_stream_kernel": KernelCost(_count_stream),
    # ORFLEX, LoRA and the gated MLP
    "bottleneck_kernel": KernelCost(lambda a: a["tokens"] * sum(down.numel() for down in a["down_ptrs"])),
    "bottleneck_backward_kernel": KernelCost(lambda a: a["tokens"] * a["up_ptr"].numel()),
    "dropout_backward_kernel": KernelCost(lambda a: 2 * a["tokens"] * sum(down.numel() for down in a["down_ptrs"])),
    "activate_kernel": KernelCost(_count_activation),
    "activate_backward_kernel": KernelCost(lambda a: _count_activation(a) * (1 if a["partial_ptr"] is None else 2)),
    # Liger
    "_triton_rope": KernelCost(in_place=lambda a: ("q_ptr", "k_ptr")),
    "_swiglu_backward_kernel": KernelCost(in_place=lambda a: ("a_ptr", "b_ptr")),
}
