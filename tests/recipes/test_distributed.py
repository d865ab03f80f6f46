# ruff: noqa: F401 (fixtures are imported, then requested by name)
"""Two gloo ranks on the loopback address produce the same weights as one process."""

import os
import socket
import subprocess
import sys

import pytest
import torch

from tests.recipes.fixtures import (
    color_dataset,
    finetune_arguments,
    finetune_vqa_arguments,
    load_adapter_weights,
    question_file,
    run_cli,
    run_cli_until_interrupt,
    vit_directory,
    vlm_directory,
)

LAUNCHERS = {
    "torchrun": "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port",
    "accelerate": "accelerate.commands.launch --multi_gpu --num_processes 2 --num_machines 1"
    " --main_process_ip 127.0.0.1 --main_process_port",
}


def launch(launcher, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", *LAUNCHERS[launcher].split(), port, "-m", "fused_peft", *arguments]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result


# Both data sets end each epoch with a batch of one, which leaves the second rank no example.
@pytest.mark.parametrize(
    ("launcher", "recipe", "engine"),
    [("accelerate", "finetune_arguments", []), ("torchrun", "finetune_vqa_arguments", ["--fsdp"])],
)
def test_two_ranks_resume_and_match_one_process(request, tmp_path, capsys, launcher, recipe, engine):
    command = request.getfixturevalue(recipe)
    assert run_cli(*command, "--output", tmp_path / "one") == 0
    report = capsys.readouterr().out.splitlines()[-1]
    run_cli_until_interrupt(*command, "--output", tmp_path / "two", after=4)
    result = launch(launcher, *command, *engine, "--output", tmp_path / "two")
    assert "in 2 process(es)" in result.stderr and result.stderr.count("Resuming after step 4") == 1
    assert result.stdout.count(report) == 1
    torch.testing.assert_close(
        load_adapter_weights(tmp_path / "two"), load_adapter_weights(tmp_path / "one"), rtol=0, atol=1e-4
    )
