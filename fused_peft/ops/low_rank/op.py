"""``y = x W0ᵀ + b + t up`` for up to three layers that share x: the token side of LoRA and of ORFLEX.

See `LowRank` for the symbols. The low-rank term is written first and the base product accumulates into it, in the
forward and in dx, so neither needs a pass of its own for the sum. The gated MLP uses the same steps.
"""

import functools
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_peft.ops.dense import sum_outer_products
from fused_peft.ops.low_rank import torch_backend
from fused_peft.ops.op import Gradients, Op
from fused_peft.triton_kernels.operands import Bottleneck, LowRank

# With more columns, the kernel's short row blocks read more of `down` than of x, and cuBLAS is used where it can be.
_MAX_SHARED_LORA_COLUMNS = 32
# With more columns, the accumulators of three paths do not fit in registers.
_MAX_SHARED_DROPOUT_COLUMNS = 128


class Projection(NamedTuple):
    """One layer. Without ``weight``, the op returns the low-rank term alone and the caller adds the base's output."""

    path: LowRank | None = None
    weight: Tensor | None = None  # [out, in], in x's dtype
    bias: Tensor | None = None


@functools.cache
def _get_backend(use_kernels: bool, columns: int, is_routed: bool) -> ModuleType:
    if use_kernels:
        from fused_peft.triton_kernels import orflex_bottleneck

        if columns <= orflex_bottleneck.MAX_RANK * (2 if is_routed else 1):
            return orflex_bottleneck
    return torch_backend


def _can_share_launch(paths: Sequence[LowRank]) -> bool:
    return len({(path.up.shape[0], path.scales is None, path.mlp is None, path.dropout) for path in paths}) == 1


def compute_bottlenecks(
    x: Tensor, image_mask: Tensor | None, paths: Sequence[LowRank], use_kernels: bool
) -> list[Bottleneck]:
    """Return each path's bottleneck for x of ``[tokens, in]``. Paths with equal options read x once."""
    if len(paths) != 1 and not _can_share_launch(paths):
        return [compute_bottlenecks(x, image_mask, [path], use_kernels)[0] for path in paths]
    first = paths[0]
    columns, is_routed = first.up.shape[0], first.scales is not None
    uses_matmul = not (is_routed or first.dropout) and (len(paths) == 1 or columns > _MAX_SHARED_LORA_COLUMNS)
    backend = _get_backend(use_kernels and not uses_matmul, columns, is_routed)
    bottlenecks = backend.compute_bottlenecks(x, image_mask, paths)
    for path, bottleneck in zip(paths, bottlenecks, strict=True):
        if path.bottleneck_mask is not None:
            bottleneck.t.mul_(path.bottleneck_mask)
    return bottlenecks


def compute_bottleneck_gradients(
    dy: Tensor, image_mask: Tensor | None, path: LowRank, z: Tensor | None, use_kernels: bool
) -> tuple[Tensor, Tensor | None]:
    """Return dz, the gradient of ``dropout(x) downᵀ``, and that of ``path.mlp``, from dy of ``[tokens, out]``."""
    if path.scales is not None:
        return _get_backend(use_kernels, path.up.shape[0], True).compute_bottleneck_gradients(dy, image_mask, path, z)
    dt = dy.mm(path.up.T)
    return dt if path.bottleneck_mask is None else dt.mul_(path.bottleneck_mask), None


def _compute_input_gradients(
    x: Tensor, dzs: list[Tensor], paths: list[LowRank], needs_dx: bool, needs_ddown: bool, use_kernels: bool
) -> tuple[Tensor | None, Sequence[Tensor | None]]:
    """Return the paths' share of dx, and each path's ddown."""
    if any(map(operator.attrgetter("dropout"), paths)):
        columns = paths[0].up.shape[0]
        if len(paths) == 1 or (columns <= _MAX_SHARED_DROPOUT_COLUMNS and _can_share_launch(paths)):
            backend = _get_backend(use_kernels, columns, paths[0].scales is not None)
            return backend.compute_dropout_gradients(x, dzs, paths, needs_dx)
        dx, first = _compute_input_gradients(x, dzs[:1], paths[:1], needs_dx, needs_ddown, use_kernels)
        other_dx, others = _compute_input_gradients(x, dzs[1:], paths[1:], needs_dx, needs_ddown, use_kernels)
        return None if dx is None or other_dx is None else dx.add_(other_dx), [*first, *others]
    if len(paths) == 1:
        return dzs[0].mm(paths[0].down) if needs_dx else None, [dzs[0].T.mm(x) if needs_ddown else None]
    dz = torch.cat(dzs, 1)
    dx = dz.mm(torch.cat([path.down for path in paths])) if needs_dx else None
    return dx, dz.T.mm(x).split_with_sizes([path.down.shape[0] for path in paths]) if needs_ddown else [None] * len(
        paths
    )


def compute_projection_gradients(
    x: Tensor,
    image_mask: Tensor | None,
    projections: Mapping[str, tuple[Projection, Bottleneck | None, Tensor]],
    needs_grad: Collection[str],
    use_kernels: bool,
) -> dict[str, Tensor | None]:
    """Back-propagate through projections that share x.

    Args:
        x: ``[tokens, in]``, contiguous.
        image_mask: Bool ``[tokens]``, for ORFLEX paths.
        projections: By operand name, each projection with its bottleneck and its contiguous dy of ``[tokens, out]``.
        needs_grad: The dotted paths of the operands that need a gradient, such as ``"q.path.down"``.
        use_kernels: Whether to use the Triton kernels.

    Returns:
        The gradients by dotted path.
    """
    grads: dict[str, Tensor | None] = {}
    down_names, dzs, paths, dx = [], [], [], None
    for name, ((path, _, _), bottleneck, dy) in projections.items():
        if f"{name}.weight" in needs_grad:
            grads[f"{name}.weight"] = sum_outer_products(dy, x)
        if f"{name}.bias" in needs_grad:
            grads[f"{name}.bias"] = dy.sum(0)
        if path is not None and bottleneck is not None:
            dz, grads[f"{name}.path.mlp"] = compute_bottleneck_gradients(
                dy, image_mask, path, bottleneck.z, use_kernels
            )
            if f"{name}.path.up" in needs_grad:
                grads[f"{name}.path.up"] = bottleneck.t.T.mm(dy)
            down_names.append(f"{name}.path.down")
            dzs.append(dz)
            paths.append(path)
    if paths:
        needs_ddown = not set(down_names).isdisjoint(needs_grad)
        dx, ddowns = _compute_input_gradients(x, dzs, paths, "x" in needs_grad, needs_ddown, use_kernels)
        grads.update(zip(down_names, ddowns, strict=True))
    for (_, weight, _), _, dy in projections.values() if "x" in needs_grad else ():
        if weight is not None:
            dx = dy.mm(weight) if dx is None else dx.addmm_(dy, weight)
    return grads | {"x": dx}


def flatten_bottlenecks(bottlenecks: Sequence[Bottleneck]) -> list[Tensor]:
    """Return the tensors that an op saves for these bottlenecks."""
    return [tensor for bottleneck in bottlenecks for tensor in bottleneck if tensor is not None]


def load_bottlenecks(saved: Iterator[Tensor], paths: Sequence[LowRank | None]) -> list[Bottleneck | None]:
    """The inverse of `flatten_bottlenecks`, with None for a layer without a path."""
    return [path and Bottleneck(next(saved), None if path.mlp is None else next(saved)) for path in paths]


def allocate_bottlenecks(template: Tensor, paths: Sequence[LowRank]) -> list[Tensor]:
    """Return empty tensors like the paths' saved bottlenecks, with the tokens, dtype and device of ``template``."""
    widths = [
        tensor.shape[axis] for path in paths for tensor, axis in ((path.up, 0), (path.mlp, 1)) if tensor is not None
    ]
    return [template.new_empty(template.shape[0], width) for width in widths]


class LayerOperands(NamedTuple):
    x: Tensor  # [tokens, in], contiguous
    image_mask: Tensor | None  # bool [tokens]: true for an image token
    use_kernels: bool
    first: Projection


class PairOperands(NamedTuple):
    x: Tensor
    image_mask: Tensor | None
    use_kernels: bool
    first: Projection
    second: Projection


class TripleOperands(NamedTuple):
    x: Tensor
    image_mask: Tensor | None
    use_kernels: bool
    first: Projection
    second: Projection
    third: Projection


def _forward(operands: Any) -> list[Tensor]:
    x, image_mask, use_kernels, *projections = operands
    bottlenecks, outputs = compute_bottlenecks(x, image_mask, [path for path, _, _ in projections], use_kernels), []
    for (path, weight, bias), (t, _) in zip(projections, bottlenecks, strict=True):
        y = t.mm(path.up) if bias is None else torch.addmm(bias, t, path.up)
        outputs.append(y if weight is None else y.addmm_(x, weight.T))
    return outputs + flatten_bottlenecks(bottlenecks)


def _backward(dys: Any, operands: Any, saved: Sequence[Tensor], needs_grad: Collection[str]) -> Gradients:
    x, image_mask, use_kernels, *projections = operands
    bottlenecks, used = load_bottlenecks(iter(saved), [path for path, _, _ in projections]), {}
    dys = dys if len(projections) > 1 else [dys]
    for name, projection, bottleneck, dy in zip(operands._fields[3:], projections, bottlenecks, dys, strict=True):
        if dy is not None:
            used[name] = projection, bottleneck, dy.contiguous()
    return dict.fromkeys(needs_grad) | compute_projection_gradients(x, image_mask, used, needs_grad, use_kernels)


def _allocate_outputs(operands: Any) -> list[Tensor]:
    x, paths = operands.x, [path for path, _, _ in operands[3:]]
    return [x.new_empty(x.shape[0], path.up.shape[1]) for path in paths] + allocate_bottlenecks(x, paths)


_OPERAND_TYPES: list[Any] = [LayerOperands, PairOperands, TripleOperands]
_OPS = [
    Op(f"low_rank_{count}", operand_type, _forward, _backward, _allocate_outputs, count, materialize_grads=False)
    for count, operand_type in enumerate(_OPERAND_TYPES, 1)
]


def apply_projections(
    x: Tensor, image_mask: Tensor | None, projections: Sequence[Projection], use_kernels: bool
) -> Sequence[Tensor]:
    """Run one to three projections of the same input as one differentiable op.

    Args:
        x: ``[tokens, in]``, contiguous.
        image_mask: Bool ``[tokens]``, true for an image token; None if no path is ORFLEX's.
        projections: The layers, each with a path.
        use_kernels: Whether to use the Triton kernels.

    Returns:
        Each projection's ``[tokens, out]``.
    """
    index = len(projections) - 1
    outputs = _OPS[index](_OPERAND_TYPES[index](x, image_mask, use_kernels, *projections))
    return outputs if index else [outputs]
