"""Compiles recorded Triton launches for a GPU that need not be present, and checks the generated code."""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

from fused_peft.triton_kernels import launch


class Architecture(NamedTuple):
    multiprocessor_count: int
    shared_memory_bytes: int  # per block


# A100, RTX 4090, H100, B200 and RTX 5090, by compute capability.
ARCHITECTURES = {
    80: Architecture(108, 166_912),
    89: Architecture(128, 101_376),
    90: Architecture(132, 232_448),
    100: Architecture(148, 232_448),
    120: Architecture(170, 101_376),
}


class Launch(NamedTuple):
    """The arguments of `launch.dispatch_kernel`."""

    kernel: Any
    grid: tuple[int, ...]
    device: torch.device
    args: tuple[Any, ...]
    constants: dict[str, Any]


class KernelReport(NamedTuple):
    register_count: int
    spilled_bytes: int
    shared_memory_bytes: int
    mma_instruction: str | None
    has_vector_loads: bool
    has_wgmma_hazard: bool

    def find_defects(self, shared_memory_limit: int) -> list[str]:
        """Return a description of each property that a shipped kernel must not have."""
        checks = {
            f"spills {self.spilled_bytes} bytes": self.spilled_bytes > 0,
            f"needs {self.shared_memory_bytes} bytes of shared memory": self.shared_memory_bytes > shared_memory_limit,
            "has a wgmma with a register operand and a pipelined loop": self.has_wgmma_hazard,
        }
        return [description for description, has_failed in checks.items() if has_failed]


class OfflineDriver:
    """The part of Triton's driver interface that compilation needs."""

    def __init__(self, capability: int) -> None:
        from triton.backends.compiler import GPUTarget

        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


@contextlib.contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """Yield a list that collects the Triton launches of the block. Launches on meta tensors do not run."""
    launches, dispatch_kernel = [], launch.dispatch_kernel

    def record_launch(*args: Any) -> None:
        launches.append(Launch(*args))
        dispatch_kernel(*args)

    with mock.patch.object(launch, "dispatch_kernel", record_launch):
        yield launches


def has_wgmma_hazard(ptx: str) -> bool:
    """Whether ``ptx`` has a ``wgmma`` whose left operand is in registers, and leaves any ``wgmma`` in flight.

    Triton before 3.7 can overwrite those registers while the instruction still reads them (Triton issue 9433).
    """
    has_register_operand = re.search(r"wgmma\.mma_async\S*\s*\{[^}]*\}\s*,\s*\{", ptx)
    return bool(has_register_operand and re.search(r"wgmma\.wait_group\.sync\.aligned\s+[1-9]", ptx))


def compile_launch(recorded: Launch) -> KernelReport:
    """Compile for the active driver's target. Triton specializes the arguments as it would for a real launch."""
    import triton

    compiled = recorded.kernel.warmup(*recorded.args, grid=(1,), **recorded.constants)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    ((register_count, stack_bytes),), ptx = re.findall(r"REG:(\d+) STACK:(\d+)", usage), compiled.asm["ptx"]
    return KernelReport(
        register_count=int(register_count),
        spilled_bytes=int(stack_bytes),
        shared_memory_bytes=compiled.metadata.shared,
        mma_instruction=next((name for name in ("tcgen05.mma", "wgmma", "mma.sync") if name in ptx), None),
        has_vector_loads=bool(re.search(r"ld\.global[.\w:]*\.v[48]\.|cp\.async\.cg", ptx)),
        has_wgmma_hazard=has_wgmma_hazard(ptx),
    )
