"""Two gloo ranks on the loopback address match a single process. The checks are in distributed_worker.py."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.layers.decoder_variants import CONVERTERS
from tests.stack_helpers import METHODS

LAUNCHERS = {
    "torchrun": "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port",
    "accelerate": "accelerate.commands.launch --multi_gpu --num_processes 2 --num_machines 1"
    " --main_process_ip 127.0.0.1 --main_process_port",
}
HAS_DEEPSPEED = importlib.util.find_spec("deepspeed") is not None
needs_deepspeed = pytest.mark.skipif(not HAS_DEEPSPEED, reason="deepspeed is not installed")
both_methods = pytest.mark.parametrize("method", METHODS)
# Start-up dominates the run time, so the checks share a launch, and under `--dist loadgroup` a worker.
pytestmark = pytest.mark.xdist_group("distributed")


def expand_methods(*checks):
    return [f"{check}-{method}" for check in checks for method in METHODS]


def launch_checks(launcher, directory, checks):
    """Run the checks, and return a function that asserts that one of them passed on both ranks."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", *LAUNCHERS[launcher].split(), str(port), "-m", "tests.compat.distributed_worker"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    root = Path(__file__).parents[2]
    process = subprocess.run([*command, directory, *checks], cwd=root, env=environment, capture_output=True, text=True)
    reports = [json.loads(path.read_text()) for path in directory.glob("?.json")]
    assert len(reports) == 2, process.stderr[-5000:]

    def assert_passed(check):
        for report in reports:
            error = report.get(check, f"the ranks stopped before this check:\n{process.stderr[-5000:]}")
            assert not error, error

    return assert_passed


@pytest.fixture(scope="module")
def torchrun(tmp_path_factory):
    checks = [*expand_methods("ddp", "fsdp2", "fsdp2_bf16", "trainer"), "fsdp2_parent_reads_weight-srsa"]
    checks += ["ddp_unused_layer-srsa", "state_dict-srsa", "token_rows-orflex"]
    checks += [f"decoder-{base}" for base in CONVERTERS]
    checks += expand_methods("zero2", "zero2_bf16", "zero3") if HAS_DEEPSPEED else []
    return launch_checks("torchrun", tmp_path_factory.mktemp("torchrun"), checks)


@both_methods
def test_ddp(torchrun, method):
    torchrun(f"ddp-{method}")


def test_ddp_with_an_unused_layer(torchrun):
    torchrun("ddp_unused_layer-srsa")


@both_methods
def test_fsdp2(torchrun, method):
    torchrun(f"fsdp2-{method}")


@both_methods
def test_fsdp2_over_a_bf16_base(torchrun, method):
    torchrun(f"fsdp2_bf16-{method}")


def test_fsdp2_with_a_parent_that_reads_the_weight(torchrun):
    torchrun("fsdp2_parent_reads_weight-srsa")


@pytest.mark.parametrize("base", CONVERTERS)
def test_lora_decoder_under_ddp_and_fsdp2(torchrun, base):
    torchrun(f"decoder-{base}")


def test_state_dict_checks_the_adapter_config(torchrun):
    torchrun("state_dict-srsa")


def test_token_rows_with_a_tied_head(torchrun):
    torchrun("token_rows-orflex")


@both_methods
def test_adapter_trainer_on_two_ranks(torchrun, method):
    torchrun(f"trainer-{method}")


@needs_deepspeed
@both_methods
def test_zero2(torchrun, method):
    torchrun(f"zero2-{method}")
    torchrun(f"zero2_bf16-{method}")


@needs_deepspeed
@both_methods
def test_zero3_is_refused(torchrun, method):
    torchrun(f"zero3-{method}")


def test_accelerate_launch(tmp_path):
    checks = expand_methods("accelerate")
    assert_passed = launch_checks("accelerate", tmp_path, checks)
    for check in checks:
        assert_passed(check)
