"""The CUDA kernels' own source and launch geometry, run on the host under the sanitizers."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from fused_peft.ops.householder import cuda_backend
from fused_peft.reference import NORM_EPSILON
from tests.ops.householder.test_op import assert_accurate, measure_errors, sample_batch

HOST = Path(__file__).parent / "cuda_on_host"
FP32, FP16, BF16 = DTYPES = torch.float32, torch.float16, torch.bfloat16  # in the order of csrc's Dtype
NO_FAULT = {"dropped_barrier": -1, "workspace_deficit": 0}
CAN_FIX_ADDRESSES = subprocess.run("setarch -R true", shell=True, capture_output=True).returncode == 0

pytestmark = pytest.mark.skipif(shutil.which("g++") is None, reason="there is no g++")


class Case(NamedTuple):
    rows: int
    width: int
    k: int
    dtype: torch.dtype
    u_dtype: torch.dtype = FP32
    transpose: bool = False
    multiprocessor_count: int = 132  # an H100's; fewer make a block loop over tiles at a small size
    padding: int = 0  # the inputs' layout, in elements: between rows,
    step: int = 1  # between columns,
    offset: int = 0  # and from an aligned address
    needs_dx: bool = True
    batch: int = 1

    def sample_inputs(self):
        u, x, dy = sample_batch(self.batch, self.rows, self.width, self.k, self.dtype)
        if self.k > 2:
            u[:, 1] = 0
        return u.to(self.u_dtype), x, dy


CASES = {
    "ORFLEX's weights": Case(64, 576, 3, BF16, transpose=True),
    "one token": Case(1, 768, 1, FP16),
    "narrower than a row segment": Case(33, 3, 2, FP32),
    "odd width": Case(37, 131, 4, FP16, FP16),
    "ragged edge of aligned rows": Case(5, 139, 5, BF16, padding=5, transpose=True),
    "misaligned halves": Case(9, 136, 2, BF16, BF16, offset=1),
    "misaligned floats": Case(9, 136, 6, FP32, offset=1, transpose=True),
    "strided columns": Case(7, 40, 3, FP32, FP16, step=3),
    "16 vectors": Case(35, 128, 16, FP32),
    "17 vectors": Case(3, 48, 17, FP16, transpose=True),
    "33 vectors": Case(40, 44, 33, BF16),
    "64 vectors": Case(33, 72, 64, FP32, transpose=True),
    "blocks loop over rows": Case(600, 16, 3, FP32, multiprocessor_count=1),
    "blocks loop over columns": Case(20, 650, 5, FP16, multiprocessor_count=1),
    "many row groups": Case(1100, 8, 1, BF16),
    "widest": Case(2, 32768, 1, BF16),
    "offsets past 2³²": Case(3, 24, 2, FP16, padding=2**31),
    "x needs no gradient": Case(34, 24, 2, FP32, needs_dx=False),
    "a batch of ORFLEX's weights": Case(64, 264, 3, BF16, transpose=True, batch=3),
    "a batch with two blocks of vectors": Case(34, 131, 17, FP32, batch=2),
    "a batch whose items are misaligned": Case(1, 138, 1, FP16, FP16, batch=3),
    "a batch past 2³²": Case(2, 24, 2, FP16, padding=2**30, batch=3),
}


@pytest.fixture(scope="module")
def drivers(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cuda_on_host")
    flags = ["-std=c++20", "-Og", "-g1", "-fno-strict-aliasing", "-fno-sanitize-recover=all"]
    # UBSan adds misaligned vector loads, and out-of-bounds indices within shared memory.
    for name, checks in {"address": "address,alignment,bounds-strict", "thread": "thread"}.items():
        sources = [f"-I{HOST}", f"-I{cuda_backend.SOURCE_DIRECTORY}", HOST / "driver.cpp"]
        subprocess.run(["g++", *flags, f"-fsanitize={checks}", *sources, "-o", directory / name], check=True)
    return directory


def run_driver(driver, case, inputs, **options):
    dtypes = {"dtype": DTYPES.index(case.dtype), "u_dtype": DTYPES.index(case.u_dtype)}
    options = case._asdict() | dtypes | NO_FAULT | {"epsilon": NORM_EPSILON, "reverse_order": False} | options
    # The sanitizers of g++ 12 and 13 fail at random under the address randomization of recent kernels.
    fixed_addresses = ["setarch", "-R"] if CAN_FIX_ADDRESSES else []
    return subprocess.run(
        [*fixed_addresses, driver, *(f"{name}={float(value)}" for name, value in options.items())],
        input=b"".join(tensor.view(torch.uint8).numpy().tobytes() for tensor in inputs),
        env=os.environ | {"TSAN_OPTIONS": "halt_on_error=1 atexit_sleep_ms=0", "ASAN_OPTIONS": "detect_leaks=0"},
        capture_output=True,
    )


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_fp64_with_no_bad_access_or_race(drivers, name):
    case = CASES[name]
    u, x, dy = inputs = case.sample_inputs()
    address_run = run_driver(drivers / "address", case, inputs)
    assert address_run.returncode == 0, address_run.stderr.decode()
    thread_run = run_driver(drivers / "thread", case, inputs, reverse_order=True)
    assert thread_run.returncode == 0, thread_run.stderr.decode()
    assert thread_run.stdout == address_run.stdout, "the order of blocks or threads changed the result"

    templates = x, u.float(), x
    parts = torch.frombuffer(bytearray(address_run.stdout), dtype=torch.uint8).split(
        [template.nbytes for template in templates]
    )
    y, du, dx = (
        part.clone().view(template.dtype).view(template.shape) for part, template in zip(parts, templates, strict=True)
    )
    compared = 3 if case.needs_dx else 2
    for i in range(case.batch):
        assert_accurate(measure_errors((y[i], du[i], dx[i]), u[i], x[i], dy[i], case.transpose)[:, :compared])
    assert case.needs_dx or dx.isnan().all()


@pytest.mark.parametrize(
    ("sanitizer", "fault", "report"),
    [
        ("address", {"workspace_deficit": 1}, "AddressSanitizer: use-after-poison"),
        ("thread", {"dropped_barrier": 0}, "ThreadSanitizer: data race"),
        ("thread", {"dropped_barrier": 4}, "ThreadSanitizer: data race"),
    ],
)
def test_sanitizers_detect_an_injected_fault(drivers, sanitizer, fault, report):
    case = Case(32, 128, 3, FP32)
    result = run_driver(drivers / sanitizer, case, case.sample_inputs(), **fault)
    assert result.returncode != 0
    assert report in result.stderr.decode()
