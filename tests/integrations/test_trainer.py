"""transformers' Trainer and save_pretrained, and AdapterTrainer."""

import copy
import functools
import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file

import fused_peft as fp
from fused_peft.trainer import AdapterTrainer
from tests.stack_helpers import (
    assert_identical,
    build_config,
    compute_logits,
    get_trainable_parameters,
    perturb_trainable,
)
from tests.tiny_models import VISION_CONFIG, build_llava_batch, build_tiny_llava

CASES = ["vit", "llava", "llava-4bit"]


class TrainingCase:
    """A base model on disk in the Hub's format, whose keys transformers renames, and eight examples."""

    def __init__(self, name, directory):
        torch.manual_seed(0)
        self.directory, self.options = directory, {}
        if name == "vit":
            model = transformers.ViTForImageClassification(transformers.ViTConfig(**VISION_CONFIG, num_labels=3))
            self.config = build_config("srsa", dropout=0.1)
            self.inputs = {"pixel_values": torch.randn(8, 3, 16, 16), "labels": torch.arange(8) % 3}
        else:
            model, self.config, self.inputs = (
                build_tiny_llava(),
                build_config("orflex", dropout=0.1),
                build_llava_batch(8),
            )
        if name.endswith("4bit"):
            pytest.importorskip("bitsandbytes")
            skipped = ["vision_tower", "multi_modal_projector", "lm_head"]
            skipped += [f"model.{name}" for name in skipped]
            quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=skipped)
            self.options = {"quantization_config": quantization, "device_map": "cpu"}
        self.model_class = type(model)
        model.save_pretrained(directory)

    def load_base(self):
        return self.model_class.from_pretrained(self.directory, **self.options)

    def build_adapted_model(self):
        torch.manual_seed(1)
        return fp.adapt(self.load_base(), self.config)

    def build_trainer(self, trainer_class, output, **arguments):
        examples = [{key: value[row] for key, value in self.inputs.items()} for row in range(8)]
        defaults = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.01, "per_device_train_batch_size": 3}
        common_options = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
        arguments = transformers.TrainingArguments(str(output), **defaults | common_options | arguments)
        return trainer_class(self.build_adapted_model(), arguments, train_dataset=examples, eval_dataset=examples)

    @torch.no_grad()
    def compute_logits(self, model):
        return compute_logits(model.eval(), self.inputs)


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    return TrainingCase(request.param, tmp_path_factory.mktemp(request.param))


@pytest.mark.parametrize("trainer_class", [transformers.Trainer, AdapterTrainer])
def test_resumes_to_the_weights_of_an_uninterrupted_run(case, trainer_class, tmp_path):
    uninterrupted = case.build_trainer(trainer_class, tmp_path / "uninterrupted", gradient_checkpointing=True)
    uninterrupted.train()
    trained, initial = (
        get_trainable_parameters(uninterrupted.model),
        get_trainable_parameters(case.build_adapted_model()),
    )
    assert not any(torch.equal(trained[name], initial[name]) for name in initial)

    resumed = case.build_trainer(trainer_class, tmp_path / "resumed", gradient_checkpointing=True)
    perturb_trainable(resumed.model)
    resumed.train(resume_from_checkpoint=str(tmp_path / "uninterrupted/checkpoint-2"))
    assert_identical(get_trainable_parameters(resumed.model), trained)
    assert_identical(
        case.compute_logits(fp.load_adapter(case.load_base(), tmp_path / "uninterrupted/checkpoint-4")),
        case.compute_logits(uninterrupted.model),
    )


@pytest.mark.parametrize("trainer_class", [transformers.Trainer, AdapterTrainer])
def test_loads_the_best_model_at_the_end(case, trainer_class, tmp_path):
    # The highest loss counts as best_model_options, so that the best_model_options is not the last.
    best_model_options = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = case.build_trainer(trainer_class, tmp_path, eval_strategy="steps", eval_steps=2, **best_model_options)
    trainer.train()
    assert trainer.state.best_global_step == 2
    assert_identical(get_trainable_parameters(trainer.model), load_file(tmp_path / "checkpoint-2/adapter.safetensors"))


def test_adapter_trainer_saves_no_frozen_base(case, tmp_path):
    trainer = case.build_trainer(AdapterTrainer, tmp_path, max_steps=2)
    trainer.train()
    trainer.save_model(tmp_path / "final")
    for directory in (tmp_path / "checkpoint-2", tmp_path / "final"):
        (file,) = directory.glob("*.safetensors")
        assert_identical(load_file(file), get_trainable_parameters(trainer.model))

    other = fp.adapt(case.load_base(), type(case.config)(rank=2))
    with pytest.raises(ValueError, match="another adapter config"):
        AdapterTrainer(other, trainer.args, train_dataset=trainer.train_dataset).train(resume_from_checkpoint=True)


def test_save_pretrained_round_trips(case, tmp_path):
    model = perturb_trainable(case.build_adapted_model())
    model.save_pretrained(tmp_path)
    assert_identical(case.compute_logits(fp.from_pretrained(tmp_path, device_map="cpu")), case.compute_logits(model))


@pytest.mark.parametrize("trainer_class", [transformers.Trainer, AdapterTrainer])
def test_transformers_does_not_run_a_checkpoint_as_the_untrained_base(trainer_class, tmp_path):
    case = TrainingCase("vit", tmp_path / "base")
    trainer = case.build_trainer(trainer_class, tmp_path, max_steps=2)
    trainer.train()
    directory = str(tmp_path / "checkpoint-2")
    message = "fused_peft.from_pretrained" if trainer_class is transformers.Trainer else "config.json|model.safetensors"
    for load in (case.model_class.from_pretrained, functools.partial(transformers.pipeline, "image-classification")):
        with pytest.raises((OSError, ValueError), match=message):
            load(directory)
    assert_identical(case.compute_logits(fp.from_pretrained(directory)), case.compute_logits(trainer.model))


def test_save_pretrained_with_a_tied_head_after_copying_and_merging(tmp_path):
    model = build_tiny_llava(tie_word_embeddings=True)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    inputs = build_llava_batch()
    fp.adapt(model, fp.SRSAConfig(modules_to_save=["lm_head"]))
    for model_copy in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        perturb_trainable(model_copy).save_pretrained(tmp_path / "adapted")
        loaded = fp.from_pretrained(tmp_path / "adapted")
        torch.testing.assert_close(compute_logits(loaded, inputs), compute_logits(model_copy, inputs))

    fp.merge(model_copy).save_pretrained(tmp_path / "merged")
    assert not (tmp_path / "merged/adapter.safetensors").exists()
    torch.testing.assert_close(
        compute_logits(type(model).from_pretrained(tmp_path / "merged"), inputs), compute_logits(model_copy, inputs)
    )


def test_adapter_trainer_refuses_a_model_without_an_adapter(tmp_path):
    with pytest.raises(ValueError, match="has no adapter"):
        AdapterTrainer(build_tiny_llava(), transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[]))
