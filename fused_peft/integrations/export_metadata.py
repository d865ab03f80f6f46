"""Reads and writes ``fused_peft.json``: the manifest fields that an export's own format has no entry for."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from fused_peft.serialization.adapter_file import PathLike, write_file_atomically

FILE_NAME = "fused_peft.json"
_DATA_CONFIG_KEYS = (
    *("input_size", "test_input_size", "crop_pct", "test_crop_pct", "crop_mode"),
    *("interpolation", "mean", "std"),
)


class ExportMetadata(NamedTuple):
    base: dict[str, Any]  # the manifest's description of the base model, with its labels; empty if there is none
    metadata: dict[str, Any]  # as given to `save_adapter`


def select_data_config(pretrained_cfg: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of a timm model's ``pretrained_cfg`` that describe its preprocessing."""
    return {key: pretrained_cfg[key] for key in _DATA_CONFIG_KEYS if key in pretrained_cfg}


def write_export_metadata(directory: PathLike, contents: ExportMetadata) -> None:
    write_file_atomically(Path(directory, FILE_NAME), json.dumps(contents._asdict(), indent=2).encode())


def read_export_metadata(directory: Path) -> ExportMetadata:
    """Return empty fields if the directory has no such file, as when peft wrote it."""
    if not (path := directory / FILE_NAME).is_file():
        return ExportMetadata({}, {})
    try:
        fields = json.loads(path.read_bytes())
        return ExportMetadata(dict(fields["base"]), dict(fields["metadata"]))
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error
