"""Small models and assertions for the tests of saving, loading and switching adapters."""

import copy

import pytest
import torch
import transformers
from torch import nn

import fused_peft as fp
from fused_peft.serialization import adapter_file
from tests.stack_helpers import METHODS, assert_identical, get_trainable_parameters
from tests.tiny_models import TEXT_CONFIG, build_tiny_llama

FILE_NAME = "adapter.safetensors"
INPUT_IDS = torch.arange(1, 13).view(2, 6)
FIRST_LAYER_CONFIG = fp.SRSAConfig(target_modules=["0"])
both_methods = pytest.mark.parametrize("method", METHODS)


def build_mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(16, 4))


def build_llama(seed=0, **options):
    torch.manual_seed(seed)
    return build_tiny_llama(**options).eval()


def build_text_model(model_type, task="", **options):
    config = transformers.AutoConfig.for_model(model_type, **TEXT_CONFIG | options)
    return getattr(transformers, f"AutoModel{task}").from_config(config).eval()


def snapshot_model(model):
    """Return the model's structure, the names of its trainable parameters, and a copy of its state dict."""
    modules = [
        (name, type(m), len(m._forward_hooks), len(m._forward_pre_hooks), len(m._load_state_dict_pre_hooks))
        for name, m in model.named_modules()
    ]
    return modules, list(get_trainable_parameters(model)), copy.deepcopy(model.state_dict())


def save_and_get_stored_shapes(model, directory):
    """Save the adapter, and return the shapes of the base model's tensors in the file."""
    fp.save_adapter(model, directory)
    manifest, tensors = adapter_file.read_adapter(directory)
    return {name: tuple(tensors[name].shape) for name in (*manifest.whole, *manifest.rows)}


def assert_load_refused(model, source, message):
    """`load_adapter` raises a ValueError that matches `message`, and leaves the model unchanged."""
    before = snapshot_model(model)
    with pytest.raises(ValueError, match=message):
        fp.load_adapter(model, source)
    after = snapshot_model(model)
    assert after[:2] == before[:2]
    assert_identical(after[2], before[2])


def assert_same_logits(actual_model, expected_model, input_ids=INPUT_IDS):
    torch.testing.assert_close(actual_model(input_ids).logits, expected_model(input_ids).logits)
