"""Pairs the trainable parameters of a model that peft adapted with those of one that this package adapted."""

import re
from typing import NamedTuple

import torch

from fused_peft.models.state.named_tensors import get_adapter_layers, get_base_tensors


class ParameterPair(NamedTuple):
    name: str
    theirs: torch.Tensor
    ours: torch.Tensor

    def to_peft_layout(self, tensor):
        """Return a view of a tensor with the shape of `ours` in the shape of `theirs`."""
        return (tensor[0].T if ".lora_B." in self.name else tensor).view(self.theirs.shape)


def pair_trainable_parameters(peft_model, model):
    """Return a pair for each trainable parameter, and assert that neither model has any other."""
    layers, base_tensors, pairs = get_adapter_layers(model), get_base_tensors(model), []
    for name, parameter in peft_model.named_parameters():
        if not parameter.requires_grad:
            continue
        key = re.sub(r"^base_model\.model\.|base_layer\.|modules_to_save\.default\.", "", name)
        if match := re.fullmatch(r"(.*)\.lora_([AB])\.default\.weight", key):
            layer = layers[match[1] if match[1] in layers else f"{match[1]}.in_proj"]
            pairs.append(ParameterPair(name, parameter, layer.down if match[2] == "A" else layer.up))
        elif match := re.fullmatch(r"(.*)\.token_adapter\.trainable_tokens_delta\.default", key):
            pairs.append(ParameterPair(name, parameter, model.get_parameter(f"{match[1]}.token_rows")))
        else:
            pairs.append(ParameterPair(name, parameter, base_tensors[key]))
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert sorted(id(pair.ours) for pair in pairs) == sorted(map(id, trainable))
    return pairs


@torch.no_grad()
def copy_peft_parameters(peft_model, model):
    for pair in pair_trainable_parameters(peft_model, model):
        pair.to_peft_layout(pair.ours).copy_(pair.theirs)
