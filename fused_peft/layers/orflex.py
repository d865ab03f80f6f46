"""`FusedORFLEXLinear`: one low-rank branch for text tokens and one for image tokens, on orthogonal bases."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fused_peft import reference
from fused_peft.backends import Backend, select_backend
from fused_peft.bases import LazyBasis, get_lazy_basis, modality_bases, row_signs
from fused_peft.layers import mask_scope, weight_cache
from fused_peft.layers.adapter import AdapterLinear, init_linear, init_reflectors
from fused_peft.layers.layer_group import Operands, Preparer
from fused_peft.layers.low_rank_forward import run_low_rank_layer
from fused_peft.layers.options import MAX_RANK, MAX_SEED, Options
from fused_peft.ops.dense import cast, get_accumulation_dtype
from fused_peft.ops.low_rank.torch_backend import apply_input_dropout, draw_dropout_seeds
from fused_peft.ops.orflex import weight_preparation
from fused_peft.triton_kernels.operands import LowRank


@dataclasses.dataclass(frozen=True, kw_only=True)
class ORFLEXOptions(Options):
    rank: int = 32  # of each branch
    reflections: int = 3
    basis: Literal["orthonormal", "kaiming"] | None = "orthonormal"  # None: R reads the whole input
    basis_scale: int = 6  # each branch's basis has basis_scale · rank columns
    mlp: bool = True  # R is Linear, GELU, Linear rather than one matrix
    train_down: bool = True  # False: no R at all, so the down-projection is the frozen basis
    gamma: float = 1.0  # 1: the two bases are orthogonal; 0: they are the same
    layer_index: int = 0  # seeds the signs by which this layer flips the shared basis's rows

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_integer("rank", 1, MAX_RANK)
        self._require_integer("basis_scale", 1, MAX_RANK)
        self._require_integer("layer_index", 0, MAX_SEED)
        self._require_number("gamma", 0, 1)
        self._require_choice("basis", "orthonormal", "kaiming", None)
        self._require_choice("mlp", True, False)
        self._require_choice("train_down", True, False)
        if not self.train_down and (self.basis is None or self.basis_scale != 1 or self.mlp):
            raise ValueError("train_down=False needs a basis, basis_scale=1 and mlp=False")
        if self.basis is None and self.gamma != 1:
            raise ValueError("gamma is the angle between the two bases, and basis=None has none")


class FusedORFLEXLinear(AdapterLinear):
    """``y = x W0 + b + s · R_c(x H* Q_c) B_c`` for a token of modality c, with ``W0``, ``b`` and Q frozen.

    In a parameter whose first dimension is 2, index 0 is the text branch and index 1 the image branch.

    Args:
        in_features, out_features, bias, device, dtype: As for ``nn.Linear``.
        **options: The fields of `ORFLEXOptions`.
    """

    method = "orflex"
    options_class = ORFLEXOptions
    options: ORFLEXOptions
    has_low_rank_path = is_routed = True

    up: Tensor  # B, [2, rank, out]
    down: Tensor | None  # R's first matrix, [2, rank, basis_scale · rank]
    down_bias: Tensor | None
    mix: Tensor | None  # R's second matrix, [2, rank, rank]
    mix_bias: Tensor | None
    reflectors: Tensor | None  # [reflections, in]

    def _configure(self) -> dict[str, tuple[int, ...] | None]:
        options, width = self.options, self.in_features
        rank = options.rank
        columns = width if options.basis is None else options.basis_scale * rank
        self._bases: tuple[LazyBasis, ...] = ()
        if options.basis is not None:
            if 2 * columns > width:
                raise ValueError(_format_basis_width_error(options, width))
            self._bases = (
                get_lazy_basis(modality_bases, options.basis, options.seed, width, columns, options.gamma),
                get_lazy_basis(row_signs, options.seed, options.layer_index, width),
            )
        shared_options = dataclasses.replace(options, layer_index=0, dropout=0)
        self.group_keys[ORFLEXFactors] = repr((width, self.out_features, shared_options))
        return {
            "up": (2, rank, self.out_features),
            "down": (2, rank, columns) if options.train_down else None,
            "down_bias": (2, rank) if options.mlp else None,
            "mix": (2, rank, rank) if options.mlp else None,
            "mix_bias": (2, rank) if options.mlp else None,
            "reflectors": (options.reflections, width) if options.reflections else None,
        }

    def get_frozen_bases(self) -> list[LazyBasis]:
        return list(self._bases)

    def reset_adapter(self) -> None:
        nn.init.zeros_(self.up)
        for weight, bias in ((self.down, self.down_bias), (self.mix, self.mix_bias)):
            if weight is not None:
                init_linear(weight, weight.shape[2])
                init_linear(bias, weight.shape[2])
        init_reflectors(self.reflectors)

    def get_merge_unsupported_reason(self) -> str:
        return "ORFLEX cannot be merged, because its update depends on each token's modality"

    def forward(self, input: Tensor, image_mask: Tensor | None = None) -> Tensor:
        """Apply the base layer and each token's branch.

        Args:
            input: ``[..., in_features]``.
            image_mask: Bool ``[...]``, True at image tokens. None uses the mask of the running model call or
                `fused_peft.image_mask` block.

        Returns:
            ``[..., out_features]``.

        Raises:
            RuntimeError: There is no mask, or its shape does not match ``input``.
        """
        if not self.enabled:
            return self._base_forward(input)
        tensors = self._get_tensors()
        dtype = self._validate_input(input, tensors)
        backend, mask = select_backend(input.device, dtype), get_token_mask(input, image_mask, self.layout.channel_dim)
        if backend == "reference":
            return self._add_to_base(input, self._compute_reference_delta(self._flatten_tokens(input, dtype), mask))
        return run_low_rank_layer(self, input, dtype, backend, mask, can_share=image_mask is None)

    def uses_low_rank_op(self, device: torch.device, tokens: int) -> bool:
        return True

    def build_low_rank_path(self, x: Tensor, backend: Backend) -> LowRank:
        """Return the operands for a call on as many tokens as x has rows, in x's dtype."""
        dropout = self.options.dropout if self.training else 0.0
        seeds = draw_dropout_seeds(x.shape[0], self.in_features, x.device) if dropout else None
        down, up, scales, mlp = weight_cache.get_or_prepare_operands(self, ORFLEXFactors, x.device, x.dtype, backend)
        return LowRank(down, up, scales=scales, mlp=mlp, dropout_seeds=seeds, dropout=dropout)

    def down_projections(self) -> Tensor:
        """Return ``[2, rank, in]``: each branch's ``(H* Q_c R_c)ᵀ``, with the first matrix of an MLP as ``R_c``."""
        dtype = get_accumulation_dtype(self.up.dtype)
        [(down, _, scales, _)] = ORFLEXFactors.prepare([self], [self._get_tensors()], dtype, "torch")
        return down.unflatten(0, (2, -1)).masked_fill(scales.isnan()[:, None, None], torch.nan)

    def _compute_reference_delta(self, x: Tensor, mask: Tensor) -> Tensor:
        """Return the adapter's term of the output for x of ``[tokens, in]``, by the paper's formula."""
        if self.training and (dropout := self.options.dropout):
            x = apply_input_dropout(x, draw_dropout_seeds(x.shape[0], self.in_features, x.device), dropout)
        parameters = {name: tensor.to(x.dtype) for name, tensor in self.get_adapter_parameters().items()}

        def apply_bottleneck(c: int, z: Tensor) -> Tensor:
            if "down" in parameters:
                z = z @ parameters["down"][c].T
            if "mix" in parameters:
                z = nn.functional.gelu(z + parameters["down_bias"][c])
                z = z @ parameters["mix"][c].T + parameters["mix_bias"][c]
            return z

        Q = None
        if self._bases:
            bases, signs = (basis.get_tensor(x.device, x.dtype) for basis in self._bases)
            Q = (bases * signs).mT
        return reference.orflex(x, mask, self.reflectors, Q, apply_bottleneck, parameters["up"], self.options.scale)


class ORFLEXFactors(Preparer):
    """Each layer's ``down``, ``up``, ``scales`` and ``mlp``, with the shapes that `LowRank` documents."""

    is_small = True

    @staticmethod
    def count_bytes(layer: Any, dtype: torch.dtype) -> int:
        return 2 * layer.options.rank * (layer.in_features + layer.out_features) * dtype.itemsize

    @staticmethod
    def prepare(
        layers: Sequence[Any], tensors: Sequence[Mapping[str, Any]], dtype: torch.dtype, backend: Backend
    ) -> Sequence[Operands]:
        first = layers[0]
        up, down, reflectors = (_stack_parameter(tensors, name) for name in ("up", "down", "reflectors"))
        bases = signs = None
        if first._bases:
            bases = first._bases[0].get_tensor(up.device, dtype)
            signs = torch.stack([layer._bases[1].get_tensor(up.device, dtype) for layer in layers])
        down, up, scales = weight_preparation.WEIGHTS(
            weight_preparation.Operands(
                cast(up, dtype), down if down is None else cast(down, dtype), reflectors, bases, signs,
                first.options.scale, backend == "triton",
            ),
        )  # fmt: skip
        mlps: Sequence[Tensor | None] = [None] * len(layers)
        if first.options.mlp:
            parts = [part for t in tensors for part in (t["mix"].flatten(0, 1), t["down_bias"], t["mix_bias"])]
            mlps = torch.cat(parts).chunk(len(layers))
        return list(zip(down.flatten(1, 2).unbind(), up.flatten(1, 2).unbind(), scales.detach(), mlps, strict=True))


def _stack_parameter(tensors: Sequence[Mapping[str, Any]], name: str) -> Any:
    if (first := tensors[0][name]) is None:
        return None
    return first[None].contiguous() if len(tensors) == 1 else torch.stack([t[name] for t in tensors])


def get_token_mask(x: Tensor, explicit_mask: Tensor | None, channel_dim: int = -1) -> Tensor:
    """Return ``explicit_mask``, or else the current scope's mask, as ``[tokens]`` on x's device."""
    mask = mask_scope.get_current_mask() if explicit_mask is None else explicit_mask
    if mask is None:
        raise RuntimeError(
            "ORFLEX does not know which tokens are image tokens. Call the layer with an image_mask, call the "
            "adapted model with input_ids, or call it inside `with fused_peft.image_mask(mask):`"
        )
    if explicit_mask is not None:
        mask_scope.validate_mask(explicit_mask)
    token_shape = (x if channel_dim == -1 else x.movedim(channel_dim, -1)).shape[:-1]
    # Some models flatten batch and sequence before their MLP.
    is_flattened = explicit_mask is None and x.dim() == 2 and mask.numel() == x.shape[0]
    if mask.shape != token_shape and not is_flattened:
        raise RuntimeError(
            f"image_mask has shape {tuple(mask.shape)}, but the input's tokens have shape {tuple(token_shape)}. "
            "ORFLEX cannot route a slice of the sequence, as a tiled or chunked MLP passes it: turn the tiling off, "
            "or call each tile inside `with fused_peft.image_mask(mask_of_the_tile):`"
        )
    return mask.to(x.device).contiguous().flatten()


def _format_basis_width_error(options: ORFLEXOptions, width: int) -> str:
    limits = {"rank": width // (2 * options.basis_scale), "basis_scale": width // (2 * options.rank)}
    advice = " or ".join(f"{name}={value}" for name, value in limits.items() if value)
    advice = advice or (f"rank={width // 2} with basis_scale=1" if width > 1 else "basis=None")
    return (
        f"two bases of rank·basis_scale = {options.rank}·{options.basis_scale} columns do not fit in "
        f"in_features={width}; use at most {advice}"
    )
