"""Recognizes transformers' models and reads their configuration and checkpoint location."""

import json
import sys
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from fused_peft.compat import checkpoint_files, module_names

# The config entry that lists the checksums of the adapters merged into the weights.
MERGED_ADAPTERS_KEY = "fused_peft_merged"
# Config entries that the manifest stores elsewhere, or that do not change the model's output.
_IGNORED_CONFIG_KEYS = {
    *("id2label", "label2id", "vocab_size", "dtype", "quantization_config"),
    *("architectures", "transformers_version", "use_cache", MERGED_ADAPTERS_KEY),
}
_MAX_SUBFOLDER_DEPTH = 2


def is_transformers_model(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def get_lm_head(model: Any) -> nn.Module | None:
    return model.get_output_embeddings() if is_transformers_model(model) else None


def get_merged_adapters(model: Any) -> list[str]:
    """Return the checksums of the adapters merged into the model. Only transformers' checkpoints record them."""
    return list(getattr(model.config, MERGED_ADAPTERS_KEY, [])) if is_transformers_model(model) else []


class CheckpointLocation(NamedTuple):
    """Where a model was loaded from. Each field is None if it is unknown or does not apply."""

    directory: Path | None = None
    revision: str | None = None  # the commit hash on the Hub
    subfolder: str | None = None
    config: Any = None  # the checkpoint's


# For each model, by its name_or_path: the answer must not change while it trains.
_LOCATIONS: weakref.WeakKeyDictionary[nn.Module, dict[str, CheckpointLocation]] = weakref.WeakKeyDictionary()


def locate_checkpoint(model: Any) -> CheckpointLocation:
    """Return the local checkpoint that the model was loaded from.

    transformers does not record the subfolder, nor always the commit, so the weights decide among several candidates.
    """
    locations = _LOCATIONS.setdefault(model, {})
    if (name := model.name_or_path) not in locations:
        location = _select_location(model) if name else CheckpointLocation()
        locations[name] = location._replace(config=_load_config(type(model.config), location.directory))
    return locations[name]


def _select_location(model: Any) -> CheckpointLocation:
    commit = getattr(model.config, "_commit_hash", None)
    if not (candidates := _list_checkpoints(model.name_or_path, commit)):
        return CheckpointLocation(revision=commit)
    directories = list(candidates)
    can_compare = len(directories) > 1 and not _has_only_pickled_weights(directories[0])
    if can_compare and (selected := checkpoint_files.select_checkpoint(directories, model)):
        return candidates[selected]
    default, commits = candidates[directories[0]], {location.revision for location in candidates.values()}
    return default if len(commits) == 1 else default._replace(revision=None)


def _has_only_pickled_weights(directory: Path) -> bool:
    return any(directory.glob("pytorch_model*.bin")) and not any(directory.glob("model*.safetensors"))


def _list_checkpoints(name: str, commit: str | None) -> dict[Path, CheckpointLocation]:
    """Return the candidates, starting with the one that ``from_pretrained(name)`` would load."""
    from huggingface_hub.constants import HF_HUB_CACHE

    roots: dict[Path, str | None] = {Path(name): None}
    if not Path(name).is_dir():
        repository = Path(HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
        main_commits = [path.read_text().strip() for path in repository.glob("refs/main")]
        snapshots = repository.glob(f"snapshots/{commit or '*'}")
        roots = {p: p.name for p in sorted(snapshots, key=lambda p: (p.name not in main_commits, -p.stat().st_mtime))}
    return {
        path: CheckpointLocation(path, commit, path.relative_to(root).as_posix() if depth else None)
        for depth in range(_MAX_SUBFOLDER_DEPTH + 1)
        for root, commit in roots.items()
        for path in sorted(file.parent for file in root.glob("*/" * depth + "config.json"))
        if not (depth and any(path.glob("adapter*.safetensors")))  # a Trainer checkpoint of an adapted model
    }


def find_untied_parameters(model: Any) -> set[Tensor]:
    """Return the parameters that the model's config ties to another, but that are separate in this instance."""
    tensors, ties = module_names.get_named_tensors(model), model.get_expanded_tied_weights_keys(all_submodels=True)
    return {tensors[name] for name in ties if name in tensors and tensors[name] is not tensors.get(ties[name])}


def may_tie_head(model: Any) -> bool:
    """Return whether loading the model's checkpoint again may tie its head to its embedding."""
    if not is_transformers_model(model):
        return False
    config = locate_checkpoint(model).config or model.config  # a merge may have changed the latter
    is_tied = any(getattr(part, "tie_word_embeddings", False) for part in (config, config.get_text_config()))
    return is_tied or (config is model.config and bool(get_merged_adapters(model)))


def _load_config(config_class: Any, directory: Path | None) -> Any:
    try:
        return config_class.from_pretrained(directory, local_files_only=True) if directory else None
    except OSError:
        return None


def get_resized_vocab_sizes(model: Any) -> tuple[int, int] | None:
    """Return the sizes before and after ``resize_token_embeddings``: None if it was not called, 0 if unknown."""
    size = getattr(model.config.get_text_config(), "vocab_size", None)
    modules = module_names.get_named_modules(model)
    embedding = next((n for n, m in modules.items() if isinstance(m, nn.Embedding) and len(m.weight) == size), None)
    if size is None or embedding is None:
        return None
    # Resizing updates `vocab_size` on the model that it was called on, but not on the backbone inside it.
    recorded = [vars(modules[name]).get("vocab_size") for name in module_names.iter_ancestors(embedding)]
    if checkpoint_config := locate_checkpoint(model).config:
        old_size = getattr(checkpoint_config.get_text_config(), "vocab_size", size)
    elif not model.name_or_path and recorded[-1] and len(recorded) > 1 and not any(recorded[:-1]):
        old_size = 0
    else:
        old_size = next((value for value in recorded if value and value != size), size)
    return None if old_size == size else (old_size, size)


def get_config_overrides(model: Any) -> dict[str, Any]:
    """Return the config entries that differ from those of the model's checkpoint; empty if that is not available."""
    if not (checkpoint_config := locate_checkpoint(model).config):
        return {}
    return _diff_configs(*(json.loads(c.to_json_string(use_diff=False)) for c in (checkpoint_config, model.config)))


def _diff_configs(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    changed = {}
    for key, value in new.items():
        if key in _IGNORED_CONFIG_KEYS or key.startswith("_") or value == old.get(key):
            continue
        if not (isinstance(value, dict) and "model_type" in value and isinstance(old.get(key), dict)):
            changed[key] = value
        elif nested := _diff_configs(old[key], value):
            changed[key] = nested
    return changed
