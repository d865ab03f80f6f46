"""Launches a real Triton kernel on a driver that records instead of running. Run it with ``python -m``.

After any sequence of launches, `launch.run_kernel` must pass the driver the same arguments as Triton's dispatch.
"""

import types

import torch
import triton
import triton.language as tl

from benchmarks.offline_compile import OfflineDriver
from fused_peft.triton_kernels import launch


class RecordingDriver(OfflineDriver):
    def __init__(self):
        super().__init__(90)
        self.launches = []
        self.utils = types.SimpleNamespace(
            load_binary=lambda name, binary, *rest: (object(), object(), 32, 0, 1024),
            get_device_properties=lambda device: {"max_shared_mem": 2**20},
        )

    def launcher_cls(self, source, metadata):
        # The grid, stream and function, then four values for profilers, then the kernel's arguments.
        return lambda *args: self.launches.append((args[:5], [id(a) if torch.is_tensor(a) else a for a in args[9:]]))


@triton.jit(do_not_specialize=["token_count"])
def example_kernel(
    x_ptr, output_ptrs, token_count, stride, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr, UNSET: tl.constexpr = 3
):
    offs = tl.arange(0, BLOCK) * stride
    x = tl.load(x_ptr + offs, offs < token_count) * scale + WIDTH + UNSET
    if output_ptrs is not None:
        tl.store(output_ptrs[1] + offs, x)


def main():
    triton.runtime.driver.set_active(driver := RecordingDriver())
    x, dispatched, dispatch = torch.zeros(64), [], example_kernel.run
    pair, default_constants = (x, x), {"BLOCK": 16, "num_warps": 4}
    same_variant = [
        ((x, pair, token_count, 16, token_count / 2, 8), default_constants) for token_count in (5, 1, 16, 2**31 - 1)
    ]
    distinct_variants = [
        ((x, pair, 2**31, 16, 2.0, 8), default_constants),
        ((x[1:], pair, 5, 16, 2.0, 8), default_constants),
        ((x.half(), pair, 5, 16, 2.0, 8), default_constants),
        ((x, (x, x[1:]), 5, 16, 2.0, 8), default_constants),
        ((x, None, 5, 16, 2.0, 8), default_constants),
        ((x, pair, 5, 1, 2.0, 8), default_constants),
        ((x, pair, 5, 16, 2, 8), default_constants),
        ((x, pair, 5, 16, 2.0, 9), default_constants),
        ((x, pair, 5, 16, 2.0, 8), {"BLOCK": 32, "num_warps": 4}),
        ((x, pair, 5, 16, 2.0, 8), {"BLOCK": 16, "num_warps": 8}),
    ]
    example_kernel.run = lambda *args, **options: dispatched.append(args) or dispatch(*args, **options)
    for grid in ((3,), (3, 2), (3, 2, 4)):
        for args, constants in same_variant + distinct_variants:
            dispatch(*args, grid=grid, warmup=False, **constants)
            launch.run_kernel(example_kernel, grid, x.device, args, constants)
            assert driver.launches[-1] == driver.launches[-2], (args, constants)
    assert len(dispatched) == 1 + len(distinct_variants)


if __name__ == "__main__":
    main()
