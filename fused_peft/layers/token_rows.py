"""Trainable rows of a frozen embedding or output head, as for tokens that were added to the vocabulary."""

import dataclasses
import functools
import threading
import zlib
from typing import Any

import torch
from torch import Tensor, nn

from fused_peft import _private
from fused_peft.compat.distributed import is_sharded
from fused_peft.layers import weight_cache
from fused_peft.layers.adapted_weight import wrap_adapted_weight
from fused_peft.layers.option_signature import OptionSignatureMixin

PARAMETER_NAME, ATTRIBUTE = "token_rows", "trainable_tokens"


@dataclasses.dataclass(eq=False)
class TokenRows:
    """Replaces the rows ``indices`` of the weight that ``modules`` share.

    Only the first module registers the parameter, since safetensors cannot store one tensor under two names.
    """

    indices: tuple[int, ...]
    modules: list[nn.Module]
    enabled: bool = True

    def get_adapter_parameters(self) -> dict[str, Tensor]:
        return {PARAMETER_NAME: getattr(self.modules[0], PARAMETER_NAME)}

    def get_operands(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the indices ``[row_count]`` and the rows' values ``[row_count, features]``."""
        values = getattr(self.modules[0], PARAMETER_NAME).to(device)
        if torch.compiler.is_compiling():
            return torch.tensor(self.indices, device=device), values
        return _get_index_tensor(self.indices, device), values

    def replace_rows(self, weight: Tensor) -> Tensor:
        indices, values = self.get_operands(weight.device)
        return weight.index_copy(0, indices, values.to(weight.dtype))


# Not a buffer, which DDP would broadcast in every step and `to_empty` would erase.
@functools.lru_cache(maxsize=64)
def _get_index_tensor(indices: tuple[int, ...], device: torch.device) -> Tensor:
    with _private.disable_all_modes():
        return torch.tensor(indices, device=device)


class _ThreadState(threading.local):
    is_in_call = False


_thread_state = _ThreadState()


class TokenRowsMixin(nn.Module):
    """Makes ``weight`` include the trainable rows while the module or its model runs, and always for a head.

    This suffices for any ``forward``, and for a fused loss that reads the head's weight.
    """

    trainable_tokens: TokenRows

    @property
    def base_weight(self) -> Any:
        return self.__dict__["weight"] if "weight" in self.__dict__ else self._parameters["weight"]

    @property
    def weight(self) -> Tensor:
        rows, base = self.trainable_tokens, self.base_weight
        if not rows.enabled or base.is_meta or is_sharded(base):
            return base
        if weight_cache.state.cache is not None or _thread_state.is_in_call or torch.compiler.is_compiling():
            return rows.replace_rows(base)
        if isinstance(self, nn.Linear) or _private.is_in_backward():
            return wrap_adapted_weight(rows.replace_rows(base), base)
        return base

    @weight.setter
    def weight(self, tensor: Tensor) -> None:  # DataParallel assigns a plain tensor
        vars(self)["weight"] = tensor

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return super()._call_impl(*args, **kwargs)
        was_in_call, _thread_state.is_in_call = _thread_state.is_in_call, True
        try:
            return super()._call_impl(*args, **kwargs)
        finally:
            _thread_state.is_in_call = was_in_call


class EmbeddingRowsMixin(TokenRowsMixin):
    """For ``nn.Embedding``'s own ``forward``: avoids a copy of the whole weight, and a gradient of its size."""

    def forward(self: Any, input: Tensor) -> Tensor:
        rows = self.__dict__.get(ATTRIBUTE)  # accelerate's hook keeps this method after the rows are removed
        if rows is None or not rows.enabled:
            return nn.Embedding.forward(self, input)
        output = nn.functional.embedding(input, self.base_weight, self.padding_idx)
        indices, values = rows.get_operands(output.device)
        positions = indices.new_full(self.base_weight.shape[:1], -1)
        positions = positions.index_copy(0, indices, torch.arange(len(indices), device=indices.device))[input]
        replacements = nn.functional.embedding(positions.clamp(min=0), values).to(output.dtype)
        return torch.where(positions[..., None] >= 0, replacements, output)


class LinearRowsMixin(TokenRowsMixin):
    """For ``nn.Linear``'s own ``forward``: avoids the matrix product for the gradient of the whole weight."""

    def forward(self: Any, input: Tensor) -> Tensor:
        rows = self.__dict__.get(ATTRIBUTE)
        if rows is None or not rows.enabled:
            return nn.Linear.forward(self, input)
        indices, values = rows.get_operands(input.device)
        bias = None if self.bias is None else self.bias[indices]
        replacements = nn.functional.linear(input, values.to(self.base_weight.dtype), bias)
        return nn.functional.linear(input, self.base_weight, self.bias).index_copy(-1, indices, replacements)


class TokenSignatureMixin(OptionSignatureMixin):
    """For the module that holds the parameter: refuses a state dict with the values of other rows."""

    adapter_parameter_names = (PARAMETER_NAME,)
    _checksum_difference = "its trainable_token_indices differ"

    def _get_signature_fields(self: Any) -> tuple[int, int, float, int]:
        return 0, 0, 0.0, zlib.crc32(repr(self.trainable_tokens.indices).encode())


def select_mixin(module: Any, indices: tuple[int, ...]) -> type[TokenRowsMixin]:
    if type(module).forward is nn.Embedding.forward:
        has_options = module.max_norm or module.scale_grad_by_freq or module.sparse or module.padding_idx in indices
        return TokenRowsMixin if has_options else EmbeddingRowsMixin
    return LinearRowsMixin if type(module).forward is nn.Linear.forward else TokenRowsMixin
