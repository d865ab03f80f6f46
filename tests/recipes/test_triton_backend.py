# ruff: noqa: F401, F811 (fixtures are imported, then named as arguments)
"""The training commands in bf16 give the same losses and adapter on the Triton backend as on the torch backend."""

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file

import fused_peft as fp
from fused_peft.recipes.training import Trainer
from tests.helpers import record_launches
from tests.recipes.fixtures import color_dataset, question_file, run_cli, vit_directory, vlm_directory

PRETRAINED_VIT = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"


def run_command(monkeypatch, backend, arguments, output_directory):
    """Return each step's loss, the saved adapter's change from its initial values, and the launched kernels."""
    losses, initial, run_step = [], {}, Trainer.run_step

    def record_step(trainer, *batch):
        if not losses:
            initial.update({name: tensor.detach().cpu().clone() for name, tensor in trainer.parameters.items()})
        losses.append(run_step(trainer, *batch))
        return losses[-1]

    with monkeypatch.context() as patch, record_launches(monkeypatch) as launches, fp.backend(backend):
        patch.setattr(Trainer, "run_step", record_step)
        assert run_cli(*arguments, "--precision", "bf16", "--workers", 0, "--output", output_directory) == 0
    saved = load_file(output_directory / "adapter.safetensors")
    changes = {name: saved[name] - tensor for name, tensor in initial.items()}
    return torch.stack(losses), changes, {kernel.fn.__name__ for kernel, _, _ in launches}


def assert_backends_agree(monkeypatch, tmp_path, arguments, expected_kernels):
    expected_losses, expected_changes, kernels = run_command(monkeypatch, "torch", arguments, tmp_path / "torch")
    assert not kernels
    losses, changes, kernels = run_command(monkeypatch, "triton", arguments, tmp_path / "triton")
    assert expected_kernels <= kernels
    assert len(losses) >= 3
    torch.testing.assert_close(losses, expected_losses, rtol=0.02, atol=0)
    # Adam's step is about the sign of the gradient, so an entry whose gradient is near 0 can move either way.
    for name, expected in expected_changes.items():
        assert (changes[name] - expected).norm() <= 0.5 * expected.norm(), name
    actual, expected = (torch.cat([change.flatten() for change in run.values()]) for run in (changes, expected_changes))
    assert (actual - expected).norm() <= 0.15 * expected.norm()


@pytest.mark.parametrize("pretrained", [False, True], ids=["tiny", "pretrained"])
def test_finetune_with_srsa(monkeypatch, tmp_path, kernel_device, color_dataset, vit_directory, pretrained):
    if pretrained and not isinstance(huggingface_hub.try_to_load_from_cache(PRETRAINED_VIT, "model.safetensors"), str):
        pytest.skip(f"{PRETRAINED_VIT} is not in the Hugging Face cache")
    options = f"--image-size 64 --epochs 1 --batch-size 7 --lr 0.001 --device {kernel_device}".split()
    model = PRETRAINED_VIT.removeprefix("timm/") if pretrained else vit_directory
    arguments = ["finetune", "--model", model, "--data", color_dataset, *options]
    assert_backends_agree(monkeypatch, tmp_path, arguments, {"fold_kernel", "unfold_kernel"})


def test_finetune_vqa_with_orflex(monkeypatch, tmp_path, kernel_device, vlm_directory, question_file):
    options = f"--rank 4 --basis-scale 2 --epochs 1 --batch-size 6 --lr 0.001 --device {kernel_device}".split()
    arguments = ["finetune-vqa", "--model", vlm_directory, "--data", question_file, *options]
    kernels = {"bottleneck_kernel", "bottleneck_backward_kernel", "activate_backward_kernel", "orflex_reflect_kernel"}
    assert_backends_agree(monkeypatch, tmp_path, arguments, kernels)
