"""A tiny model and batch for each method, shared by the serialization and trainer tests."""

import torch

import fused_peft as fp
from fused_peft import verify
from tests.tiny_models import TINY_ORFLEX, VOCAB_SIZE, build_llava_batch, build_tiny_llava, build_tiny_vit

METHODS = ["srsa", "orflex"]


def build_base_model(method):
    torch.manual_seed(0)
    return (build_tiny_vit if method == "srsa" else build_tiny_llava)()


def build_config(method, **options):
    """Besides the adapter, the ViT trains its head and LLaVA its projector."""
    if method == "srsa":
        return fp.SRSAConfig(**options)
    return fp.ORFLEXConfig(**TINY_ORFLEX | {"modules_to_save": ["multi_modal_projector"]} | options)


def perturb_trainable(model):
    """Simulate training by adding noise to every trainable parameter."""
    verify.randomize_adapters(model, gain=0.3)
    with torch.no_grad():
        for parameter in get_trainable_parameters(model).values():
            parameter += 0.05 * torch.randn_like(parameter)
    return model


def build_trained_model(method, **options):
    return perturb_trainable(fp.adapt(build_base_model(method), build_config(method, **options)))


def build_batch(method, seed=0, images=True):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return {"x": torch.randn(2, 3, 16, 16)} if method == "srsa" else build_llava_batch(images=images)


def compute_logits(model, inputs):
    output = model(**inputs)
    return getattr(output, "logits", output)


def get_trainable_parameters(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def build_tiny_tokenizer():
    """A word-level tokenizer with the vocabulary "w2" to "w63"."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<pad>", "<end>", *(f"w{index}" for index in range(2, VOCAB_SIZE))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<pad>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>")
