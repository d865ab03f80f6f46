"""Reads and writes ``adapter.safetensors``, as docs/adapter-format.md specifies it."""

import contextlib
import json
import os
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch

from fused_peft.models.state.fingerprints import Fingerprint
from fused_peft.models.state.manifest import LayerSpec, Manifest, TokenRowsSpec, compute_tensor_checksum
from fused_peft.models.state.named_tensors import Tensors

FORMAT_VERSION = 3
FILE_NAME = "adapter.safetensors"
_MANIFEST_KEY, _CHECKSUM_KEY = "fused_peft", "fused_peft_checksum"
_ADDED_IN_FORMAT_2: dict[str, Any] = {"rows": {}, "untied": [], "frozen": [], "checksums": {}, "inner": ""}
_ADDED_IN_FORMAT_2 |= {"base": None, "base_fingerprints": {}, "unchecked": None}
_ADDED_IN_FORMAT_3: dict[str, Any] = {"token_rows": {}, "sign_digests": {}}

PathLike = str | os.PathLike[str]


def write_adapter(directory: PathLike, manifest: Manifest, tensors: Tensors) -> None:
    write_file_atomically(Path(directory, FILE_NAME), serialize_adapter(manifest, tensors))


def serialize_adapter(manifest: Manifest, tensors: Tensors) -> bytes:
    tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
    fields = {"format_version": FORMAT_VERSION, **vars(manifest)}
    for key in ("layers", "token_rows"):  # dataclasses.asdict would copy everything, which is slow
        fields[key] = {name: vars(spec) for name, spec in fields[key].items()}
    fingerprints = manifest.base_fingerprints.items()
    fields["base_fingerprints"] = {name: (entry.shape, entry.sample, entry.digests) for name, entry in fingerprints}
    fields["sign_digests"] = {name: entry.sign_digest for name, entry in fingerprints if entry.sign_digest}
    fields["checksums"] = {name: compute_tensor_checksum(tensor) for name, tensor in tensors.items()}
    text = json.dumps(fields, separators=(",", ":"))
    metadata = {"format": "pt", _MANIFEST_KEY: text, _CHECKSUM_KEY: str(zlib.crc32(text.encode()))}
    return safetensors.torch.save(tensors, metadata)


def write_file_atomically(path: Path, content: bytes) -> None:
    """Write ``content`` so that a crash or a full disk leaves an existing file intact."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as temporary_directory:
        with Path(temporary_directory, "partial").open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        Path(file.name).replace(path)


def read_manifest(source: PathLike) -> Manifest:
    with _open_adapter(source) as (manifest, _, _):
        return manifest


def read_adapter(source: PathLike) -> tuple[Manifest, Tensors]:
    """Read the adapter file ``source``, or the one in the directory ``source``, and verify its checksums."""
    with _open_adapter(source) as (manifest, checksums, file):
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    for name, value in tensors.items():
        if name in checksums and checksums[name] != compute_tensor_checksum(value):
            raise ValueError(f"the adapter in {source} is damaged: {name} has dtype {value.dtype} and a wrong checksum")
    return manifest, tensors


def get_adapter_path(source: PathLike) -> Path:
    return Path(source) if Path(source).is_file() else Path(source, FILE_NAME)


@contextlib.contextmanager
def _open_adapter(source: PathLike) -> Iterator[tuple[Manifest, dict[str, int], Any]]:
    if not (path := get_adapter_path(source)).is_file():
        raise FileNotFoundError(f"no adapter in {source}: {FILE_NAME} is missing")
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield *_parse_header(path, file.metadata() or {}), file
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or not a safetensors file: {error}") from error


def _parse_header(path: Path, metadata: dict[str, str]) -> tuple[Manifest, dict[str, int]]:
    if _MANIFEST_KEY not in metadata:
        raise ValueError(f"{path} was not saved by fused-peft")
    try:
        fields = json.loads(metadata[_MANIFEST_KEY])
        if (version := fields["format_version"]) in range(1, FORMAT_VERSION + 1):
            # A checksum that is present is always verified, since the version number itself may be damaged.
            checksum = metadata[_CHECKSUM_KEY] if version >= 3 else metadata.get(_CHECKSUM_KEY)
            if checksum not in (None, str(zlib.crc32(metadata[_MANIFEST_KEY].encode()))):
                raise ValueError("the manifest has a wrong checksum")
            fields |= (_ADDED_IN_FORMAT_2 if version < 2 else {}) | (_ADDED_IN_FORMAT_3 if version < 3 else {})
            return _parse_manifest(fields), dict(fields["checksums"])
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{path} has a damaged header: {error!r}") from error
    raise ValueError(
        f"{path} has adapter format version {version!r}, and this release reads versions 1 to {FORMAT_VERSION}; "
        "upgrade fused-peft"
    )


def _parse_manifest(fields: dict[str, Any]) -> Manifest:
    """Convert each field to its declared type, so that a malformed one raises here."""
    return Manifest(
        config=fields["config"],
        layers={name: LayerSpec(**spec) for name, spec in fields["layers"].items()},
        token_rows={name: _parse_token_rows(**spec) for name, spec in fields["token_rows"].items()},
        depths=dict(fields["depths"]),
        whole=[str(name) for name in fields["whole"]],
        rows={name: _parse_start_row(start) for name, start in fields["rows"].items()},
        tied={alias: str(name) for alias, name in fields["tied"].items()},
        untied=[str(name) for name in fields["untied"]],
        frozen=[str(name) for name in fields["frozen"]],
        fingerprints={name: [float(v) for v in values] for name, values in fields["fingerprints"].items()},
        base=None if fields["base"] is None else dict(fields["base"]),
        base_fingerprints={
            name: _parse_fingerprint(fields["sign_digests"].get(name, ""), *entry)
            for name, entry in fields["base_fingerprints"].items()
        },
        unchecked=None if fields["unchecked"] is None else [str(name) for name in fields["unchecked"]],
        inner=str(fields["inner"]),
        metadata=dict(fields["metadata"]),
    )


def _parse_start_row(start: Any) -> int:
    if type(start) is not int or start < 1:
        raise ValueError(f"a start row must be a positive integer, got {start!r}")
    return start


def _parse_token_rows(indices: Any, tied: Any) -> TokenRowsSpec:
    if not indices or len(set(indices)) < len(indices) or any(type(index) is not int for index in indices):
        raise ValueError("token row indices must be distinct integers")
    return TokenRowsSpec(indices, [str(name) for name in tied])


def _parse_fingerprint(sign_digest: Any, shape: Any, sample: Any, digests: Any) -> Fingerprint:
    fingerprint = Fingerprint([int(size) for size in shape], sample, list(map(str, digests)), str(sign_digest))
    fingerprint.decode_sample()  # raises if the sample is malformed
    return fingerprint
