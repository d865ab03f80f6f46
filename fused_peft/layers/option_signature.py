"""Stores in the state dict the options that an adapter's values depend on, and refuses values trained with others.

The signature is a float tensor of +1 and -1, one for each bit. Only the signs are read, so it survives safetensors,
a cast to any floating-point dtype, and a moving average of state dicts.
"""

import functools
import struct
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fused_peft.compat import distributed_checkpoint

SIGNATURE_KEY = "_extra_state"
# rank, seed, alpha, and a checksum of the other options
_LAYOUT = struct.Struct("<IIdI")
_SHAPE = (8 * _LAYOUT.size,)


class OptionSignatureMixin(nn.Module):
    """For a module with ``adapter_parameter_names``. The signature's fields default to those of an `AdapterLinear`."""

    # The error message for a different checksum.
    _checksum_difference = "its basis, slices, reflections or layer_index differ"

    def register_signature(self) -> None:
        """accelerate loads each key of a state dict into a parameter or a buffer, so register an empty buffer."""
        self._buffers[SIGNATURE_KEY] = None
        self._non_persistent_buffers_set.add(SIGNATURE_KEY)

    def get_extra_state(self: Any) -> Tensor:
        distributed_checkpoint.allow_missing_key(SIGNATURE_KEY, _SHAPE)
        device = getattr(self, self.adapter_parameter_names[0]).device
        signs = torch.from_numpy(_encode_signature(self._get_signature_fields()).copy())
        return signs if device.type == "meta" else signs.to(device, non_blocking=device.type == "cuda")

    def set_extra_state(self, state: Any) -> None:
        """The signature is only compared, before any value is loaded."""

    # accelerate and torch.func access each key of a state dict as an attribute.
    _extra_state = property(get_extra_state, set_extra_state)

    def _get_signature_fields(self: Any) -> tuple[int, int, float, int]:
        options, basis_names = self.options, [basis.name for basis in self.get_frozen_bases()]
        others = sorted(basis_names), sorted(self.adapter_parameter_names), getattr(options, "adapted_slices", None)
        alpha = options.rank if options.alpha is None or options.rank == 0 else options.alpha
        return options.rank, options.seed if basis_names else 0, float(alpha), zlib.crc32(repr(others).encode())

    def check_signature(self: Any, state_dict: Mapping[str, Any], prefix: str) -> None:
        """Raise RuntimeError if ``state_dict`` has values for this module that were trained with other options."""
        signs = state_dict.get(prefix + SIGNATURE_KEY)  # set_model_state_dict fills a missing key with a placeholder
        has_values = any(prefix + name in state_dict for name in self.adapter_parameter_names)
        if not has_values or not isinstance(signs, Tensor) or signs.is_meta:
            return
        if signs.shape != _SHAPE:
            raise RuntimeError(f"{prefix}{SIGNATURE_KEY} has shape {tuple(signs.shape)}; expected {_SHAPE}")
        stored, current = _LAYOUT.unpack(np.packbits((signs > 0).cpu().numpy()).data), self._get_signature_fields()
        if stored != current:
            pairs = zip(("rank", "seed", "alpha"), stored, current, strict=False)
            differences = [f"{name}={old} there, and {name}={new} here" for name, old, new in pairs if old != new]
            raise RuntimeError(
                f"the state dict's values for {prefix.rstrip('.') or 'the layer'} were trained with another adapter "
                f"config: {next(iter(differences), self._checksum_difference)}. Adapt the model with the config that "
                "was trained, or use save_adapter and load_adapter"
            )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self.check_signature(state_dict, prefix)
        state_dict.setdefault(prefix + SIGNATURE_KEY, None)  # optional: a base model's state dict has none
        super()._load_from_state_dict(state_dict, prefix, *args)


@functools.lru_cache(maxsize=1024)
def _encode_signature(fields: tuple[int, int, float, int]) -> np.ndarray:
    return np.unpackbits(np.frombuffer(_LAYOUT.pack(*fields), np.uint8)).astype(np.float32) * 2 - 1
