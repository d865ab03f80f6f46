"""`FusedSRSALinear`: LoRA plus a trainable diagonal in a frozen random basis."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

import torch
from torch import Tensor, nn

from fused_peft import reference
from fused_peft.backends import Backend, select_backend
from fused_peft.bases import LazyBasis, get_lazy_basis_tuple
from fused_peft.layers import base_layers, weight_cache
from fused_peft.layers.adapter import AdapterLinear, init_linear, init_reflectors
from fused_peft.layers.layer_group import Operands, Preparer
from fused_peft.layers.lora_factors import LoRAFactors
from fused_peft.layers.low_rank_forward import run_low_rank_layer
from fused_peft.layers.srsa_options import SRSAOptions, choose_bases
from fused_peft.ops import dense, linear
from fused_peft.ops.dense import cast, get_accumulation_dtype
from fused_peft.ops.low_rank.torch_backend import apply_input_dropout, draw_dropout_seeds
from fused_peft.ops.srsa import op as srsa_op
from fused_peft.ops.srsa import plan as srsa_plan
from fused_peft.ops.srsa.plan import Plan
from fused_peft.triton_kernels.operands import Bases, LowRank, SliceLayout, SRSAOperands

# One fold serves every token of `generate`, so its plan is that of a call on this many tokens.
GENERATED_TOKENS = 1024
# Plain LoRA on a wider input never folds by default: a pass over the weight then costs more than the launches saved.
MAX_FOLDED_LORA_FEATURES = 1024
# A decoding step has one token for each sequence, or a few with speculative decoding.
MAX_DECODING_LENGTH = 16


class FusedSRSALinear(AdapterLinear):
    """``y = x W0 + b + x H* (s A B + L diag(λ) Rᵀ)``, with ``W0``, ``b``, L and R frozen.

    Args:
        in_features, out_features, bias, device, dtype: As for ``nn.Linear``.
        **options: The fields of `SRSAOptions`.
    """

    method = "srsa"
    options_class = SRSAOptions
    options: SRSAOptions

    lam: Tensor | None  # λ, [adapters, columns]
    down: Tensor | None  # Aᵀ, [adapters, rank, in]
    up: Tensor | None  # B, [adapters, rank, out / slices]
    reflectors: Tensor | None  # [reflections, in]

    _plan: Plan | None = None

    def _configure(self) -> dict[str, tuple[int, ...] | None]:
        options, in_features = self.options, self.in_features
        width, remainder = divmod(self.out_features, options.slices)
        if remainder:
            raise ValueError(f"slices={options.slices} does not divide out_features={self.out_features}")
        indices = options.chosen_slices
        adapter_count = len(indices)
        step = indices[1] - indices[0] if adapter_count > 1 else 1
        self._slice_layout = SliceLayout(in_features, width, options.slices, adapter_count, indices[0], step)
        self._bases, self._column_count = choose_bases(options, in_features, width)
        self._has_symmetric_bases = self._bases[0] is self._bases[1] and self._bases[2] is self._bases[3]
        self._is_plain_lora = self.has_low_rank_path = options.is_plain_lora
        self._scale, self._basis_tuple = options.scale, get_lazy_basis_tuple(*self._bases)
        shape = in_features, width, options.slices, adapter_count, options.rank, options.basis, options.reflections > 0
        self._crossovers = {
            device_type: tuple(srsa_plan.compute_crossovers(costs, *shape))
            for device_type, costs in srsa_plan.COSTS.items()
        }
        if self._is_plain_lora:
            self.group_keys[LoRAFactors] = options.scale
        if self.has_plain_base:
            # Layers whose slices are all adapted can be concatenated, even if their slice counts differ.
            layout = (in_features, width) if adapter_count == options.slices else self._slice_layout
            bases = [basis.name for basis in self.get_frozen_bases()]
            self.group_keys[FoldedWeights] = repr((layout, options.rank, bases, options.scale, options.reflections))
        return {
            "lam": (adapter_count, self._column_count) if options.basis else None,
            "down": (adapter_count, options.rank, in_features) if options.rank else None,
            "up": (adapter_count, options.rank, width) if options.rank else None,
            "reflectors": (options.reflections, in_features) if options.reflections else None,
        }

    def get_frozen_bases(self) -> list[LazyBasis]:
        return [basis for basis in self._bases if basis is not None]

    def reset_adapter(self) -> None:
        for parameter in (self.lam, self.up):
            if parameter is not None:
                nn.init.zeros_(parameter)
        init_linear(self.down, self.in_features)
        init_reflectors(self.reflectors)

    @property
    def plan(self) -> Plan | None:
        """The plan to use wherever it is supported, or None to select the plan with the lowest estimated cost."""
        return self._plan

    @plan.setter
    def plan(self, plan: Plan | None) -> None:
        if plan not in (*get_args(Plan), None):
            raise ValueError(f"plan must be one of {get_args(Plan)} or None, got {plan!r}")
        if plan == "streamed" and (self.options.basis not in (None, "kronecker") or self.options.reflections):
            raise ValueError("the streamed plan needs a Kronecker basis or none, and no reflections")
        self._plan, self.has_low_rank_path = plan, self._is_plain_lora and plan is None

    def plan_for(self, device: torch.device, tokens: int) -> Plan:
        """Return the plan of a call on ``tokens`` tokens on ``device``."""
        if self.training and self.options.dropout:
            return "direct"
        if self.has_low_rank_path and self.in_features > MAX_FOLDED_LORA_FEATURES:
            return "direct"
        fold_from, save_from, fits_from, stream_from = self._crossovers["cpu" if device.type == "cpu" else "gpu"]
        if not self.has_plain_base:  # only a quantized weight can be folded, and the backward saves the result
            is_folded = self._plan == "folded" or (self._plan is None and tokens >= max(fold_from, fits_from))
            return "folded" if is_folded and base_layers.get_dequantizer(self.base_layer) is not None else "direct"
        if self._plan is not None:
            return self._plan
        if tokens < fold_from:
            return "direct"
        return "streamed" if tokens >= stream_from else "folded" if tokens >= save_from else "refolded"

    def forward(self, input: Tensor) -> Tensor:
        """Return ``[..., out_features]`` for an ``input`` of ``[..., in_features]``."""
        if not self.enabled:
            return self._base_forward(input)
        # All but the first layer of a group find their folded weight in the cache. F.linear then validates the input.
        is_in_call = weight_cache.state.cache is not None
        cached = is_in_call and weight_cache.get_cached_operands(self, FoldedWeights)
        if cached and cached[1] is None and self.base_layer is None:
            bias = self._parameters["bias"] if "bias" in self._parameters else self.bias
            return nn.functional.linear(input, cached[0], bias)

        tensors = self._get_tensors()
        dtype, device = self._validate_input(input, tensors), input.device
        if input.is_nested or input.layout is not torch.strided:
            if (weight := self._compute_adapted_weight()) is None or self.base_layer is not None:
                raise RuntimeError("a nested or sparse input needs dropout=0 and a plain nn.Linear as the base")
            return nn.functional.linear(input, weight, tensors["bias"])
        backend, tokens = select_backend(device, dtype), input.numel() // self.in_features
        if backend == "reference":
            x, dropout = self._flatten_tokens(input, dtype), self.options.dropout if self.training else 0
            return self._add_to_base(input, self._compute_reference_delta(x, dropout))

        plan = self.plan_for(device, tokens)
        if self._plan is None and not (self.training and torch.is_grad_enabled()):
            if is_in_call and self._can_fold_for_generate(device, dtype):
                plan, tokens = "folded", GENERATED_TOKENS
            elif self._is_decoding_step(input):
                plan = "direct"
        if plan == "direct" and self._is_plain_lora and not self.skips_preparation(input):
            return run_low_rank_layer(self, input, dtype, backend)
        if plan != "folded":
            return self._run_plan_op(plan, input, tensors, dtype, backend)
        if not self.has_plain_base:
            return self._run_dequantized(input, tensors, dtype)
        if is_in_call or self.base_layer is not None:
            weight, grad_proxy = weight_cache.get_or_prepare_operands(
                self, FoldedWeights, device, dtype, backend, tokens
            )
        else:
            weight, grad_proxy = _fold_weights([self], [tensors], [tensors["weight"]], dtype, backend)[0]
        if grad_proxy is None and self.base_layer is None:
            return nn.functional.linear(input, weight, tensors["bias"])
        return self._apply_folded_weight(input, weight, tensors["bias"], grad_proxy)

    def uses_low_rank_op(self, device: torch.device, tokens: int) -> bool:
        return self.plan_for(device, tokens) == "direct"

    def build_low_rank_path(self, x: Tensor, backend: Backend) -> LowRank:
        """Return plain LoRA's operands for a call on as many tokens as x has rows, in x's dtype."""
        down, up = weight_cache.get_or_prepare_operands(self, LoRAFactors, x.device, x.dtype, backend, x.shape[0])
        if not self.training or not (dropout := self.options.dropout):
            return LowRank(down, up)
        if self.options.dropout_target == "input":
            seeds = draw_dropout_seeds(x.shape[0], self.in_features, x.device)
            return LowRank(down, up, dropout_seeds=seeds, dropout=dropout)
        return LowRank(down, up, bottleneck_mask=self._draw_dropout_mask(x).to(x.dtype) / (1 - dropout))

    def _can_fold_for_generate(self, device: torch.device, dtype: torch.dtype) -> bool:
        if not self.has_plain_base or not weight_cache.can_cache_for_generate(self, FoldedWeights, dtype):
            return False
        return not torch.is_grad_enabled() and self.plan_for(device, GENERATED_TOKENS) != "direct"

    def _is_decoding_step(self, input: Tensor) -> bool:
        """Return whether an inference call has the shape of a decoding step, which must not fold for each token."""
        token_count = input.numel() // input.shape[self.layout.channel_dim]
        sequence_length = input.shape[-2] if input.dim() > 1 and self.layout.channel_dim == -1 else token_count
        return sequence_length <= MAX_DECODING_LENGTH and token_count < GENERATED_TOKENS

    def skips_preparation(self, input: Tensor) -> bool:
        """A decoding step reads the fp32 factors once instead of casting them, unless ``generate`` keeps the casts."""
        return (
            not (self.training or torch.is_grad_enabled())
            and self._is_decoding_step(input)
            and not weight_cache.is_in_generate()
        )

    def _run_plan_op(
        self, plan: Plan, input: Tensor, tensors: Mapping[str, Any], dtype: torch.dtype, backend: Backend
    ) -> Tensor:
        x, weight, bias = self._flatten_tokens(input, dtype), tensors["weight"], tensors["bias"]
        if weight is None:
            return self._add_to_base(input, srsa_op.DIRECT(self._build_operands(tensors, dtype, backend, x=x)))
        weight = weight if self.base_layer is None else self.layout.to_matrix(weight)
        if plan == "direct" and weight.dtype is not dtype:
            weight = weight.to(dtype)
        bias = bias if bias is None or bias.dtype is dtype else bias.to(dtype)
        operands = self._build_operands(tensors, dtype, backend, x=x, weight=weight, bias=bias)
        return self._unflatten_output(_OPS[plan](operands), input)

    def _run_dequantized(self, input: Tensor, tensors: Mapping[str, Any], dtype: torch.dtype) -> Tensor:
        dequantize = base_layers.get_dequantizer(self.base_layer)
        assert dequantize is not None
        weight, dtype, output_dtype = dequantize(input.dtype, dtype)
        backend = select_backend(weight.device, dtype)
        [(folded, grad_proxy)] = _fold_weights([self], [tensors], [weight], dtype, backend)
        return cast(self._apply_folded_weight(input, folded, self.bias, grad_proxy), output_dtype)

    def _apply_folded_weight(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, grad_proxy: Tensor | None
    ) -> Tensor:
        x, bias = self._flatten_tokens(input, weight.dtype), None if bias is None else cast(bias, weight.dtype)
        if grad_proxy is None:
            return self._unflatten_output(nn.functional.linear(x, weight, bias), input)
        return self._unflatten_output(linear.LINEAR(linear.Operands(x, weight, bias, grad_proxy, not x.is_cpu)), input)

    def delta_weight(self) -> Tensor:
        """Return the differentiable update ``(H* ΔW)ᵀ`` of ``[out, in]``, in at least fp32."""
        parameter = self._get_first_parameter()
        dtype = get_accumulation_dtype(parameter.dtype)
        return self._add_update(parameter.new_zeros(self.out_features, self.in_features, dtype=dtype), dtype)

    def get_merge_unsupported_reason(self) -> str:
        base = self.base_layer
        if base is not None and not base_layers.is_plain_linear(base):
            return (
                f"its base is a {type(base).__name__} with a forward or weight of its own; save the adapter, load it "
                "into an unquantized base model without hooks, and merge that"
            )
        return ""

    def compute_merged_weight(self) -> Tensor:
        """Return the base weight plus the update, with the base weight's shape and dtype."""
        base = self.base_weight
        merged = self._add_update(self.layout.to_matrix(base), get_accumulation_dtype(base.dtype))
        return cast(self.layout.to_weight_shape(merged, base), base.dtype).contiguous()

    def _compute_adapted_weight(self) -> Tensor | None:
        if self.training and self.options.dropout:
            return None
        base, (device, dtype) = self.base_weight, self.get_expected_device_and_dtype()
        backend = select_backend(device, dtype)
        if backend == "reference" or not self.has_plain_base:
            weight = self._add_update(self.layout.to_matrix(base), get_accumulation_dtype(dtype))
        else:
            weight, grad_proxy = weight_cache.get_or_prepare_operands(self, FoldedWeights, device, dtype, backend)
            weight = weight if grad_proxy is None else weight + grad_proxy
        return cast(self.layout.to_weight_shape(weight, base), dtype)

    def _add_update(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Return ``weight + ΔWᵀ`` in ``dtype``, which is fp32 or fp64."""
        backend = select_backend(weight.device, dtype)
        if backend != "reference":
            return _fold_weights([self], [self._get_tensors()], [weight], dtype, backend)[0][0]
        with torch.autocast("cpu" if weight.is_meta else weight.device.type, enabled=False):
            identity = torch.eye(self.in_features, device=weight.device, dtype=dtype)
            return weight + self._compute_reference_delta(identity).T

    def _build_operands(
        self,
        tensors: Mapping[str, Any],
        dtype: torch.dtype,
        backend: Backend,
        weights: Sequence[Tensor] = (),
        x: Tensor | None = None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        layout: SliceLayout | None = None,
    ) -> SRSAOperands:
        lam, down, up, mask, scale = tensors["lam"], tensors["down"], tensors["up"], None, self._scale
        if x is not None and self.training and (dropout := self.options.dropout):
            # Dropout's rescaling is applied to λ and the scale, so the ops take a bool mask.
            mask, scale = self._draw_dropout_mask(x), scale / (1 - dropout)
            lam = None if lam is None else lam / (1 - dropout)
        bases = getattr(self._basis_tuple, self._basis_tuple.materialize((down if lam is None else lam).device, dtype))
        lam = None if lam is None else lam.contiguous()
        down, up = (None, None) if down is None else (down.contiguous(), up.contiguous())
        return SRSAOperands(
            lam=lam, down=down, up=up, reflectors=tensors["reflectors"],
            bases=None if lam is None else Bases(*bases, self._has_symmetric_bases),  # type: ignore[call-arg]
            layout=self._slice_layout if layout is None else layout, column_count=self._column_count,
            rank=self.options.rank, scale=scale, dtype=dtype, use_kernels=backend == "triton",
            x=x, weight=weight, bias=bias, dropout_mask=mask, group_weights=list(weights),
        )  # fmt: skip

    def _draw_dropout_mask(self, x: Tensor) -> Tensor:
        """Use torch's RNG: the mask is then the same on every backend and in a recomputation, and new in a replay."""
        width = self._column_count + self._slice_layout.adapter_count * self.options.rank
        return torch.empty(x.shape[0], width, dtype=torch.bool, device=x.device).bernoulli_(1 - self.options.dropout)

    def dense_bases(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return L of ``[in, columns]`` and R of ``[out / slices, columns]``. A Kronecker basis is multiplied out."""
        left, right, left_outer, right_outer = self._bases
        if left is None or right is None:
            raise ValueError("the layer has basis=None")
        if left_outer is None or right_outer is None:
            return left.get_tensor(device, dtype), right.get_tensor(device, dtype)
        target = device, get_accumulation_dtype(dtype)
        return (
            torch.kron(left_outer.get_tensor(*target), left.get_tensor(*target)).to(dtype),
            torch.kron(right_outer.get_tensor(*target), right.get_tensor(*target)).to(dtype),
        )

    def _compute_reference_delta(self, x: Tensor, dropout: float = 0) -> Tensor:
        """Return the adapter's term of the output for x of ``[tokens, in]``, by the paper's formula."""
        layout, rank, columns, mask = self._slice_layout, self.options.rank, self._column_count, None
        if dropout and self.options.dropout_target == "input":
            x = apply_input_dropout(x, draw_dropout_seeds(x.shape[0], self.in_features, x.device), dropout)
        elif dropout:
            mask = self._draw_dropout_mask(x).to(x.dtype) / (1 - dropout)
        if self.reflectors is not None:
            x = reference.householder_product(self.reflectors, x)
        left, right = self.dense_bases(x.device, x.dtype) if columns else (None, x)
        blocks = [x.new_zeros(x.shape[0], layout.width)] * layout.slice_count
        for i, slice_index in enumerate(self.options.chosen_slices):
            down = x.new_zeros(0, self.in_features) if self.down is None else self.down[i].to(x.dtype)
            up = x.new_zeros(0, layout.width) if self.up is None else self.up[i].to(x.dtype)
            lam = x.new_zeros(0) if self.lam is None else self.lam[i].to(x.dtype)
            scale: float | Tensor = self.options.scale
            if mask is not None:
                lam, scale = lam * mask[:, :columns], scale * mask.narrow(1, columns + i * rank, rank)
            blocks[slice_index] = reference.srsa(x, down.T, up.T, scale, left, lam, right)
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks, 1)


_OPS = {"refolded": srsa_op.REFOLDED, "streamed": srsa_op.STREAMED, "direct": srsa_op.DIRECT}


class FoldedWeights(Preparer):
    """Each layer's folded weight, and its gradient proxy if `ops.linear` has to compute the product, else None."""

    @staticmethod
    def get_compatibility_key(layer: Any, device: torch.device, token_count: int) -> Any:
        weight = (layer if layer.base_layer is None else layer.base_layer)._parameters.get("weight")
        if weight is None or weight.device != device or (layer.training and layer.options.dropout):
            return None
        is_read = layer.weight_is_read or layer.weight_was_read
        return weight.dtype if is_read or layer.plan_for(device, token_count) == "folded" else None

    @staticmethod
    def count_bytes(layer: Any, dtype: torch.dtype) -> int:
        return layer.in_features * layer.out_features * dtype.itemsize

    @staticmethod
    def prepare(
        layers: Sequence[Any], tensors: Sequence[Mapping[str, Any]], dtype: torch.dtype, backend: Backend
    ) -> Sequence[Operands]:
        weights = [
            layer_tensors["weight"] if layer.base_layer is None else layer.layout.to_matrix(layer_tensors["weight"])
            for layer, layer_tensors in zip(layers, tensors, strict=True)
        ]
        return _fold_weights(layers, tensors, weights, dtype, backend)


def _fold_weights(
    layers: Sequence[FusedSRSALinear],
    tensors: Sequence[Any],
    weights: list[Tensor],
    dtype: torch.dtype,
    backend: Backend,
) -> Sequence[Operands]:
    """Add each layer's update to its ``[out, in]`` matrix in ``weights``. See `FoldedWeights`."""
    frozen_weights, row_counts = [], []
    for weight in weights:
        frozen_weights.append(weight.detach() if weight.requires_grad else weight)
        row_counts.append(weight.shape[0])
    concatenated, layout = (tensors[0], None) if len(layers) == 1 else _concatenate_parameters(layers, tensors)
    operands = layers[0]._build_operands(concatenated, dtype, backend, frozen_weights, layout=layout)
    needs_proxy = dtype is torch.float16 or (weights[0].is_cpu and dtype in dense.EMULATED_DTYPES)
    output = (srsa_op.GRAD_PROXY if needs_proxy else srsa_op.FOLD)(operands)
    parts = [output] if len(layers) == 1 else list(output.split_with_sizes(row_counts))
    for index, weight in enumerate(weights):
        if weight.requires_grad:  # an unfrozen base weight gets its gradient through a term that is zero
            parts[index] = parts[index] + cast(weight - weight.detach(), output.dtype)
    if needs_proxy:
        return list(zip(srsa_op.FOLD(operands).detach().split_with_sizes(row_counts), parts, strict=True))
    return list(zip(parts, [None] * len(parts), strict=True))


def _concatenate_parameters(
    layers: Sequence[FusedSRSALinear], tensors: Sequence[Any]
) -> tuple[dict[str, Any], SliceLayout]:
    """Return the group's parameters as those of one layer with all their slices, and that layer's layout."""
    concatenated = dict.fromkeys(("lam", "down", "up", "reflectors"))
    for name in ("lam", "down", "up"):
        if tensors[0][name] is not None:
            concatenated[name] = torch.cat([layer_tensors[name] for layer_tensors in tensors])
    counts = [layer._slice_layout.adapter_count for layer in layers]
    if tensors[0]["reflectors"] is not None:
        chains = [t["reflectors"].expand(count, -1, -1) for t, count in zip(tensors, counts, strict=True)]
        concatenated["reflectors"] = torch.cat(chains)
    layout = layers[0]._slice_layout
    if layout.adapter_count == layout.slice_count:
        return concatenated, SliceLayout(layout.in_features, layout.width, sum(counts), sum(counts))
    return concatenated, layout._replace(repeat_count=len(layers))
