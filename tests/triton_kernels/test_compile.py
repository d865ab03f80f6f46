"""Every tile of every Triton kernel compiles without defects for each supported GPU architecture."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.offline_compile import ARCHITECTURES, has_wgmma_hazard

ROOT = Path(__file__).parents[2]
# `make test` installs the oldest supported Triton here.
OLDEST_TRITON = ROOT / ".venv" / "triton-3.6"
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}


def compile_kernels(capability, **variables):
    command = [sys.executable, "-m", "tests.compile_for_gpu", str(capability)]
    result = subprocess.run(command, env=ENVIRONMENT | variables, cwd=ROOT, capture_output=True, text=True)
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert not [row for row in rows if row["defects"]]
    assert result.returncode == 0, result.stderr
    sources = "".join(path.read_text() for path in (ROOT / "triton_kernels").glob("*.py"))
    assert {row["kernel"] for row in rows} == set(re.findall(r"@triton.jit[^@]*?\ndef (\w+_kernel)\(", sources))
    return rows


@pytest.mark.parametrize("capability", ARCHITECTURES)
def test_every_kernel_compiles_without_defects(capability):
    compile_kernels(capability)


@pytest.mark.skipif(not OLDEST_TRITON.exists(), reason="run `make test` to install Triton 3.6")
def test_every_kernel_compiles_without_defects_for_hopper_on_the_oldest_triton():
    assert {row["triton"] for row in compile_kernels(90, PYTHONPATH=str(OLDEST_TRITON))} == {"3.6.0"}


@pytest.mark.parametrize(
    ("left_operand", "pending_count", "expected"),
    [("{%r5,%r6,%r7,%r8}", 3, True), ("{%r5,%r6,%r7,%r8}", 0, False), ("%rd1", 3, False)],
)
def test_the_wgmma_hazard_needs_a_register_operand_and_a_pending_group(left_operand, pending_count, expected):
    ptx = f"""
        wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {{%r1,%r2,%r3,%r4}}, {left_operand}, %rd2, %p1, 1, 1, 0;
        wgmma.wait_group.sync.aligned {pending_count};
    """
    assert has_wgmma_hazard(ptx) == expected


def test_a_repeated_launch_passes_the_driver_the_same_arguments_as_tritons_dispatch():
    subprocess.run([sys.executable, "-m", "tests.triton_kernels.launch_offline"], env=ENVIRONMENT, check=True)
