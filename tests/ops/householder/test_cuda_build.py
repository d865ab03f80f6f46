"""The extension's build on first use. None of this needs a GPU."""

import re
import shutil
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fused_peft.ops.householder import cuda_backend as cuda

ARCHITECTURES = ["8.0", "8.9", "9.0", "10.0", "12.0"]

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="torch was built without CUDA")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    """Each test starts with empty disk and function caches."""
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", ";".join(ARCHITECTURES))
    cached_functions = cuda.load_extension, cuda.get_extension_load_error, cuda._load_extension_or_warn
    for function in cached_functions:
        function.cache_clear()
    yield
    for function in cached_functions:
        function.cache_clear()


def install_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def install_fake_nvcc(directory, toolkit, major):
    report = f"echo '#$ _HERE_={toolkit}/bin'; echo -D__CUDACC_VER_MAJOR__={major}"
    install_script(directory / "nvcc", f'[ "$1" = --dryrun ] && {{ {report}; }}')


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="there is no nvcc")
def test_builds_once_after_a_killed_build_with_no_spills(monkeypatch):
    library = cuda.get_library_path()
    for stale_file in ("lock", "work/lock", f"work/{library.name}"):
        install_script(library.parent / stale_file, "half written")
    commands, run = [], cuda._run_command
    monkeypatch.setattr(
        cuda, "_run_command", lambda command, **options: commands.append(command) or run(command, **options)
    )
    with ThreadPoolExecutor() as ranks:
        list(ranks.map(cuda._build_extension, [library] * 3))
    assert sum("-c" in command for command in commands) == 1

    commands.clear()
    assert cuda.get_extension_load_error() == ""
    assert commands == [], "a cached build needs no toolkit"

    log = library.with_name("build.log").read_text()
    kernels = re.findall(r"Compiling entry function '\w*?\d([a-z_]+)_kernel\w*' for 'sm_(\d+)'", log)
    names = ("project", "forward", "backward", "sum_groups")
    assert set(kernels) == {(name, arch.replace(".", "")) for name in names for arch in ARCHITECTURES}
    local_bytes = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)
    assert len(local_bytes) >= 3 * len(kernels) and set(local_bytes) == {"0"}

    u, x = torch.ones(2, 8), torch.ones(3, 8)
    with pytest.raises((ValueError, RuntimeError), match="one CUDA device"):
        cuda.forward(u, x, False)
    with pytest.raises((ValueError, RuntimeError), match="1 to 64 vectors, got 65"):
        cuda.backward(torch.ones(cuda.MAX_REFLECTIONS + 1, 8), x, x, False, True)
    with pytest.raises((ValueError, RuntimeError), match="at most 65535, got 65536"):
        cuda.forward(*torch.ones(2, cuda.MAX_BATCH + 1, 1, 8), False)


def test_toolkit_is_found_behind_a_wrapper_script(tmp_path, monkeypatch):
    install_fake_nvcc(tmp_path / "wrappers", tmp_path / "toolkit", torch.version.cuda.split(".")[0])
    monkeypatch.setenv("PATH", str(tmp_path / "wrappers"))
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.delenv("CUDA_PATH", raising=False)
    assert cuda.find_toolkit_root() == tmp_path / "toolkit"


def test_toolkit_of_another_major_version_is_refused(tmp_path, monkeypatch):
    install_fake_nvcc(tmp_path / "bin", tmp_path, 9)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert "is from CUDA 9, but torch was built for" in cuda.get_extension_load_error()


def test_failed_build_names_the_error_and_its_log(tmp_path, monkeypatch):
    install_fake_nvcc(tmp_path / "bin", tmp_path, torch.version.cuda.split(".")[0])
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(cuda, "_BUILD_SCRIPT", "raise SystemExit('forward.cu(3): error: no good')")
    library = cuda.get_library_path()
    log = library.with_name("build.log")
    assert cuda.get_extension_load_error() == f"the build failed (forward.cu(3): error: no good); see {log}"
    assert log.exists() and not library.exists()


def test_corrupt_library_error_names_the_directory_to_delete():
    install_script(cuda.get_library_path(), "not a library")
    assert f"delete {cuda.get_library_path().parent}" in cuda.get_extension_load_error()


def test_without_nvcc_pytorch_runs_with_one_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    cuda_tensor_stub = types.SimpleNamespace(is_cuda=True, dtype=torch.float32, shape=torch.Size([3, 8]))
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert not cuda.can_use_cuda_kernels(cuda_tensor_stub, cuda_tensor_stub) and not cuda.can_use_cuda_kernels(
            cuda_tensor_stub, cuda_tensor_stub
        )
    assert len(caught) == 1 and f"no nvcc in {tmp_path}/bin" in str(caught[0].message)


def test_another_gpu_or_an_edited_header_gets_its_own_build(tmp_path, monkeypatch):
    first = cuda.get_library_path()
    monkeypatch.setattr(cuda, "SOURCE_DIRECTORY", shutil.copytree(cuda.SOURCE_DIRECTORY, tmp_path / "copy"))
    assert cuda.get_library_path() == first
    (cuda.SOURCE_DIRECTORY / "tiles.cuh").write_text("// edited")
    edited = cuda.get_library_path()
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.6")
    assert len({first, edited, cuda.get_library_path()}) == 3
