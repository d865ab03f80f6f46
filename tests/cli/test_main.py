import subprocess
import sys
import types

import huggingface_hub.errors
import pytest
import safetensors
import torch

from fused_peft import cli
from fused_peft.cli.main import RECIPE_MODULES, report_errors
from fused_peft.recipes import commands, data

# Simulates an installation without the extra.
WITHOUT_RECIPES = """
import runpy, sys
sys.modules.update(dict.fromkeys({blocked}))
runpy.run_module("fused_peft", run_name="__main__")
"""


def run_without_recipes(*arguments):
    program = WITHOUT_RECIPES.format(blocked=sorted(RECIPE_MODULES))
    return subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)


def test_help_needs_no_extra():
    result = run_without_recipes("finetune", "--help")
    assert result.returncode == 0 and "vit_base_patch16_224.augreg_in21k" in result.stdout


def test_a_missing_extra_is_named(tmp_path):
    result = run_without_recipes("finetune", "--output", str(tmp_path))
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1 and 'pip install ".[recipes]"' in result.stderr


@pytest.mark.parametrize(
    "command", ["finetune", "finetune-vqa", "evaluate", "predict", "ask", "export", "import", "check"]
)
def test_every_command_has_help(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: fused-peft {command}")


@pytest.mark.parametrize(("device", "status"), [("cpu", 0), ("cuda", 1)])
def test_check_exit_status(monkeypatch, device, status):
    monkeypatch.setitem(
        sys.modules, "fused_peft.cli.check", types.SimpleNamespace(run_checks=lambda name: name == "cpu")
    )
    assert cli.main(["check", "--device", device]) == status


@pytest.mark.parametrize(
    ("options", "epochs", "size"), [("", 2, 64), ("--data photos", 100, None), ("--epochs 7", 7, 64)]
)
def test_default_settings_depend_on_the_data(monkeypatch, options, epochs, size):
    received = []
    monkeypatch.setattr(data, "read_splits", lambda *_: None)
    monkeypatch.setattr(commands, "finetune", lambda _recipe, _splits, settings, *_: received.append(settings))
    assert cli.main(["finetune", "--output", "run", *options.split()]) == 0
    assert (received[0].epochs, received[0].image_size) == (epochs, size)


def test_traceback_option_reraises(tmp_path):
    with pytest.raises(FileNotFoundError):
        cli.main(["finetune", "--data", str(tmp_path / "absent"), "--output", str(tmp_path), "--traceback"])


HTTP_LIBRARY = sys.modules[huggingface_hub.errors.HTTPError.__module__]  # httpx or httpx2


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (OSError(28, "No space left on device", "run/file"), "Free some disk space"),
        (safetensors.SafetensorError("I/O error: No space left on device (os error 28)"), "Free some disk space"),
        (safetensors.SafetensorError("Error while deserializing header: incomplete metadata"), "download or copy"),
        (HTTP_LIBRARY.RemoteProtocolError("peer closed connection\nwithout a body"), "check the connection"),
        (torch.OutOfMemoryError("CUDA out of memory."), "smaller --batch-size"),
        (RuntimeError("a bug"), None),
    ],
)
def test_expected_failure_is_one_line_with_a_remedy(capsys, error, remedy):
    def fail():
        raise error

    if remedy:
        assert report_errors(fail) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert remedy in line
    else:
        with pytest.raises(RuntimeError, match="a bug"):
            report_errors(fail)
