"""Copies a transformers model's tokenizer and processor files into an export."""

import shutil
from pathlib import Path
from typing import Any

from fused_peft.integrations import hub

_TOKENIZER_FILES = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab*", "merges.txt", "tekken.json"),
    *("*.model", "*.spm", "*.codes", "*.tiktoken"),
)
# Each group is taken from one directory, since its files must agree with each other.
_FILE_GROUPS = (_TOKENIZER_FILES, ("chat_template.*", "additional_chat_templates/*"), ("*processor_config.json",))


def copy_processor_files(adapter_source: str, base: dict[str, Any], output_directory: Path) -> None:
    """Copy the files saved with the adapter, which have its added tokens, or else those of the ``base`` model."""
    directories = [
        _locate_files(*(hub.parse_hub_id(adapter_source) or (adapter_source, None))),
        _locate_files(base["name"], base.get("revision"), base.get("subfolder") or ""),
    ]
    for patterns in _FILE_GROUPS:
        for directory in directories:
            paths = [path for pattern in patterns for path in directory.glob(pattern) if path.is_file()]
            for path in paths:
                (destination := output_directory / path.relative_to(directory)).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, destination)
            if paths:
                break


def _locate_files(name: str, revision: str | None, subfolder: str = "") -> Path:
    if Path(name).exists():
        return Path(name, subfolder) if Path(name).is_dir() else Path(name).parent
    patterns = [Path(subfolder, pattern).as_posix() for group in _FILE_GROUPS for pattern in group]
    return hub.download_files(name, revision, patterns) / subfolder
