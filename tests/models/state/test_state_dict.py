"""`load_state_dict` and transformers' Trainer accept any base weights, but no values of another adapter config."""

import copy
from pathlib import Path

import accelerate
import pytest
import torch
import transformers
from safetensors.torch import load, load_file, save
from timm.utils import ModelEmaV3
from torch import nn
from torch.distributed import checkpoint
from torch.testing import assert_close

import fused_peft as fp
from fused_peft.integrations import sources
from fused_peft.serialization import adapter_file
from tests.serialization.helpers import INPUT_IDS
from tests.stack_helpers import assert_identical, perturb_trainable
from tests.tiny_models import TINY_ORFLEX, build_tiny_llama

GUARD_DIRECTORY = Path(__file__).parents[2] / "release_0_2"


def build_model(config_class=fp.SRSAConfig, base_seed=0, **options):
    torch.manual_seed(base_seed)
    base = nn.Sequential(nn.Embedding(13, 16), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4))
    defaults = TINY_ORFLEX if config_class is fp.ORFLEXConfig else {"rank": 2}
    return perturb_trainable(fp.adapt(base, config_class(**defaults | {"target_modules": ["1"]} | options))).eval()


def compute_output(model):
    with fp.image_mask(INPUT_IDS > 5):
        return model(INPUT_IDS)


def average_in_half_precision(model):
    """A moving average that starts from zero, as with bias correction."""
    average = {name: torch.zeros_like(value).bfloat16() for name, value in model.state_dict().items()}
    for _ in range(3):
        for name, value in model.state_dict().items():
            average[name].lerp_(value.bfloat16(), 0.1)
    return average


def update_timm_ema(model):
    (ema := ModelEmaV3(model, decay=0.9)).update(model)
    return ema.module.state_dict()


STATE_DICT_SOURCES = {
    "safetensors": lambda model: load(save(model.state_dict())),
    "cast model": lambda model: model.half().state_dict(),
    "cast tensors": lambda model: {name: value.bfloat16() for name, value in model.state_dict().items()},
    "moving average": average_in_half_precision,
    "timm EMA": update_timm_ema,
    "AveragedModel": lambda model: torch.optim.swa_utils.AveragedModel(model, use_buffers=True).module.state_dict(),
}


@pytest.mark.parametrize("source", STATE_DICT_SOURCES)
def test_the_check_survives_a_conversion(source):
    options = {"seed": 2**32 - 1, "alpha": 0.1}
    state_dict = STATE_DICT_SOURCES[source](build_model(**options))
    model = build_model(base_seed=1, **options)
    model.load_state_dict(state_dict)
    assert_identical((model[1].lam, model[0].weight), (state_dict["1.lam"].float(), state_dict["0.weight"].float()))
    with pytest.raises(RuntimeError, match="seed=4294967295 there, and seed=4294967294 here"):
        build_model(**options | {"seed": 2**32 - 2}).load_state_dict(state_dict)


@pytest.mark.parametrize(
    ("config_class", "options", "message"),
    [
        (fp.SRSAConfig, {"seed": 1}, "seed=0 there, and seed=1 here"),
        (fp.SRSAConfig, {"alpha": 8}, "alpha=2.0 there, and alpha=8.0 here"),
        (fp.SRSAConfig, {"basis": "kaiming"}, "its basis"),
        (fp.SRSAConfig, {"reflections": 1}, "reflections"),
        (fp.ORFLEXConfig, {"seed": 1}, "seed=1 here"),
        (fp.ORFLEXConfig, {"gamma": 0.5}, "its basis"),
        (fp.ORFLEXConfig, {"layer_index": 3}, "layer_index"),
    ],
)
def test_values_of_another_config_are_refused_and_nothing_changes(config_class, options, message):
    state_dict, model = build_model(config_class).state_dict(), build_model(config_class, base_seed=1, **options)
    expected, wrapper = copy.deepcopy(model.state_dict()), nn.ModuleDict({"model": copy.deepcopy(model)})
    for target, values in (
        (model, state_dict),
        (model[1], build_model(config_class)[1].state_dict()),
        (wrapper, {f"model.{name}": value for name, value in state_dict.items()}),
    ):
        with pytest.raises(RuntimeError, match=message):
            target.load_state_dict(values, strict=False)
    assert_identical((model.state_dict(), wrapper.model.state_dict()), (expected, expected))


@pytest.mark.parametrize(
    ("saved_options", "options"), [({}, {"dropout": 0.5}), ({}, {"alpha": 2}), ({"basis": None}, {"seed": 1})]
)
def test_options_that_do_not_change_the_function_are_accepted(saved_options, options):
    trained, model = build_model(**saved_options), build_model(base_seed=1, **saved_options, **options)
    model.load_state_dict(trained.state_dict())
    assert_identical(compute_output(model), compute_output(trained))


def test_values_of_other_token_rows_are_refused(tmp_path):
    trained, model = build_model(trainable_token_indices=[3, 4]), build_model(trainable_token_indices=[4, 3])
    with pytest.raises(RuntimeError, match="trainable_token_indices differ"):
        model.load_state_dict(load(save(trained.state_dict())))
    fp.save_adapter(trained, tmp_path)
    with pytest.raises(ValueError, match="differs in trainable_token_indices"):
        sources.resume_adapter(model, *adapter_file.read_adapter(tmp_path))
    model = perturb_trainable(build_model(trainable_token_indices=[3, 4]))
    model.load_state_dict(trained.state_dict())
    assert_identical(compute_output(model), compute_output(trained))
    assert list(fp.unload(model)[0].state_dict()) == ["weight"]


@pytest.mark.parametrize("device_map", [None, {"0": "cpu", "1": "cpu", "2": "cpu", "3": "cpu"}])
@pytest.mark.parametrize("has_signatures", [False, True])
def test_accelerate_loads_a_state_dict(device_map, has_signatures, tmp_path):
    trained, model = build_model(), build_model(base_seed=1)
    state_dict = {k: v for k, v in trained.state_dict().items() if has_signatures or "_extra_state" not in k}
    torch.save(state_dict, path := tmp_path / "model.pt")
    accelerate.load_checkpoint_in_model(model, str(path), device_map)
    assert_identical(compute_output(model), compute_output(trained))


def test_functional_call_takes_a_state_dict():
    model, other = build_model(), build_model(base_seed=1)
    assert_close(torch.func.functional_call(model, other.state_dict(), INPUT_IDS), other(INPUT_IDS))


def load_llama(directory, seed, load_mode="4-bit", **config_options):
    torch.manual_seed(seed)
    build_tiny_llama(hidden_size=64, intermediate_size=64, num_hidden_layers=1).save_pretrained(directory / str(seed))
    options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    if load_mode == "offloaded":
        devices = dict.fromkeys(["model.embed_tokens", "model.layers", "model.rotary_emb", "model.norm"], "cpu")
        options = {"device_map": devices | {"lm_head": "disk"}, "offload_folder": directory / f"offload {seed}"}
    model = transformers.LlamaForCausalLM.from_pretrained(directory / str(seed), **options)
    return fp.adapt(model, fp.SRSAConfig(**config_options))


@pytest.mark.parametrize(("seed", "options", "message"), [(1, {}, "different base"), (0, {"alpha": 3}, "alpha=3.0")])
def test_trainer_refuses_to_resume_on_another_4bit_base_or_config(seed, options, message, tmp_path):
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to=[], disable_tqdm=True)
    examples = [{"input_ids": row, "labels": row} for row in INPUT_IDS]
    perturb_trainable(load_llama(tmp_path, 0)).save_pretrained(tmp_path / "checkpoint-1")
    model = load_llama(tmp_path, seed, **options)
    expected = model(INPUT_IDS).logits
    with pytest.raises(RuntimeError, match=message):
        transformers.Trainer(model, arguments, train_dataset=examples).train(resume_from_checkpoint=True)
    assert_identical(model(INPUT_IDS).logits, expected)


def test_other_values_for_an_offloaded_weight_are_refused(tmp_path):
    model = load_llama(tmp_path, 0, "offloaded")
    weight = load_file(tmp_path / "0/model.safetensors")["lm_head.weight"]
    model.load_state_dict({"lm_head.weight": weight}, strict=False)
    with pytest.raises(RuntimeError, match=r"different base model: lm_head\.weight"):
        model.load_state_dict({"lm_head.weight": weight + 1}, strict=False)


@pytest.mark.parametrize("config_class", [fp.SRSAConfig, fp.ORFLEXConfig])
def test_state_dict_of_release_0_2_loads(config_class):
    state_dict = load_file(GUARD_DIRECTORY / f"{config_class.__name__}.safetensors")
    expected, model = state_dict.pop("output"), build_model(config_class, base_seed=1, seed=3, alpha=5, reflections=1)
    model.load_state_dict(state_dict)
    assert_close(compute_output(model), expected)


def test_sharded_checkpoint_of_release_0_2_loads_and_other_keys_stay_required(tmp_path):
    state_dict = load_file(GUARD_DIRECTORY / "SRSAConfig.safetensors")
    expected, model = state_dict.pop("output"), build_model(base_seed=1, seed=3, alpha=5, reflections=1)
    checkpoint.save({"model": state_dict}, checkpoint_id=tmp_path)
    checkpoint.load({"model": (values := model.state_dict())}, checkpoint_id=tmp_path)
    model.load_state_dict(values)
    assert_close(compute_output(model), expected)
    with pytest.raises(checkpoint.CheckpointException, match=r"Missing key.*other\._extra_state"):
        checkpoint.load({"model": values | {"other._extra_state": torch.zeros(2)}}, checkpoint_id=tmp_path)


def test_lightning_checkpoint_of_release_0_2_loads():
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, config):
            super().__init__()
            base = nn.Sequential(nn.Embedding(13, 16), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4))
            self.model, self.config = fp.adapt(base, config), config

    task = Task.load_from_checkpoint(GUARD_DIRECTORY / "lightning.ckpt", map_location="cpu", weights_only=True)
    assert task.config == fp.SRSAConfig(rank=2, target_modules=["1"], seed=3, alpha=5, reflections=1)
    assert_close(compute_output(task.model), load_file(GUARD_DIRECTORY / "SRSAConfig.safetensors")["output"])
