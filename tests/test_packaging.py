# ruff: noqa: F401, F811 (fixtures are imported, then requested by name)
"""Installs from a wheel, an sdist and a git URL, into environments outside the checkout and with no network."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
import torch

from tests.recipes.fixtures import color_dataset, finetune_arguments, vit_directory

CHECKOUT = Path(__file__).parents[1]
pytestmark = pytest.mark.xdist_group("packaging")


def run_command(*command, cwd, **variables):
    # With the ninja of the environment that runs the tests.
    path = os.pathsep.join([os.environ["PATH"], sysconfig.get_path("scripts")])
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
    environment = inherited | {"PATH": path, "OMP_NUM_THREADS": "1", **variables}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree as a fresh git repository, with its wheel and sdist in dist/."""
    directory = tmp_path_factory.mktemp("source")
    for name in ("fused_peft", "triton_kernels", "csrc", "tests", "benchmarks"):
        shutil.copytree(CHECKOUT / name, directory / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, directory)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Import"]):
        run_command("git", *arguments, cwd=directory)
    run_command(sys.executable, "-m", "build", "--no-isolation", "--sdist", "--wheel", cwd=directory)
    return directory


@pytest.fixture(scope="module")
def installs(source, tmp_path_factory):
    """One environment per installation method, each linking to every installed package except fused-peft."""
    shared_packages = tmp_path_factory.mktemp("shared_packages")
    for entry in (entry for directory in site.getsitepackages() for entry in Path(directory).glob("*")):
        if "fused_peft" not in entry.name and not (shared_packages / entry.name).exists():
            (shared_packages / entry.name).symlink_to(entry)
    (wheel,), (sdist,) = source.glob("dist/*.whl"), source.glob("dist/*.tar.gz")
    environments = {}
    for install_method, requirement in {"wheel": wheel, "sdist": sdist, "git": f"git+{source.as_uri()}"}.items():
        prefix = environments[install_method] = tmp_path_factory.mktemp(install_method)
        venv.create(prefix, symlinks=True)
        (get_site_packages(prefix) / "shared_packages.pth").write_text(str(shared_packages))
        run_command(
            prefix / "bin/python", "-c", "from importlib.util import *; assert not find_spec('fused_peft')", cwd=prefix
        )
        offline = "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"
        run_command(prefix / "bin/python", "-m", "pip", "install", *offline, requirement, cwd=prefix)
    return environments


def get_site_packages(prefix):
    (directory,) = prefix.glob("lib/python*/site-packages")
    return directory


def test_wheel_contains_only_fused_peft(source):
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info/" not in name} == {"fused_peft"}


def test_sdist_contains_no_symlinks(source):
    """Windows and some unpackers would not follow them."""
    with tarfile.open(next(source.glob("dist/*.tar.gz"))) as sdist:
        assert all(member.isfile() or member.isdir() for member in sdist)


@pytest.mark.parametrize("install_method", ["wheel", "sdist", "git"])
def test_every_method_installs_the_same_files(source, installs, install_method):
    expected = read_files(source / "fused_peft")
    for linked in ("triton_kernels", "csrc"):
        expected |= {f"{linked}/{name}": content for name, content in read_files(source / linked).items()}
    assert read_files(get_site_packages(installs[install_method]) / "fused_peft") == expected
    assert (installs[install_method] / "bin/fused-peft").is_file()


def test_installed_command_trains(installs, finetune_arguments, tmp_path):
    run_command(
        installs["git"] / "bin/fused-peft",
        *finetune_arguments,
        "--output",
        tmp_path / "run",
        cwd=tmp_path,
        HF_HUB_OFFLINE="1",
    )
    assert (tmp_path / "run/adapter.safetensors").is_file()


@pytest.mark.skipif(torch.version.cuda is None or not shutil.which("nvcc"), reason="needs nvcc and a CUDA torch")
def test_the_extension_builds(installs, tmp_path):
    script = (
        "import fused_peft.ops.householder.cuda_backend as c; "
        "print(repr(c.get_extension_load_error()), c.SOURCE_DIRECTORY)"
    )
    variables = {"TORCH_EXTENSIONS_DIR": str(tmp_path), "TORCH_CUDA_ARCH_LIST": "8.0"}
    printed = run_command(installs["wheel"] / "bin/python", "-c", script, cwd=tmp_path, **variables)
    assert printed.strip() == f"'' {get_site_packages(installs['wheel'])}/fused_peft/csrc"
    assert len(list(tmp_path.glob("*/*.so"))) == 1
