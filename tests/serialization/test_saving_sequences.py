"""After any sequence of steps, the saved adapter reproduces the model's logits on a newly built base."""

import random

import pytest
import timm
import torch
import transformers
from torch.testing import assert_close

import fused_peft as fp
from fused_peft.models.state import model_state, named_tensors
from tests.stack_helpers import get_trainable_parameters
from tests.tiny_models import TEXT_CONFIG, TINY_ORFLEX, build_llava_batch, build_tiny_llava

SEED_COUNT = 5
TIMM_OPTIONS = {"model_name": "vit_tiny_patch16_224", "depth": 2, "embed_dim": 24, "img_size": 16, "patch_size": 8}
# Each checkpoint's class, the class that loads it, and other options of its config.
TRANSFORMERS_MODELS = {
    "deberta-v2": ("ForMaskedLM", "ForSequenceClassification", {"pooler_hidden_size": 32}),
    "bert": ("ForMaskedLM", "ForSequenceClassification", {}),
    "llama": ("ForCausalLM", "ForCausalLM", {}),
    "gpt2": ("ForCausalLM", "ForCausalLM", {}),
}


class Checkpoint:
    """A checkpoint on disk. Each `load_model` initializes the missing tensors anew, as another process would."""

    def __init__(self, name, directory):
        self.name, self.directory = name, directory
        if name == "timm":
            torch.save(timm.create_model(**TIMM_OPTIONS).state_dict(), directory / "weights.pth")
        elif name == "llava":
            build_tiny_llava().save_pretrained(directory)
            self.loader = transformers.AutoModelForImageTextToText
        else:
            saved, loaded, options = TRANSFORMERS_MODELS[name]
            config = transformers.AutoConfig.for_model(name, **TEXT_CONFIG | options)
            getattr(transformers, f"AutoModel{saved}").from_config(config).save_pretrained(directory)
            self.loader = getattr(transformers, f"AutoModel{loaded}")
        self.inputs = build_llava_batch(images=name == "llava")
        self.images = torch.randn(2, 3, 16, 16)

    def load_model(self, vocab_size=None):
        if self.name == "timm":
            weights = {"file": str(self.directory / "weights.pth")}
            return timm.create_model(
                **TIMM_OPTIONS, pretrained=True, pretrained_cfg_overlay=weights, num_classes=3
            ).eval()
        model = self.loader.from_pretrained(self.directory)
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
        return model

    def compute_logits(self, model, vocab_size):
        if self.name == "timm":
            return model(self.images)
        inputs = {key: value.clone() for key, value in self.inputs.items() if key != "labels"}
        inputs["input_ids"][:, -1] = vocab_size - 1 if vocab_size else 5
        return model(**inputs).logits


class Scenario:
    """A model and the steps that can be applied to it. A refused step must leave its logits unchanged."""

    def __init__(self, checkpoint, directory, seed):
        self.checkpoint, self.directory, self.random = checkpoint, directory, random.Random(seed)
        self.model, self.vocab_size, self.merged_state = checkpoint.load_model(), None, None
        self.files = []

    def compute_logits(self, model=None):
        return self.checkpoint.compute_logits(model or self.model, self.vocab_size)

    def build_base(self):
        """After a merge, the base is the merged model."""
        model = self.checkpoint.load_model(self.vocab_size)
        if self.merged_state:
            for name, tensor in model.state_dict().items():
                rows = min(len(tensor), len(self.merged_state[name]))
                tensor[:rows] = self.merged_state[name][:rows]
        return model

    def adapt(self):
        options = {"rank": self.random.choice([1, 2]), "modules_to_save": self.random.choice([None, None, []])}
        orflex = self.checkpoint.name == "llava" and self.random.random() < 0.5
        fp.adapt(self.model, fp.ORFLEXConfig(**TINY_ORFLEX) if orflex else fp.SRSAConfig(**options))

    def train(self):
        if parameters := list(get_trainable_parameters(self.model).values()):
            self.compute_logits().square().mean().backward()
            torch.optim.Adam(parameters, lr=0.02, fused=self.random.random() < 0.5).step()
            self.model.zero_grad()

    def unfreeze(self):
        parameters = [
            t for t in named_tensors.get_base_tensors(self.model).values() if isinstance(t, torch.nn.Parameter)
        ]
        self.random.choice(parameters).requires_grad_()
        self.train()

    def freeze(self):
        for tensor in named_tensors.get_base_tensors(self.model).values():
            tensor.requires_grad_(False)

    def resize(self):
        if self.checkpoint.name != "timm":
            self.vocab_size = (self.vocab_size or 64) + self.random.randint(1, 3)
            self.model.resize_token_embeddings(self.vocab_size, mean_resizing=False)

    def disable(self):
        expected = self.compute_logits()
        with fp.disabled(self.model):
            self.compute_logits()
        assert_close(self.compute_logits(), expected)

    def save(self):
        directory = self.directory / str(len(self.files))
        try:
            fp.save_adapter(self.model, directory)
            loaded = fp.load_adapter(self.build_base(), directory)
        except ValueError as error:
            raise AssertionError("save_adapter and load_adapter must both succeed") from error
        assert_close(self.compute_logits(loaded), self.compute_logits())
        self.files.append((directory, self.compute_logits()))

    def load(self):
        self.save()
        self.model = fp.load_adapter(self.build_base(), self.files[-1][0])

    def swap(self):
        directory, expected = self.random.choice(self.files)
        assert_close(self.compute_logits(fp.load_adapter(self.model, directory)), expected)

    def switch(self):
        name, current_logits = model_state.get_model_state(self.model).adapter.name, self.compute_logits()
        directory, expected = self.random.choice(self.files)
        assert_close(self.compute_logits(fp.load_adapter(self.model, directory, name=f"{name}+")), expected)
        assert_close(self.compute_logits(fp.set_adapter(self.model, name)), current_logits)

    def merge(self):
        expected = self.compute_logits()
        assert_close(self.compute_logits(fp.merge(self.model)), expected, rtol=1e-3, atol=1e-3)
        self.merged_state = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}

    def unload(self):
        fp.unload(self.model)

    def run_random_step(self):
        adapted = bool(named_tensors.get_adapter_layers(self.model))
        steps = "train train unfreeze freeze resize disable save save load merge unload"
        steps += " swap swap swap swap switch switch" if self.files else ""
        name = self.random.choice((steps if adapted else "adapt adapt resize").split())
        before = self.compute_logits()
        try:
            getattr(self, name)()
        except ValueError:
            assert name in ("disable", "swap", "switch", "merge", "unload")
            assert_close(self.compute_logits(), before)
            return f"{name} refused"
        return name


@pytest.mark.parametrize("name", [*TRANSFORMERS_MODELS, "llava", "timm"])
def test_every_save_reloads(name, tmp_path):
    checkpoint, executed_steps = Checkpoint(name, tmp_path), []
    for seed in range(SEED_COUNT):
        scenario = Scenario(checkpoint, tmp_path / f"scenario {seed}", f"{name} {seed}")
        for _ in range(20):
            executed_steps.append(scenario.run_random_step())
    assert {"adapt", "train", "unfreeze", "save", "load", "swap", "merge"} <= set(executed_steps)
