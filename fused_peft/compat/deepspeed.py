"""DeepSpeed's engine and its ZeRO optimizers."""

import sys

from torch import Tensor, nn


def is_engine(module: nn.Module) -> bool:
    """Return whether the module is a ``DeepSpeedEngine``, which holds the model as ``module``."""
    return isinstance(module, getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", ()))


def has_master_copy(tensor: Tensor) -> bool:
    """Return whether ZeRO keeps an fp32 copy of this parameter, which its next step writes back."""
    return hasattr(tensor, "set_full_hp_param")


def check_not_partitioned(tensor: Tensor | None) -> None:
    """Raise ``ValueError`` if ZeRO-3 has partitioned this parameter."""
    if hasattr(tensor, "ds_id"):
        raise ValueError("the model is partitioned by DeepSpeed ZeRO-3, which is not supported; use ZeRO-2 or FSDP2")
