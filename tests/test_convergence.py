"""Training on the Triton kernels in bf16, with fused AdamW, follows the loss curve of the reference backend.

Fused AdamW does not increment a parameter's version counter, so these runs also detect stale cached operands.
"""

import pytest
import torch

import fused_peft as fp
from tests.helpers import record_launches
from tests.tiny_models import TINY_ORFLEX, build_llava_batch, build_tiny_llava, build_tiny_vit

STEP_COUNT = 30
# Only the adapters train. Each entry is the config, the learning rate and the kernels that must run.
METHODS = {
    "srsa": (fp.SRSAConfig(modules_to_save=[]), 0.02, {"fold_kernel", "unfold_kernel"}),
    "orflex": (
        fp.ORFLEXConfig(**TINY_ORFLEX, reflections=2, modules_to_save=[]),
        0.004,
        {"bottleneck_kernel", "bottleneck_backward_kernel", "activate_backward_kernel", "orflex_reflect_kernel"},
    ),
    "lora": (
        fp.LoRAConfig(rank=4, target_modules=r".*language_model.*_proj", modules_to_save=[]),
        0.002,
        {"activate_kernel", "activate_backward_kernel"},
    ),
}


def build_task(method, device, use_checkpointing):
    """Return an adapted model, and a function that computes its loss on a fixed batch."""
    torch.manual_seed(0)
    if method == "srsa":
        model = fp.adapt(build_tiny_vit().to(device), METHODS[method][0])
        model.set_grad_checkpointing(use_checkpointing)
        torch.nn.init.normal_(model.head.weight, std=0.3)
        for layer in (module for module in model.modules() if isinstance(module, fp.FusedSRSALinear)):
            layer.plan = "folded"  # a GPU's choice at any token count
        images, labels = torch.randn(5, 3, 16, 16).to(device), torch.arange(5, device=device)
        return model, lambda: torch.nn.functional.cross_entropy(model(images).float(), labels)
    model = fp.adapt(build_tiny_llava(num_hidden_layers=1 + use_checkpointing).to(device), METHODS[method][0])
    if use_checkpointing:  # with two blocks, so that a group of layers spans checkpoints
        model.gradient_checkpointing_enable({"use_reentrant": False})
    batch = {name: tensor.to(device) for name, tensor in build_llava_batch(tokens=8).items()}
    return model, lambda: model(**batch, use_cache=False).loss


def train_model(method, device, backend, use_checkpointing):
    model, compute_loss = build_task(method, device, use_checkpointing)
    parameters = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer, losses = torch.optim.AdamW(parameters, METHODS[method][1], fused=True), []
    with fp.backend(backend):
        for _ in range(STEP_COUNT):
            with torch.autocast(device.type, torch.bfloat16):
                losses.append(compute_loss())
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
    return torch.stack(losses).detach()


@pytest.mark.parametrize("use_checkpointing", [False, True], ids=["plain", "checkpointed"])
@pytest.mark.parametrize("method", METHODS)
def test_the_loss_curve_follows_the_reference(monkeypatch, kernel_device, method, use_checkpointing):
    expected = train_model(method, kernel_device, "reference", use_checkpointing)
    with record_launches(monkeypatch) as launches:
        losses = train_model(method, kernel_device, "triton", use_checkpointing)
    assert METHODS[method][2] <= {kernel.fn.__name__ for kernel, _, _ in launches}
    assert expected[-1] < 0.6 * expected[0]
    assert (losses - expected).abs().max() <= 0.02 * (expected[0] - expected[-1])
