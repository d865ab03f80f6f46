"""SFT, DPO and GRPO through TRL, starting from an adapter that has already been trained."""

import copy
import math

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import fused_peft as fp
from tests.stack_helpers import assert_identical, build_tiny_tokenizer, get_trainable_parameters, perturb_trainable
from tests.tiny_models import TINY_ORFLEX, build_tiny_llama, build_tiny_llava

trl = pytest.importorskip("trl")

from datasets import Dataset  # noqa: E402

from fused_peft.integrations.trl import (  # noqa: E402
    AdapterDPOTrainer,
    AdapterGRPOTrainer,
    AdapterKTOTrainer,
    AdapterRLOOTrainer,
    AdapterSFTTrainer,
)

PROMPTS = [f"w{index} w{index + 9}" for index in range(2, 10)]
PAIRS = {"prompt": PROMPTS[:1] * 8, "chosen": [" w20 w21"] * 8, "rejected": [" w30 w31 w32"] * 8}


def build_policy(base=None, **options):
    """A base built from a config has no name, so TRL could not load a second copy of it."""
    torch.manual_seed(0)
    return perturb_trainable(
        fp.adapt(base or build_tiny_llama(), fp.SRSAConfig(**{"modules_to_save": ["norm"]} | options))
    )


def build_arguments(config_class, output_directory, **options):
    steps = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 0.01}
    common_options = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}
    return config_class(str(output_directory), **steps | common_options | {"per_device_train_batch_size": 4} | options)


def build_dpo_trainer(model, output_directory, ref_model=None, **options):
    args = build_arguments(trl.DPOConfig, output_directory, **options)
    return AdapterDPOTrainer(
        model, ref_model, args, train_dataset=Dataset.from_dict(PAIRS), processing_class=build_tiny_tokenizer()
    )


def build_grpo_trainer(
    model, output_directory, config_class=trl.GRPOConfig, trainer_class=AdapterGRPOTrainer, **options
):
    def compute_rewards(completion_ids, **_):
        return [sum(ids) / 100 for ids in completion_ids]

    args = build_arguments(
        config_class, output_directory, **{"beta": 0.1, "num_generations": 2, "max_completion_length": 3} | options
    )
    prompts = Dataset.from_dict({"prompt": PROMPTS})
    return trainer_class(model, compute_rewards, args, train_dataset=prompts, processing_class=build_tiny_tokenizer())


def train_and_read_log(trainer, key):
    trainer.train()
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def assert_contains_only_the_adapter(output_directory, model):
    (file,) = output_directory.glob("*.safetensors")
    assert_identical(load_file(file), get_trainable_parameters(model))


@pytest.mark.parametrize("targets", [None, ["q", "lm_head"]])
def test_sft(targets, tmp_path):
    """TRL computes with the head's weight and never calls the head."""
    model = build_policy(target_modules=targets)
    initial = copy.deepcopy(get_trainable_parameters(model))
    text = Dataset.from_dict({"text": ["w2 w3 w4 w5"] * 8})
    args = build_arguments(trl.SFTConfig, tmp_path)
    ids = torch.tensor([[2, 3, 4, 5, 1]])
    expected = model(input_ids=ids, labels=ids).loss.item()
    losses = train_and_read_log(
        AdapterSFTTrainer(model, args, train_dataset=text, processing_class=build_tiny_tokenizer()), "loss"
    )
    assert losses[0] == pytest.approx(expected, rel=1e-3) and losses[-1] < losses[0]
    assert not any(torch.equal(initial[name], value) for name, value in get_trainable_parameters(model).items())
    assert_contains_only_the_adapter(tmp_path / "checkpoint-4", model)


def test_dpo_equals_training_against_a_frozen_copy_and_resumes(tmp_path):
    shared_base_trainer, second_model_trainer = (
        build_dpo_trainer(build_policy(), tmp_path / "shared_base_trainer"),
        build_dpo_trainer(build_policy(), tmp_path / "second_model_trainer", build_policy()),
    )
    losses = train_and_read_log(shared_base_trainer, "loss")
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4) and losses[-1] < 0.65
    assert losses == pytest.approx(train_and_read_log(second_model_trainer, "loss"), abs=1e-4)
    assert_contains_only_the_adapter(tmp_path / "shared_base_trainer/checkpoint-4", shared_base_trainer.model)

    # The reference comes from the checkpoint too, whatever adapter the script starts with.
    resumed = build_dpo_trainer(perturb_trainable(build_policy()), tmp_path / "resumed")
    resumed.train(resume_from_checkpoint=str(tmp_path / "shared_base_trainer/checkpoint-2"))
    assert_identical(get_trainable_parameters(resumed.model), get_trainable_parameters(shared_base_trainer.model))


@pytest.mark.parametrize("case", ["dropout", "precomputed", "4-bit", "orflex"])
def test_the_first_dpo_loss_is_log_2(case, tmp_path):
    model = build_policy(dropout=0.5)
    if case == "4-bit":
        model = build_policy(load_quantized_base(tmp_path / "base"))
    elif case == "orflex":
        model = perturb_trainable(fp.adapt(build_tiny_llava(), fp.ORFLEXConfig(**TINY_ORFLEX)))
    first, second = train_and_read_log(
        build_dpo_trainer(model, tmp_path, max_steps=2, precompute_ref_log_probs=case == "precomputed"), "loss"
    )
    assert first == pytest.approx(math.log(2), abs=1e-4) and second < first - 1e-3


def test_grpo_divergence_starts_at_zero_and_grows(tmp_path):
    trainer = build_grpo_trainer(build_policy(), tmp_path)
    divergence = train_and_read_log(trainer, "kl")
    assert divergence[0] == pytest.approx(0, abs=1e-6) and divergence[-1] > 1e-4
    assert trainer.args.beta == 0.1
    assert_contains_only_the_adapter(tmp_path / "checkpoint-4", trainer.model)
    assert_identical(
        load_file(tmp_path / "checkpoint-4/reference/adapter.safetensors"), get_trainable_parameters(build_policy())
    )


def test_kto_and_rloo_start_at_their_reference(tmp_path):
    labelled = {"prompt": PROMPTS, "completion": [" w20 w21", " w30"] * 4, "label": [True, False] * 4}
    data = {"train_dataset": Dataset.from_dict(labelled), "processing_class": build_tiny_tokenizer()}
    first, *_, last = train_and_read_log(
        AdapterKTOTrainer(build_policy(), None, build_arguments(trl.KTOConfig, tmp_path), **data), "loss"
    )
    assert first == pytest.approx(0.5, abs=1e-4) and last < first
    divergence = train_and_read_log(
        build_grpo_trainer(build_policy(), tmp_path, trl.RLOOConfig, AdapterRLOOTrainer), "kl"
    )
    assert divergence[0] == pytest.approx(0, abs=1e-6) and abs(divergence[-1]) > 1e-4


def test_plain_dpo_trainer_is_refused(tmp_path):
    build_tiny_llama().save_pretrained(tmp_path)
    model, args = (
        build_policy(transformers.LlamaForCausalLM.from_pretrained(tmp_path)),
        build_arguments(trl.DPOConfig, tmp_path),
    )
    with pytest.raises(ValueError, match="use AdapterDPOTrainer"):
        trl.DPOTrainer(
            model, args=args, train_dataset=Dataset.from_dict(PAIRS), processing_class=build_tiny_tokenizer()
        )


def test_settings_that_would_lose_the_adapter_are_refused(tmp_path):
    with pytest.raises(ValueError, match="use_vllm"):
        build_grpo_trainer(build_policy(), tmp_path, use_vllm=True)
    with pytest.raises(ValueError, match="sync_ref_model"):
        build_dpo_trainer(build_policy(), tmp_path, sync_ref_model=True)
    with pytest.raises(ValueError, match="has no adapter"):
        build_dpo_trainer(build_tiny_llama(), tmp_path)


def load_quantized_base(directory, dtype=torch.float32):
    pytest.importorskip("bitsandbytes")
    build_tiny_llama().to(dtype).save_pretrained(directory)
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True)
    return transformers.LlamaForCausalLM.from_pretrained(directory, quantization_config=quantization, device_map="cpu")


def build_sft_trainer(trainer_class, model, output_directory, examples=None, peft_config=None, **options):
    return trainer_class(
        model,
        build_arguments(trl.SFTConfig, output_directory, **options),
        train_dataset=Dataset.from_dict(examples or {"text": ["w2 w3 w4 w5"] * 8}),
        processing_class=build_tiny_tokenizer(),
        peft_config=peft_config,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("trainer_class", [AdapterSFTTrainer, trl.SFTTrainer])
def test_trainable_parameters_keep_their_dtypes_over_a_quantized_base(trainer_class, dtype, tmp_path):
    model = build_policy(load_quantized_base(tmp_path / "base", dtype), modules_to_save=["norm", "embed_tokens"])
    initial = copy.deepcopy(get_trainable_parameters(model))
    build_sft_trainer(trainer_class, model, tmp_path, bf16=True)
    # TRL's own trainer has rounded the values once by the time that it calls the model.
    tolerance = 0 if trainer_class is AdapterSFTTrainer else 2**-8
    torch.testing.assert_close(get_trainable_parameters(model), initial, rtol=tolerance, atol=0)
    assert model.is_loaded_in_4bit


@pytest.mark.parametrize("tie_word_embeddings", [False, True])
def test_tokens_that_a_chat_template_adds_are_trained_and_exported(tie_word_embeddings, tmp_path):
    template = build_tiny_tokenizer()
    template.add_special_tokens({"eos_token": "<end_of_turn>"})
    template.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}{{ eos_token }}"
    template.save_pretrained(tmp_path / "template")
    build_tiny_llama(tie_word_embeddings=tie_word_embeddings).save_pretrained(tmp_path / "base")
    examples = {"messages": [[{"role": "user", "content": "w2"}, {"role": "assistant", "content": "w3"}]] * 4}
    options = {
        "chat_template_path": str(tmp_path / "template"),
        "max_steps": 10,
        "learning_rate": 0.1,
        "save_steps": 10,
    }

    def build_trainer(trainer_class):
        model = fp.adapt(transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base"), fp.SRSAConfig())
        return build_sft_trainer(trainer_class, model, tmp_path, examples, **options)

    with pytest.raises(ValueError, match=r"added tokens would stay frozen.*AdapterSFTTrainer"):
        build_trainer(trl.SFTTrainer)
    build_trainer(AdapterSFTTrainer).train()
    model, prompt = fp.from_pretrained(tmp_path / "checkpoint-10"), torch.tensor([[2, 3]])
    assert model(prompt).logits[0, -1].softmax(-1)[template.eos_token_id] > 0.5
    assert fp.merge(model).generate(prompt, max_new_tokens=5).tolist() == [[2, 3, template.eos_token_id]]

    # Here TRL loads the model and the tokenizer itself.
    build_tiny_tokenizer().save_pretrained(tmp_path / "base")
    args, dataset = build_arguments(trl.SFTConfig, tmp_path, **options), Dataset.from_dict(examples)
    trainer = AdapterSFTTrainer(str(tmp_path / "base"), args, train_dataset=dataset, peft_config=peft.LoraConfig())
    trainer.save_model(tmp_path / "lora")
    indices = peft.LoraConfig.from_pretrained(tmp_path / "lora").trainable_token_indices
    assert indices["model.embed_tokens"][0] == template.eos_token_id
    assert ("lm_head" in indices) != tie_word_embeddings


def test_peft_config_trains_as_in_trls_own_trainer(tmp_path):
    build_tiny_llama().save_pretrained(base := str(tmp_path / "base"))
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM")
    trainer = build_sft_trainer(AdapterSFTTrainer, base, tmp_path / "ours", peft_config=config)
    trainer.save_model(tmp_path / "initial")
    peft_model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "initial", is_trainable=True)
    expected = train_and_read_log(build_sft_trainer(trl.SFTTrainer, peft_model, tmp_path / "peft"), "loss")
    assert train_and_read_log(trainer, "loss") == pytest.approx(expected, rel=1e-3) and expected[-1] < expected[0]
    with pytest.raises(ValueError, match="omit peft_config"):
        build_sft_trainer(AdapterSFTTrainer, trainer.model, tmp_path, peft_config=config)


def test_dpo_accepts_peft_config(tmp_path):
    args, config = build_arguments(trl.DPOConfig, tmp_path, max_steps=2), peft.LoraConfig(lora_dropout=0.5)
    options = {"train_dataset": Dataset.from_dict(PAIRS), "processing_class": build_tiny_tokenizer()}
    trainer = AdapterDPOTrainer(build_tiny_llama(), args=args, peft_config=config, **options)
    first, second = train_and_read_log(trainer, "loss")
    assert first == pytest.approx(math.log(2), abs=1e-4) and second < first - 1e-3
