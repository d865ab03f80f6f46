"""Records what a merge changed in a timm or transformers model, and saves and describes the merged model."""

import copy
import functools
import itertools
import json
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fused_peft.compat import library_models, module_names, peft
from fused_peft.compat.transformers import MERGED_ADAPTERS_KEY, get_merged_adapters, is_transformers_model
from fused_peft.integrations import export_metadata
from fused_peft.models.state import named_tensors
from fused_peft.serialization import adapter_file
from fused_peft.serialization.adapter_file import PathLike

CONFIG_FILE = "config.json"
_MERGED_TENSORS_ATTRIBUTE = "_fused_peft_merged_tensors"


def record_merge(model: Any, adapter_id: str, changed_tensors: Collection[Tensor]) -> None:
    """Record a merge on a timm or transformers model, whose ``changed_tensors`` now differ from its checkpoint."""
    names = {name for name, tensor in module_names.get_named_tensors(model).items() if tensor in changed_tensors}
    vars(model)[_MERGED_TENSORS_ATTRIBUTE] = names.union(vars(model).get(_MERGED_TENSORS_ATTRIBUTE, ()))
    if is_transformers_model(model):
        setattr(model.config, MERGED_ADAPTERS_KEY, [*get_merged_adapters(model), adapter_id])
        vars(model)["save_pretrained"] = functools.partial(_save_pretrained, model)  # no mixin: the class is restored
        _align_config_with_ties(model)


def restore_save_pretrained(model: nn.Module) -> None:
    """Remove the ``save_pretrained`` that `record_merge` set, which would hide that of a new adapter."""
    if getattr(vars(model).get("save_pretrained"), "func", None) is _save_pretrained:
        del vars(model)["save_pretrained"]


def find_merged_tensor_names(root: nn.Module) -> set[str]:
    """Return the base tensors that earlier merges changed since the model was loaded from its checkpoint."""
    backbones = library_models.find_library_models(root)
    return named_tensors.get_base_tensors(root).keys() & {
        module_names.join_names(prefix, name)
        for prefix, module in module_names.get_named_modules(root).items()
        if module in backbones
        for name in vars(module).get(_MERGED_TENSORS_ATTRIBUTE, ())
    }


def _align_config_with_ties(model: Any) -> None:
    """If the adapter untied a weight, set ``tie_word_embeddings=False`` so that loading does not tie it again."""
    tensors = module_names.get_named_tensors(model)
    tied_names = model.get_expanded_tied_weights_keys(all_submodels=True)
    if all(tensors.get(target) is tensors.get(source) for target, source in tied_names.items()):
        return
    # The flag controls all of a model's ties, so each tied name needs its own copy of the weight.
    for target, source in tied_names.items():
        if isinstance(tensor := tensors.get(target), nn.Parameter) and tensor is tensors.get(source):
            owner, _, key = target.rpartition(".")
            if model.get_submodule(owner) is model.get_submodule(source.rpartition(".")[0]):  # as in a resized BART
                model.set_submodule(owner, copy.deepcopy(model.get_submodule(owner)))
            else:
                setattr(model.get_submodule(owner), key, copy.deepcopy(tensor))
            vars(model.get_parameter(target)).update(vars(tensor))
    for module in filter(is_transformers_model, model.modules()):
        module.all_tied_weights_keys = {}
        for config in (module.config, module.config.get_text_config()):
            if getattr(config, "tie_word_embeddings", False):
                config.tie_word_embeddings = False


def is_writing_rank(model: Any, is_main_process: bool) -> bool:
    """Return whether ``save_pretrained`` writes on this rank."""
    return getattr(model, "should_save_on_this_rank", bool)(is_main_process)


def apply_umask_to_weights(directory: PathLike) -> None:
    """safetensors creates its files with mode 0600. Give them the mode of ``config.json``, which follows the umask."""
    for path in Path(directory).glob("model*.safetensors"):
        shutil.copymode(Path(directory, CONFIG_FILE), path)


def _save_pretrained(
    model: Any, save_directory: PathLike, is_main_process: bool = True, *args: Any, **options: Any
) -> None:
    type(model).save_pretrained(model, save_directory, is_main_process, *args, **options)
    if not is_writing_rank(model, is_main_process):
        return
    apply_umask_to_weights(save_directory)
    # Loaders would apply an adapter in the directory to the merged weights. It may be the only copy, so rename it.
    for name in (adapter_file.FILE_NAME, peft.CONFIG_FILE):
        if (path := Path(save_directory, name)).is_file():
            backups = (path.with_name(f"{path.stem}-before-merge-{number}.bak") for number in itertools.count(1))
            path.rename(next(backup for backup in backups if not backup.exists()))


def save_merged_model(model: Any, directory: Path, metadata: dict[str, Any]) -> None:
    """Write a merged timm or transformers model in its library's format, with the adapter's ``metadata``."""
    if is_transformers_model(model):
        model.save_pretrained(directory)
    else:
        from timm.models import save_for_hf

        model_config = {"label_names": model.pretrained_cfg.get("label_names")}
        save_for_hf(model, directory, model_config=model_config, safe_serialization=True)
        apply_umask_to_weights(directory)
    export_metadata.write_export_metadata(directory, export_metadata.ExportMetadata({}, metadata))


def describe_merged_model(directory: Path) -> dict[str, Any] | None:
    """Return the directory's merged model in the form of a manifest's ``base``, without a name; None if it has none.

    A model that no adapter was merged into does not count: the user has probably named the base model by mistake.
    """
    if not (path := directory / CONFIG_FILE).is_file():
        return None
    try:
        config = dict(json.loads(path.read_bytes()))
        if MERGED_ADAPTERS_KEY not in config and not (directory / export_metadata.FILE_NAME).is_file():
            return None
        if "model_type" not in config:
            return {"library": "timm"}
        return {"library": "transformers", "class": config["architectures"][0]}
    except (LookupError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error
