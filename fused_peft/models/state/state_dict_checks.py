"""Refuses a state dict that ``load_state_dict`` would load only in part, or into an adapter with other options."""

from typing import Any

from torch import nn

from fused_peft.compat import accelerate, bitsandbytes
from fused_peft.compat.module_names import get_named_modules, join_names
from fused_peft.layers.option_signature import OptionSignatureMixin
from fused_peft.models.state.named_tensors import Tensors, get_base_modules, rename_state_dict_keys


def check_state_dict(root: nn.Module, state_dict: Tensors, prefix: str, *_: Any) -> None:
    """A pre-hook of ``load_state_dict`` on the adapted model, so that a refusal leaves all of it unchanged."""
    values = rename_state_dict_keys(root, state_dict, prefix)
    for name, module in get_named_modules(root).items():
        if isinstance(module, OptionSignatureMixin):
            module.check_signature(values, join_names(name, ""))
    for name, module in get_base_modules(root).items():
        # load_state_dict skips these tensors, so they must already have the state dict's values.
        for tensors in (bitsandbytes.get_4bit_scales(module), accelerate.get_offloaded_tensors(module)):
            for key in (key for key in tensors if join_names(name, key) in values):
                value = values[join_names(name, key)]
                if not value.is_meta and not (current := tensors[key]).equal(value.to(current)):
                    raise RuntimeError(
                        f"the state dict is of a different base model: {join_names(name, key)} has other values, and "
                        "cannot be loaded into a 4-bit or offloaded layer. Load the base model that was trained"
                    )
