import gc
import os

import pytest
import torch

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for deterministic mode
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")  # no test reaches the Hub
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
# Read when Triton is first imported. With a GPU the kernels are compiled instead.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)] if torch.cuda.is_available() else ["cpu"]


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=DEVICES[-1:])
def kernel_device(request):
    """The device on which the Triton kernels run: the GPU, or without one the CPU, in Triton's interpreter."""
    return torch.device(request.param)


@pytest.fixture(params=["torch", "triton"])
def backend(request, device):
    """Runs the test under each fused backend that this device has."""
    import fused_peft as fp

    if request.param == "triton" and (reason := fp.backends.get_triton_unsupported_reason(device, torch.float32)):
        pytest.skip(reason)
    with fp.backend(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def random_seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def native_half_precision(monkeypatch):
    """Disable the fp32 fallback for half precision, which test_emulated_dtypes.py tests, on every CPU."""
    monkeypatch.setattr("fused_peft.ops.dense.EMULATED_DTYPES", set())


@pytest.fixture
def release_gpu_memory():
    """Release cached GPU memory after the test, because other workers share the GPU."""
    yield
    torch.cuda.empty_cache()


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
    if os.environ.get("TRITON_INTERPRET") == "1":
        from tests import triton_interpreter

        monkeypatch = pytest.MonkeyPatch()
        config.add_cleanup(monkeypatch.undo)
        triton_interpreter.patch_bf16(monkeypatch)
        triton_interpreter.remove_overhead(monkeypatch)


def pytest_collection_finish():
    """Exclude the imported libraries' millions of objects from every later garbage collection."""
    gc.freeze()


def pytest_collection_modifyitems(items):
    """Remove the combination of the Triton backend and float64, which does not exist, and skip GPU tests."""

    def is_supported(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return parameters.get("dtype") is not torch.float64 or parameters.get("backend") != "triton"

    items[:] = filter(is_supported, items)
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def guard_bands(monkeypatch):
    """New tensors start as NaN, and each tensor that a Triton kernel gets lies between NaN guard bands."""
    from fused_peft._private import tree_leaves, tree_map_only
    from fused_peft.triton_kernels import launch

    band_size, dispatch_kernel = 1024, launch.dispatch_kernel

    def guarded_dispatch(kernel, grid, device, args, constants):
        if device.type == "meta":
            return
        copies, bands = {}, []
        for tensor in (arg for arg in tree_leaves(args) if isinstance(arg, torch.Tensor)):
            assert tensor.is_contiguous()
            start = band_size + tensor.data_ptr() % 16 // tensor.itemsize  # preserves the alignment
            stop = start + tensor.numel()
            buffer = tensor.new_full((stop + band_size,), torch.nan if tensor.is_floating_point() else 1)
            copies[tensor] = buffer[start:stop].copy_(tensor.flatten())
            bands += [buffer[:start], buffer[stop:]] if tensor.is_floating_point() else []
        dispatch_kernel(kernel, grid, device, tree_map_only(torch.Tensor, copies.__getitem__, args), constants)
        assert all(band.isnan().all() for band in bands)
        for tensor, copy in copies.items():
            tensor.data.copy_(copy.view_as(tensor))

    monkeypatch.setattr(launch, "dispatch_kernel", guarded_dispatch)
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills torch.empty with NaN
    yield
    torch.use_deterministic_algorithms(False)
