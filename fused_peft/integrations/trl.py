"""TRL's trainers for an adapted model: adapter-sized checkpoints, and a reference that shares the policy's base."""

import contextlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import trl
from torch import nn
from transformers import AutoTokenizer

from fused_peft.integrations.trainer import AdapterTrainer
from fused_peft.integrations.transformers import TRAINER_TAG
from fused_peft.models import disabling, token_rows
from fused_peft.models.adapt import adapt
from fused_peft.models.state import named_tensors
from fused_peft.serialization import adapter_file, save

_REFERENCE_DIRECTORY = "reference"
# Passed as ref_model so that TRL loads no second model. The ref_model setter discards it.
_REFERENCE_SENTINEL = nn.Module()


@contextlib.contextmanager
def _use_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training


class _ReferenceModel:
    """Replaces TRL's ``ref_model``: calls the policy with the adapter values from the start of training."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy
        self.manifest, self.tensors = save.collect_adapter_tensors(policy)

    def __call__(self, **inputs: Any) -> Any:
        self.tensors = {name: tensor.to(self.policy.device) for name, tensor in self.tensors.items()}
        with _use_eval_mode(self.policy), disabling.use_adapter_values(self.policy, self.manifest, self.tensors):
            return self.policy(**inputs)

    def save_adapter(self, directory: Path) -> None:
        adapter_file.write_adapter(directory, self.manifest, self.tensors)


class _AdaptingTrainer(AdapterTrainer):
    """The base class below TRL's trainer. Its ``__init__`` runs once TRL has loaded the model and resized it."""

    def __init__(self, model: nn.Module, *args: Any, **options: Any) -> None:
        if self._peft_config is not None:
            adapt(model, self._peft_config)
        if not named_tensors.get_adapter_layers(model):
            raise ValueError(f"this {type(model).__name__} has no adapter; pass peft_config, or call adapt first")
        if added_tokens := self._find_added_tokens(model, options["args"], options["processing_class"]):
            token_rows.add_token_rows(model, added_tokens, include_head=True)
        super().__init__(model, *args, **options)

    def _find_added_tokens(self, model: Any, args: Any, processing_class: Any) -> list[int]:
        """Return the ids of the tokens that TRL has added to the vocabulary."""
        return []


class _TRLTrainer:
    """The mixin above TRL's trainer. It withholds ``peft_config``, with which TRL would create a ``PeftModel``."""

    model: Any

    def __init_subclass__(cls) -> None:
        if tag_names := getattr(cls, "_tag_names", None):
            cls._tag_names = [*tag_names, TRAINER_TAG]  # type: ignore[attr-defined]

    def __init__(self, model: nn.Module | str, *args: Any, peft_config: Any = None, **options: Any) -> None:
        if peft_config is not None and isinstance(model, nn.Module) and named_tensors.get_adapter_layers(model):
            raise ValueError("the model already has an adapter; omit peft_config, or merge the adapter first")
        self._peft_config = peft_config
        # With either flag and bf16=True, TRL casts the trainable parameters to bf16, where small updates round to zero.
        flags = [flag for flag in ("is_loaded_in_4bit", "is_loaded_in_8bit") if getattr(model, flag, False)]
        try:
            for flag in flags:
                setattr(model, flag, False)
            super().__init__(model, *args, **options)  # type: ignore[call-arg]
        finally:
            for flag in flags:
                setattr(model, flag, True)


class AdapterSFTTrainer(_TRLTrainer, trl.SFTTrainer, _AdaptingTrainer):
    """``trl.SFTTrainer``, with checkpoints that hold no frozen base. Tokens that a chat template adds are trained."""

    def __init__(self, *args: Any, **options: Any) -> None:
        arguments = inspect.signature(trl.SFTTrainer.__init__).bind_partial(self, *args, **options).arguments
        processing_class = arguments.get("processing_class")
        self._initial_token_count = None if processing_class is None else _count_tokens(processing_class)
        super().__init__(*args, **options)

    def _find_added_tokens(self, model: Any, args: Any, processing_class: Any) -> list[int]:
        if args.chat_template_path is None:
            return []
        if self._initial_token_count is None:  # TRL has loaded the model's own tokenizer
            options = {"revision": (args.model_init_kwargs or {}).get("revision")}
            options["trust_remote_code"] = args.trust_remote_code
            self._initial_token_count = len(AutoTokenizer.from_pretrained(model.name_or_path, **options))
        return list(range(self._initial_token_count, _count_tokens(processing_class)))


def _count_tokens(processing_class: Any) -> int:
    return len(getattr(processing_class, "tokenizer", processing_class))


class _ReferenceTrainer(_AdaptingTrainer):
    def _prepare_inputs(self, inputs: Any) -> Any:
        # TRL disables nn.Dropout modules, and an adapter layer has none. This runs after each model.train().
        if self.args.disable_dropout:
            for layer in named_tensors.get_adapter_layers(self.model).values():
                layer.training = False
        return super()._prepare_inputs(inputs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        can_resume = _internal_call and not self.args.save_only_model
        if output_dir and can_resume and isinstance(self.ref_model, _ReferenceModel) and self.args.should_save:
            self.ref_model.save_adapter(Path(output_dir, _REFERENCE_DIRECTORY))
        super().save_model(output_dir, _internal_call)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        directory = Path(resume_from_checkpoint, _REFERENCE_DIRECTORY)
        if isinstance(self.ref_model, _ReferenceModel) and directory.exists():
            self.ref_model.manifest, self.ref_model.tensors = adapter_file.read_adapter(directory)


def _check_reference_arguments(args: Any) -> None:
    if getattr(args, "sync_ref_model", False):
        raise ValueError("sync_ref_model needs a second model, and the reference here shares the policy's base")


class _PreferenceTrainer(_TRLTrainer):
    """Without a ``ref_model``, the reference is the model's state when the trainer is constructed."""

    def __init__(
        self, model: nn.Module | str, ref_model: Any = None, args: Any = None, *rest: Any, **options: Any
    ) -> None:
        _check_reference_arguments(args if ref_model is None else None)
        # precompute_ref_log_probs runs the model here. One that TRL loads is in eval mode already.
        with contextlib.nullcontext() if isinstance(model, str) else _use_eval_mode(model):
            super().__init__(model, _REFERENCE_SENTINEL if ref_model is None else ref_model, args, *rest, **options)
        if ref_model is None:
            self.ref_model = _ReferenceModel(self.model)

    @property
    def ref_model(self) -> Any:
        return self._ref_model

    @ref_model.setter
    def ref_model(self, reference: Any) -> None:
        self._ref_model = None if reference is _REFERENCE_SENTINEL else reference


class _OnlineTrainer(_TRLTrainer):
    """With ``beta`` above 0, the reference is the model's state when the trainer is constructed."""

    def __init__(
        self, model: nn.Module | str, reward_funcs: Any = None, args: Any = None, *rest: Any, **options: Any
    ) -> None:
        _check_reference_arguments(args)
        if getattr(args, "use_vllm", False):
            raise ValueError("use_vllm is not supported: TRL would give vLLM the base weights without the adapter")
        if not (beta := getattr(args, "beta", 0.0)):
            super().__init__(model, reward_funcs, args, *rest, **options)
            return
        args.beta = 0.0  # the one setting under which TRL loads no reference
        try:
            super().__init__(model, reward_funcs, args, *rest, **options)
        finally:
            args.beta = beta
        self.beta, self.ref_model = beta, _ReferenceModel(self.model)


class AdapterDPOTrainer(_PreferenceTrainer, trl.DPOTrainer, _ReferenceTrainer):
    """``trl.DPOTrainer``, with a reference that shares the policy's base."""


class AdapterKTOTrainer(_PreferenceTrainer, trl.KTOTrainer, _ReferenceTrainer):
    """``trl.KTOTrainer``, with a reference that shares the policy's base."""


class AdapterGRPOTrainer(_OnlineTrainer, trl.GRPOTrainer, _ReferenceTrainer):
    """``trl.GRPOTrainer``, with a reference that shares the policy's base."""


class AdapterRLOOTrainer(_OnlineTrainer, trl.RLOOTrainer, _ReferenceTrainer):
    """``trl.RLOOTrainer``, with a reference that shares the policy's base."""
