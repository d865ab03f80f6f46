"""Factorizes an SRSA update into the two matrices of a plain LoRA, exactly or at a lower rank."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_peft import reference
from fused_peft.layers.srsa import FusedSRSALinear


class LoRAFactors(NamedTuple):
    """The weight update is ``scale * up @ down``."""

    up: Tensor  # [out_features, rank]
    down: Tensor  # [rank, in_features]
    scale: float = 1.0

    @property
    def rank(self) -> int:
        return len(self.down)

    def convert(self, rank: int, scale: float) -> "LoRAFactors":
        """Return the same update with this ``scale``, padded with zeros to this ``rank``."""
        up, padding = self.up if scale == self.scale else self.up * (self.scale / scale), rank - self.rank
        return LoRAFactors(F.pad(up, (0, padding)), F.pad(self.down, (0, 0, 0, padding)), scale)

    def compute_squared_norm(self) -> float:
        """Return the squared Frobenius norm of the update, without forming it."""
        return self.scale**2 * ((self.up.T @ self.up) * (self.down @ self.down.T)).sum().item()

    def truncate_to_rank(self, rank: int) -> tuple["LoRAFactors", float]:
        """Return the nearest update of at most ``rank``, and the squared Frobenius norm of the residual."""
        if self.rank <= rank:
            return self, 0.0
        (up_q, up_r), (down_q, down_r) = torch.linalg.qr(self.up), torch.linalg.qr(self.down.T)
        u, singular_values, vh = torch.linalg.svd(up_r @ down_r.T, full_matrices=False)
        roots = singular_values[:rank].sqrt()  # an even split keeps both factors in the range of half precision
        nearest = LoRAFactors(up_q @ u[:, :rank] * roots, roots[:, None] * vh[:rank] @ down_q.T, self.scale)
        return nearest, self.scale**2 * singular_values[rank:].square().sum().item()


@torch.no_grad()
def compute_exact_factors(layer: FusedSRSALinear) -> LoRAFactors:
    """Return factors whose update is ``layer.delta_weight()``."""
    options = layer.options
    slice_width, slice_indices = layer.out_features // options.slices, options.chosen_slices
    if options.basis is None and layer.up is not None and layer.down is not None:
        up = layer.up.new_zeros(options.slices, slice_width, len(slice_indices), options.rank)
        for adapter_index, slice_index in enumerate(slice_indices):
            up[slice_index, :, adapter_index] = layer.up[adapter_index].T
        down = layer.down.flatten(0, 1)
        if layer.reflectors is not None:
            down = reference.householder_product(layer.reflectors.flip(0), down)
        return LoRAFactors(up.view(layer.out_features, -1), down, options.scale)
    # With a basis the update has full rank, so the smallest factors are the update itself and an identity matrix.
    delta = layer.delta_weight()
    rows = torch.arange(layer.out_features, device=delta.device).view(-1, slice_width)[list(slice_indices)].flatten()
    if layer.in_features <= len(rows):
        return LoRAFactors(delta, torch.eye(layer.in_features).to(delta))
    up = delta.new_zeros(layer.out_features, len(rows))
    up[rows] = torch.eye(len(rows)).to(delta)
    return LoRAFactors(up, delta[rows])
