"""Reports which layers are adapted and how many parameters train."""

import collections
import dataclasses

from torch import nn

from fused_peft.compat import module_names
from fused_peft.compat.module_names import mask_indices
from fused_peft.layers.adapter import AdapterLinear
from fused_peft.models.patching import gated_mlp_forward
from fused_peft.models.state.named_tensors import get_adapter_layers, get_adapter_parameters, get_token_rows


@dataclasses.dataclass(frozen=True)
class Summary:
    layers: dict[str, str]  # each adapted layer's method and shape
    also_trained: list[str]  # the other modules that hold a trainable parameter, such as the head
    adapter_parameters: int  # of the layers and the trainable token rows
    trainable_parameters: int  # all parameters that require a gradient
    total_parameters: int
    fused_blocks: list[str]  # the gated MLPs that run as one fused op
    unfused_blocks: dict[str, str]  # why each other adapted gated MLP runs layer by layer
    token_rows: dict[str, int]  # the number of trainable rows of each embedding that has some

    def __str__(self) -> str:
        groups = collections.Counter((mask_indices(name), description) for name, description in self.layers.items())
        width = max((len(name) for name, _ in groups), default=0)
        others = dict.fromkeys(map(mask_indices, self.also_trained))
        blocks = collections.Counter(map(mask_indices, self.fused_blocks))
        unfused = collections.Counter((mask_indices(name), reason) for name, reason in self.unfused_blocks.items())
        fraction = self.trainable_parameters / max(self.total_parameters, 1)
        return "\n".join(
            [
                *(f"{count:4d} × {name:{width}}  {description}" for (name, description), count in groups.items()),
                *(f"{count:4d} × {name:{width}}  fused as one gated block" for name, count in blocks.items()),
                *(f"{count:4d} × {name:{width}}  not fused: {reason}" for (name, reason), count in unfused.items()),
                *(f"{count:4d} × {name:{width}}  token row" for name, count in self.token_rows.items()),
                f"also trained:         {', '.join(others) or 'nothing'}",
                f"adapter parameters:   {self.adapter_parameters:,}",
                f"trainable parameters: {self.trainable_parameters:,} of {self.total_parameters:,} ({fraction:.2%})",
            ]
        )


def _get_method_name(layer: AdapterLinear) -> str:
    return "lora" if getattr(layer.options, "is_plain_lora", False) else layer.method


def summary(model: nn.Module) -> Summary:
    """Describe a model's adapter.

    Args:
        model: Any module, adapted or not.

    Returns:
        A `Summary`, which prints as a table.
    """
    root, layers = module_names.unwrap_model(model), get_adapter_layers(model)
    adapter = {id(tensor): tensor.numel() for tensor in get_adapter_parameters(root).values()}
    tensors = module_names.get_named_tensors(root)
    others = [name for name, tensor in tensors.items() if tensor.requires_grad and id(tensor) not in adapter]
    modules = module_names.get_named_modules(root)
    reasons = {name: gated_mlp_forward.get_unfused_reason(module) for name, module in modules.items()}
    return Summary(
        {name: f"{_get_method_name(layer)} {layer.in_features}→{layer.out_features}" for name, layer in layers.items()},
        list(dict.fromkeys(name.rpartition(".")[0] or name for name in others)),
        sum(adapter.values()),
        sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad),
        sum(parameter.numel() for parameter in model.parameters()),
        [name for name, reason in reasons.items() if reason == ""],
        {name: reason for name, reason in reasons.items() if reason},
        {name: len(rows.indices) for name, rows in get_token_rows(root).items()},
    )
