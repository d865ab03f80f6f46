# ruff: noqa: F401, F811 (fixtures are imported, then named as arguments)
import torch
from transformers.models.llama import modeling_llama

from fused_peft.recipes.runtime import Runtime
from tests.compat.test_liger import liger_calls, monkey_patch
from tests.recipes.fixtures import (
    color_dataset,
    finetune_vqa_arguments,
    load_adapter_weights,
    question_file,
    run_cli,
    vlm_directory,
)


def test_liger_is_used_only_on_a_gpu():
    assert Runtime(torch.device("cuda"), "bf16").uses_liger
    assert not Runtime(torch.device("cpu"), "bf16").uses_liger


def test_liger_run_matches_the_plain_run(tmp_path, monkeypatch, capsys, finetune_vqa_arguments, liger_calls):
    monkeypatch.setattr(Runtime, "uses_liger", property(lambda runtime: runtime.liger))
    apply_rotary = modeling_llama.apply_rotary_pos_emb  # Liger's takes 10 s per step in Triton's interpreter
    monkeypatch.setattr(monkey_patch, "liger_rotary_pos_emb", lambda *args: apply_rotary(*args))
    command, originals = [*finetune_vqa_arguments, "--epochs", 1, "--batch-size", 9], dict(vars(modeling_llama))
    assert run_cli(*command, "--no-liger", "--output", tmp_path / "plain") == 0
    assert not liger_calls and capsys.readouterr().out
    assert run_cli(*command, "--output", tmp_path / "liger") == 0
    assert set(liger_calls) == {"LigerRMSNormFunction"}  # the MLP stays fused, so Liger's activation never runs
    assert vars(modeling_llama) == originals
    actual, expected = (load_adapter_weights(tmp_path / name) for name in ("liger", "plain"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4)
