"""The papers' formulas in plain PyTorch, and peft's LoRA.

Adapters are in the dtype of the base, so the baselines need no casts.
"""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

import fused_peft as fp


def reflect_sequentially(u: Tensor, x: Tensor) -> Tensor:
    for vector in nn.functional.normalize(u, dim=1).to(x.dtype):
        x = torch.addcmul(x, (x @ vector).unsqueeze(-1), vector, value=-2)
    return x


def reflect_compact_wy(u: Tensor, x: Tensor) -> Tensor:
    u = nn.functional.normalize(u.float(), dim=1)
    inverse_t = (u @ u.T).triu(1) + torch.eye(len(u), device=u.device) / 2
    return torch.addmm(
        x, x @ u.T.to(x.dtype), torch.linalg.solve_triangular(inverse_t, u, upper=True).to(x.dtype), alpha=-1
    )


def _copy_parameter(tensor: Tensor | None, like: Tensor) -> nn.Parameter | None:
    return None if tensor is None else nn.Parameter(tensor.detach().to(like.dtype, copy=True))


class PaperSRSA(nn.Module):
    """Equation 7 with a fused layer's values. Slices share the products on the input side."""

    left: Tensor
    right: Tensor

    def __init__(self, layer: fp.FusedSRSALinear) -> None:
        super().__init__()
        weight = layer.base_weight
        self.weight, self.bias = weight, layer.bias
        self.lam, self.down, self.up, self.u = (
            _copy_parameter(tensor, weight) for tensor in (layer.lam, layer.down, layer.up, layer.reflectors)
        )
        self.scale, self.slices, self.dropout = layer.options.scale, layer.options.slices, layer.options.dropout
        for name, basis in zip(("left", "right"), layer.dense_bases(weight.device, weight.dtype), strict=True):
            self.register_buffer(name, basis)

    def forward(self, x: Tensor) -> Tensor:
        y = nn.functional.linear(x, self.weight, self.bias)
        if self.u is not None:
            x = reflect_sequentially(self.u, x)
        assert self.lam is not None
        spectral = self._apply_dropout(x @ self.left)
        delta = (spectral * self.lam if self.slices == 1 else spectral.unsqueeze(-2) * self.lam) @ self.right.T
        if self.down is not None and self.up is not None:
            low = self._apply_dropout(x @ self.down.flatten(0, 1).T)
            low = low if self.scale == 1 else low * self.scale
            y = y + low @ (self.up[0] if self.slices == 1 else torch.block_diag(*self.up))
        return y + delta.view(y.shape)

    def _apply_dropout(self, t: Tensor) -> Tensor:
        return nn.functional.dropout(t, self.dropout, self.training) if self.dropout else t


@dataclasses.dataclass
class ImageMaskHolder:
    """The mask that all of a model's `PaperORFLEX` layers read."""

    is_image: Tensor | None = None

    def track_input_ids(self, embedding: nn.Module, image_token_id: int) -> None:
        embedding.register_forward_pre_hook(lambda _, args: setattr(self, "is_image", args[0] == image_token_id))


class PaperORFLEX(nn.Module):
    """Equations 11 and 12 with a fused layer's values: both branches on all tokens, then a selection by the mask."""

    bases: Tensor

    def __init__(self, layer: fp.FusedORFLEXLinear, mask_holder: ImageMaskHolder) -> None:
        super().__init__()
        self.mask_holder = mask_holder
        weight = layer.base_weight
        self.weight, self.bias = weight, layer.bias
        self.u = _copy_parameter(layer.reflectors, weight)
        self.scale, self.dropout = layer.options.scale, layer.options.dropout
        bases, signs = (basis.get_tensor(weight.device, weight.dtype) for basis in layer.get_frozen_bases())
        self.register_buffer("bases", bases * signs)
        self.branches = nn.ModuleList()
        for branch in (0, 1):
            stages = [_copy_branch_linear(layer.down, layer.down_bias, branch, weight)]
            if layer.mix is not None:
                stages += [nn.GELU(), _copy_branch_linear(layer.mix, layer.mix_bias, branch, weight)]
            self.branches.append(nn.Sequential(*stages, _copy_branch_linear(layer.up.mT, None, branch, weight)))

    def forward(self, x: Tensor) -> Tensor:
        mask = self.mask_holder.is_image
        assert mask is not None
        y = nn.functional.linear(x, self.weight, self.bias)
        if self.dropout:
            x = nn.functional.dropout(x, self.dropout, self.training)
        if self.u is not None:
            x = reflect_sequentially(self.u, x)
        text, image = (branch(x @ basis.T) for branch, basis in zip(self.branches, self.bases, strict=True))
        return y.add(torch.where(mask.unsqueeze(-1), image, text), alpha=self.scale)


def _copy_branch_linear(weight: Any, bias: Any, branch: int, like: Tensor) -> nn.Module:
    linear = nn.Linear(weight.shape[2], weight.shape[1], bias is not None, like.device, like.dtype)
    linear.load_state_dict({"weight": weight[branch]} | ({} if bias is None else {"bias": bias[branch]}))
    return linear


def make_paper_layer(layer: Any, mask_holder: ImageMaskHolder) -> nn.Module:
    return PaperSRSA(layer) if isinstance(layer, fp.FusedSRSALinear) else PaperORFLEX(layer, mask_holder)


def copy_sharing_weights(model: nn.Module) -> nn.Module:
    """A frozen copy that shares the weights, so that many contenders fit in memory."""
    # A subclass, such as a quantized weight, is shared as it is.
    memo = {id(p): nn.Parameter(p.data, False) if type(p) is nn.Parameter else p for p in model.parameters()}
    return copy.deepcopy(model, memo)


def copy_with_paper_layers(base: nn.Module, layers: Mapping[str, Any], mask_holder: ImageMaskHolder) -> nn.Module:
    """A copy of ``base`` in which the paper's formula replaces each of the fused ``layers``."""
    model = copy_sharing_weights(base)
    for name, layer in layers.items():
        model.set_submodule(name, make_paper_layer(layer, mask_holder))
    return model


def copy_with_peft_lora(base: nn.Module, layers: Mapping[str, Any]) -> nn.Module:
    """A copy of ``base`` with peft's LoRA on ``layers``, at their rank but at least peft's default of 8."""
    import peft

    options = next(iter(layers.values())).options
    rank = max(8, options.rank)
    config = peft.LoraConfig(r=rank, lora_alpha=rank, lora_dropout=options.dropout, target_modules=list(layers))
    model = peft.get_peft_model(copy_sharing_weights(base), config).base_model.model
    for name, layer in layers.items():
        model.get_submodule(name).to(layer.weight.dtype)
    return model
