"""Downloads adapters from the Hugging Face Hub, and uploads them with a model card."""

import html
import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from fused_peft.models.state.manifest import Manifest
from fused_peft.serialization import adapter_file, save

_REPO_ID_PATTERN = r"\w[\w.-]*/\w[\w.-]*"
_CARD_FILE = "README.md"
_SECTION_START, _SECTION_END = "<!-- fused-peft: start -->", "<!-- fused-peft: end -->"


def parse_hub_id(source: adapter_file.PathLike) -> tuple[str, str | None] | None:
    """Return the repository id and revision of ``user/name[@revision]``; None for a path or any other string."""
    match = re.fullmatch(f"({_REPO_ID_PATTERN})(?:@(.+))?", str(source))
    return (match[1], match[2]) if match and not Path(source).exists() else None


def download_files(repo_id: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """Download the files that match the glob ``patterns``, and return their directory in the Hub cache."""
    try:
        import huggingface_hub
    except ModuleNotFoundError as error:
        raise FileNotFoundError(f"{repo_id} is not a directory; if it is a Hub id, install huggingface_hub") from error
    try:
        return Path(huggingface_hub.snapshot_download(repo_id, revision=revision, allow_patterns=list(patterns)))
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"{repo_id} is not a directory, and the Hub download failed; check the name, your login and the "
            f"connection: {error}"
        ) from error


def push_adapter(
    model: nn.Module,
    repo_id: str,
    *,
    metadata: dict[str, Any] | None = None,
    private: bool | None = None,
    token: str | None = None,
) -> str:
    """Upload the adapter and a model card in one commit. Text that the user added to an existing card is kept.

    Args:
        model: An adapted model.
        repo_id: The repository, as ``user/name``. It is created if it does not exist.
        metadata: As for `save_adapter`. It also appears in the card.
        private: The visibility of a new repository.
        token: A Hub access token; by default, the one stored by ``hf auth login``.

    Returns:
        The URL of the commit.

    Raises:
        ValueError: If `save_adapter` would refuse the model.
    """
    import huggingface_hub

    manifest, tensors = save.collect_adapter_tensors(model, metadata)
    api = huggingface_hub.HfApi(token=token, library_name="fused-peft")
    with tempfile.TemporaryDirectory() as directory:
        adapter_file.write_adapter(directory, manifest, tensors)
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        has_card = api.file_exists(repo_id, _CARD_FILE)
        old_card = Path(api.hf_hub_download(repo_id, _CARD_FILE)).read_bytes().decode("utf-8-sig") if has_card else ""
        card = _render_model_card(old_card, repo_id, manifest, sum(tensor.numel() for tensor in tensors.values()))
        Path(directory, _CARD_FILE).write_bytes(card.encode())
        return api.upload_folder(repo_id=repo_id, folder_path=directory, commit_message="Upload the adapter").commit_url


def _render_model_card(old_card: str, repo_id: str, manifest: Manifest, value_count: int) -> str:
    from huggingface_hub import RepoCard

    card = RepoCard(old_card or "---\n{}\n---\n")
    base, methods = manifest.base or {}, sorted({spec.method for spec in manifest.layers.values()})
    card.data["library_name"] = "fused-peft"
    card.data["tags"] = list(dict.fromkeys([*(card.data.get("tags") or []), "fused-peft", *methods]))
    if base_repo_id := _get_base_repo_id(base):
        card.data["base_model"], card.data["base_model_relation"] = base_repo_id, "adapter"

    entries = {
        "Base model": base.get("name"),
        "Base revision": base.get("revision"),
        "Base class": base.get("class"),
        "Labels": base.get("labels"),
        "Adapter config": manifest.config,
        "Metadata": manifest.metadata,
    }
    call = f'fp.from_pretrained("{repo_id}")' if base.get("name") else f'fp.load_adapter(base_model, "{repo_id}")'
    section = [
        _SECTION_START,
        f"This adapter for {len(manifest.layers)} layers was trained with fused-peft. It holds {value_count:,} "
        "values, and needs its base model.",
        f"```python\nimport fused_peft as fp\n\nmodel = {call}\n```",
        *(f"{title}:\n\n{_format_verbatim(value)}" for title, value in entries.items() if value),
        _SECTION_END,
    ]
    before, _, rest = card.text.partition(_SECTION_START)
    text = "\n\n".join([before.strip(), *section, rest.partition(_SECTION_END)[2].strip()]).strip()
    return f"---\n{card.data.to_yaml()}\n---\n\n{text}\n"


def _get_base_repo_id(base: dict[str, Any]) -> str:
    """Return the base model's Hub id, or "" if it has none: the Hub rejects any other value for ``base_model``."""
    name = base.get("name") or ""
    if base.get("library") == "timm":
        name = name.removeprefix("hf-hub:") if ":" in name else f"timm/{name}" if "." in name else ""
    return name if re.fullmatch(_REPO_ID_PATTERN, name) and not Path(name).exists() else ""


def _format_verbatim(value: Any) -> str:
    """Markdown is not parsed inside ``<pre>``, and the escaping prevents ``value`` from closing the element."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=2)
    return f"<pre>{html.escape(text, quote=False)}</pre>"
