"""The two papers' analyses of an adapter, computed in fp64 on the CPU, and plots of them."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor, nn

from fused_peft import reference
from fused_peft.compat.distributed import gather_to_cpu
from fused_peft.layers.adapter import AdapterLinear
from fused_peft.layers.orflex import FusedORFLEXLinear
from fused_peft.layers.srsa import FusedSRSALinear
from fused_peft.models.state.named_tensors import get_adapter_layers

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Layer = TypeVar("Layer", bound=AdapterLinear)


def best_diagonal(W: Tensor, left: Tensor, right: Tensor | None = None) -> Tensor:
    """Compute the λ that minimizes ``‖W − L diag(λ) Rᵀ‖``.

    For an orthonormal basis this is SRSA's Theorem 3.1 as stated in its proof: ``λ = diag(RᵀWR)``.

    Args:
        W: ``[..., in, out]``.
        left: L, ``[in, k]``.
        right: R, ``[out, k]``; by default L.

    Returns:
        λ, ``[..., k]``.

    Raises:
        ValueError: If the shapes do not match, or an entry is not finite.
    """
    W, L = _to_finite_float64(W), _to_finite_float64(left)
    R = L if right is None else _to_finite_float64(right)
    if L.dim() != 2 or R.dim() != 2 or L.shape[1] != R.shape[1] or W.shape[-2:] != (len(L), len(R)):
        shapes = ", ".join(str(tuple(matrix.shape)) for matrix in (W, L, R))
        raise ValueError(f"W must be [in, out] for bases [in, k] and [out, k], got {shapes}")
    projections = (L * (W @ R)).sum(-2)
    return torch.linalg.solve((L.T @ L) * (R.T @ R), projections[..., None])[..., 0]


def best_lambda(layer: FusedSRSALinear, delta_weight: Tensor) -> Tensor:
    """Compute the value of ``layer.lam`` whose basis term is nearest to ``delta_weight``.

    Args:
        layer: An SRSA layer with a basis.
        delta_weight: ``[out_features, in_features]``.

    Returns:
        A tensor with the shape of ``layer.lam``.

    Raises:
        TypeError: If ``layer`` is not a `FusedSRSALinear`.
        ValueError: If ``layer`` has no basis, or ``delta_weight`` has another shape.
    """
    if not isinstance(layer, FusedSRSALinear):
        raise TypeError(f"expected a FusedSRSALinear, got {type(layer).__name__}")
    if delta_weight.shape != (shape := (layer.out_features, layer.in_features)):
        raise ValueError(
            f"delta_weight must be shaped like the layer's weight, {shape}, got {tuple(delta_weight.shape)}"
        )
    left, right = layer.dense_bases(torch.device("cpu"), torch.float64)
    if layer.reflectors is not None:
        left = reference.householder_product(_to_finite_float64(layer.reflectors).flip(0), left.T).T  # H* L
    blocks = _to_finite_float64(delta_weight).unflatten(0, (layer.options.slices, -1))
    return best_diagonal(blocks[list(layer.options.chosen_slices)].mT, left, right)


@dataclasses.dataclass(frozen=True)
class PrincipalAngles:
    """The principal angles between two subspaces, in ascending order."""

    cosines: Tensor

    @property
    def degrees(self) -> Tensor:
        return self.cosines.acos().rad2deg()

    @property
    def alpha(self) -> float:
        """ORFLEX's α, the 2-norm of the cosines: 0 for orthogonal subspaces, √rank for equal ones."""
        return self.cosines.norm().item()


@dataclasses.dataclass(frozen=True)
class BranchAngles:
    """The angles between an ORFLEX layer's text and image updates, which are ``[in, out]`` as in the paper."""

    column_space: PrincipalAngles  # the paper's U, in the input space
    row_space: PrincipalAngles  # the paper's V, in the output space; empty while B is zero


def principal_angles(first: Tensor, second: Tensor) -> PrincipalAngles:
    """Compute the angles between the column spaces of two matrices (ORFLEX, equation 7).

    Args:
        first: ``[rows, m]``.
        second: ``[rows, n]``.

    Returns:
        One angle for each dimension of the smaller space.

    Raises:
        ValueError: If the row counts differ, or an entry is not finite.
    """
    if first.dim() != 2 or second.dim() != 2 or len(first) != len(second):
        raise ValueError(
            f"expected two matrices with equal row counts, got {tuple(first.shape)} and {tuple(second.shape)}"
        )
    return PrincipalAngles(
        torch.linalg.svdvals(_compute_column_basis(first).T @ _compute_column_basis(second)).clamp(max=1)
    )


def _compute_column_basis(matrix: Tensor) -> Tensor:
    """Return an orthonormal basis of the columns, omitting directions at the level of fp32 rounding error."""
    U, singular_values, _ = torch.linalg.svd(_to_finite_float64(matrix), full_matrices=False)
    return U[:, singular_values > 8 * torch.finfo(torch.float32).eps * singular_values[:1]]


@torch.no_grad()
def branch_angles(model: nn.Module) -> dict[str, BranchAngles]:
    """Compute the principal angles between the two branches of each ORFLEX layer (ORFLEX, Figure 3).

    Args:
        model: An adapted model, or one layer.

    Returns:
        The angles by layer name.

    Raises:
        ValueError: If ``model`` has no ORFLEX layer.
    """
    return {
        name: BranchAngles(principal_angles(*layer.down_projections().mT), principal_angles(*layer.up.mT))
        for name, layer in _get_layers_of_class(model, FusedORFLEXLinear).items()
    }


def pairwise_angles(matrix: Tensor) -> Tensor:
    """Compute the angle between each pair of columns. Pairs with a zero column are omitted.

    Args:
        matrix: ``[..., rows, columns]``.

    Returns:
        Degrees, ``[pair_count]``.

    Raises:
        ValueError: If an entry is not finite.
    """
    columns = _to_finite_float64(matrix)
    columns = columns / columns.norm(dim=-2, keepdim=True)
    first, second = torch.triu_indices(matrix.shape[-1], matrix.shape[-1], 1)
    cosines = (columns.mT @ columns)[..., first, second].flatten()
    return cosines[~cosines.isnan()].clamp(-1, 1).acos().rad2deg()


@dataclasses.dataclass(frozen=True)
class ColumnAngles:
    """Degrees between the columns of ``W_down``, and of ``W_up``, within each of a layer's adapters."""

    down: Tensor
    up: Tensor


def column_angles(model: nn.Module) -> dict[str, ColumnAngles]:
    """Compute the angles between the columns of each SRSA or LoRA layer (SRSA, Figure 1a).

    Args:
        model: An adapted model, or one layer.

    Returns:
        The angles by layer name, for the layers of rank 2 or more.

    Raises:
        ValueError: If ``model`` has no such layer.
    """
    angles = {
        name: ColumnAngles(pairwise_angles(gather_to_cpu(layer.down).mT), pairwise_angles(gather_to_cpu(layer.up).mT))
        for name, layer in _get_layers_of_class(model, FusedSRSALinear).items()
        if layer.down is not None and layer.up is not None and layer.options.rank > 1
    }
    if not angles:
        raise ValueError("angles between columns need an adapter of rank 2 or more")
    return angles


def plot_branch_angles(angles: Mapping[str, BranchAngles], axes: "Axes | None" = None) -> "Axes":
    """Draw box plots of α over the layers, for the column spaces and the row spaces.

    Args:
        angles: The result of `branch_angles`.
        axes: The axes to draw on; by default those of a new figure.

    Returns:
        The axes.
    """
    axes = axes or _create_axes()
    columns, rows = [a.column_space.alpha for a in angles.values()], [a.row_space.alpha for a in angles.values()]
    axes.boxplot([columns, rows])
    axes.set(xticklabels=["column spaces (U)", "row spaces (V)"], ylabel="α, the norm of the cosines")
    return axes


def plot_column_angles(angles: Mapping[str, ColumnAngles], axes: "Axes | None" = None) -> "Axes":
    """Draw histograms of the angles in all layers, for the down- and the up-projections.

    Args:
        angles: The result of `column_angles`.
        axes: The axes to draw on; by default those of a new figure.

    Returns:
        The axes.
    """
    axes = axes or _create_axes()
    for side in ("down", "up"):
        degrees = torch.cat([getattr(layer, side) for layer in angles.values()])
        axes.hist(degrees.numpy(), bins=90, range=(0, 180), alpha=0.6, label=f"{side}-projection")
    axes.set(xlabel="angle between two columns (degrees)", ylabel="pairs")
    axes.legend()
    return axes


def _create_axes() -> "Axes":
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plotting needs matplotlib: pip install 'fused-peft[plot]'") from error
    return pyplot.subplots()[1]


def _get_layers_of_class(model: nn.Module, layer_class: type[Layer]) -> dict[str, Layer]:
    if not (
        layers := {name: layer for name, layer in get_adapter_layers(model).items() if isinstance(layer, layer_class)}
    ):
        raise ValueError(f"this {type(model).__name__} has no {layer_class.__name__}")
    return layers


def _to_finite_float64(tensor: Tensor) -> Tensor:
    tensor = gather_to_cpu(tensor).double()
    if not tensor.isfinite().all():
        raise ValueError("the matrix contains NaN or infinity")
    return tensor
