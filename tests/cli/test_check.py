import pytest
import torch

from fused_peft.cli import check
from fused_peft.ops.low_rank import torch_backend as low_rank_torch


def test_passes_and_names_the_backend(device, capsys, monkeypatch):
    if device.type == "cpu":  # as on a user's machine, where nothing is interpreted
        monkeypatch.setattr(check.backends, "get_triton_unsupported_reason", lambda device, dtype: "there is no GPU")
    assert check.run_checks(str(device))
    report = capsys.readouterr().out
    assert "backend: " in report and "because" in report and report.count("\nok ") == 33


def test_fails_on_a_wrong_gradient(monkeypatch, capsys):
    original = low_rank_torch.compute_bottleneck_gradients
    monkeypatch.setattr(check.backends, "get_triton_unsupported_reason", lambda device, dtype: "of this test")
    monkeypatch.setattr(
        low_rank_torch, "compute_bottleneck_gradients", lambda *args: [t * 1.001 for t in original(*args)]
    )
    assert not check.run_checks("cpu")
    assert "FAIL ORFLEX" in capsys.readouterr().out


def test_an_absent_gpu_is_named():
    with pytest.raises(ValueError, match="no device"):
        check.run_checks(f"cuda:{torch.cuda.device_count()}")
