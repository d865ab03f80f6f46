"""The CUDA kernels of the Householder chain: the supported inputs, and their build on first use."""

import functools
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import warnings
from pathlib import Path
from subprocess import PIPE, STDOUT
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fused_peft._private import run_at_trace_time
from fused_peft.reference import NORM_EPSILON

SOURCE_DIRECTORY = Path(__file__).parents[2] / "csrc"
MAX_REFLECTIONS = 64
MAX_BATCH = 65535  # the third axis of a grid
_EXTENSION_NAME = "fused_peft_householder"
_TILE_COLUMNS = 128
# Torch reads CUDA_HOME once, on import, and finds ninja on PATH. A child process can receive both variables
# without a change to the caller's environment.
_BUILD_SCRIPT = """
import sys
from torch.utils.cpp_extension import load
load(sys.argv[1], sys.argv[3:], build_directory=sys.argv[2], verbose=True,
     extra_cflags=["-O2"], extra_cuda_cflags=["-Xptxas=-v"])
"""


class BuildError(RuntimeError):
    """The extension cannot be built here."""


def can_use_cuda_kernels(u: Tensor, x: Tensor) -> bool:
    """Whether the kernels apply to ``u`` and ``x``. The first call with supported inputs builds the extension."""
    return (
        x.is_cuda
        and torch.float64 not in (u.dtype, x.dtype)
        and is_kernel_shape_supported(x, u.shape[-2])
        and _is_extension_usable()
    )


def is_kernel_shape_supported(x: Tensor, k: int) -> bool:
    """Whether ``k`` reflections of ``x`` are launch-bound or memory-bound. Otherwise cuBLAS is faster."""
    rows, width = x.shape[:-1].numel(), x.shape[-1]
    if rows == 0 or x.shape[:-2].numel() > MAX_BATCH or not 1 <= k <= MAX_REFLECTIONS:
        return False
    if k <= 4 and width >= _TILE_COLUMNS and width % 8 == 0:
        return True
    return rows * max(width, _TILE_COLUMNS) <= (2**24 if k <= 16 else 2**20)


def forward(u: Tensor, x: Tensor, transpose: bool) -> Tensor:
    return load_extension().forward(u, x, transpose, NORM_EPSILON)


def backward(u: Tensor, x: Tensor, dy: Tensor, transpose: bool, needs_dx: bool) -> tuple[Tensor, Tensor | None]:
    """Return ``(du, dx)``. ``du`` is fp32."""
    return load_extension().backward(u, x, dy, transpose, NORM_EPSILON, needs_dx)


@functools.cache
def get_extension_load_error() -> str:
    """Build and load the extension. Return the error message, or an empty string on success."""
    try:
        load_extension()
    except (BuildError, ImportError, OSError) as error:
        return str(error)
    return ""


@functools.cache
def load_extension() -> ModuleType:
    library = get_library_path()
    if not library.exists():
        _build_extension(library)
    spec = importlib.util.spec_from_file_location(_EXTENSION_NAME, library)
    assert spec and spec.loader
    try:
        module = importlib.util.module_from_spec(spec)
    except ImportError as error:
        raise ImportError(f"{error}; delete {library.parent} to have it built again") from error
    spec.loader.exec_module(module)
    return module


def get_library_path() -> Path:
    """Return the extension's path in the cache. The directory name is a hash of every input of the build."""
    if torch.version.cuda is None:
        raise BuildError(f"torch {torch.__version__} was built without CUDA")
    if sys.platform != "linux":
        raise BuildError("the extension is built on Linux only")
    build_inputs = (torch.__version__, sysconfig.get_config_var("SOABI"), _get_architectures(), _BUILD_SCRIPT)
    sources = b"".join(path.read_bytes() for path in _list_sources(".cpp", ".cu", ".cuh", ".h"))
    digest = hashlib.sha256(repr(build_inputs).encode() + sources).hexdigest()[:16]
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or Path(cache, "torch_extensions")
    return Path(root).expanduser().absolute() / f"{_EXTENSION_NAME}_{digest}" / f"{_EXTENSION_NAME}.so"


@run_at_trace_time
def _is_extension_usable() -> bool:
    return _load_extension_or_warn()


@functools.cache
def _load_extension_or_warn() -> bool:
    if load_error := get_extension_load_error():
        warnings.warn(f"Householder products run in PyTorch, without their kernels: {load_error}", stacklevel=2)
    return not load_error


def _list_sources(*suffixes: str) -> list[Path]:
    return sorted(path for path in SOURCE_DIRECTORY.iterdir() if path.suffix in suffixes)


def _get_architectures() -> str:
    """Return the value of TORCH_CUDA_ARCH_LIST that torch will use."""
    if (configured := os.environ.get("TORCH_CUDA_ARCH_LIST", "")) not in ("", "native"):
        return configured
    capabilities = {torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}
    if not capabilities:
        raise BuildError("there is no GPU to build for, and TORCH_CUDA_ARCH_LIST is not set")
    return ";".join(f"{major}.{minor}" for major, minor in sorted(capabilities))


def find_toolkit_root() -> Path:
    """Return the CUDA toolkit's root as nvcc reports it, because the nvcc on PATH may be a wrapper script."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = shutil.which("nvcc", path=f"{home}/bin" if home else f"{_get_search_path()}:/usr/local/cuda/bin")
    if nvcc is None:
        raise BuildError(f"there is no nvcc in {home}/bin" if home else "nvcc is not on PATH; set CUDA_HOME")
    output = _run_command([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull]).stdout
    bin_directory = re.search(r"_HERE_=(.+)", output)
    major = re.search(r"__CUDACC_VER_MAJOR__=(\d+)", output)
    if bin_directory is None or major is None:
        raise BuildError(f"{nvcc} does not work: {output.strip()[-500:]}")
    if not str(torch.version.cuda).startswith(f"{major[1]}."):
        raise BuildError(f"{nvcc} is from CUDA {major[1]}, but torch was built for CUDA {torch.version.cuda}")
    return Path(home) if home else Path(bin_directory[1]).parent


def _get_search_path() -> str:
    """Return PATH plus this environment's scripts directory, in case the environment is not activated."""
    return f"{os.environ.get('PATH', os.defpath)}:{sysconfig.get_path('scripts')}"


def _build_extension(library: Path) -> None:
    import fcntl

    settings = {"CUDA_HOME": str(find_toolkit_root()), "PATH": _get_search_path()}
    if shutil.which("ninja", path=settings["PATH"]) is None:
        raise BuildError("ninja is not installed: pip install 'fused-peft[cuda]'")
    build_directory, log = library.with_name("work"), library.with_name("build.log")
    library.parent.mkdir(parents=True, exist_ok=True)
    # One rank builds while the others wait. The lock is released when its holders exit, so it is never stale. The
    # child inherits it, in case it outlives this process. The library is moved into the cache atomically.
    with library.with_name("lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if library.exists():
            return
        shutil.rmtree(build_directory, ignore_errors=True)
        build_directory.mkdir(exist_ok=True)
        sources = _list_sources(".cpp", ".cu")
        command = [sys.executable, "-P", "-c", _BUILD_SCRIPT, _EXTENSION_NAME, build_directory, *sources]
        result = _run_command(command, env=os.environ | settings, pass_fds=[lock.fileno()])
        log.write_text(result.stdout)
        if result.returncode:
            errors = re.findall(r".*error.*", result.stdout, re.IGNORECASE) or ["no message"]
            raise BuildError(f"the build failed ({errors[0].strip()[:300]}); see {log}")
        (build_directory / library.name).replace(library)
        shutil.rmtree(build_directory, ignore_errors=True)


def _run_command(command: list[Any], **options: Any) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, stdout=PIPE, stderr=STDOUT, text=True, errors="replace", **options)
