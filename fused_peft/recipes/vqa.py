"""The ORFLEX paper's recipe: visual question answering with a vision-language model."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoModelForImageTextToText, AutoProcessor

from fused_peft.recipes.examples import DataHashes, Example, hash_examples
from fused_peft.recipes.reports import ExampleScores
from fused_peft.recipes.runtime import Batch, Runtime
from fused_peft.recipes.settings import Settings

IGNORE_INDEX = -100  # cross_entropy's ignore_index


class QuestionAnsweringTask:
    """Batching, loss and generation for a vision-language model. Implements `training.Task`."""

    def __init__(self, processor: Any, settings: Settings, stop_tokens: list[int]) -> None:
        self.processor, self.tokenizer, self.settings = processor, processor.tokenizer, settings
        # With left padding, an answer's negative index does not depend on the padding or the image tokens.
        self.tokenizer.padding_side = "left"
        self.stop_tokens, self.answer_suffix = stop_tokens, ""
        if not self._has_stop_token(self._find_answer_spans(Example(None, "a", "q"))[0]):  # as in LLaVA-1.5
            self.answer_suffix = self.tokenizer.convert_ids_to_tokens(stop_tokens[0])

    def validate_examples(self, examples: Sequence[Example]) -> None:
        added_tokens = self.tokenizer.added_tokens_decoder.values()
        reserved = {*self.tokenizer.all_special_tokens, *(token.content for token in added_tokens if token.special)}
        pattern = re.compile("|".join(map(re.escape, reserved)))
        for example in examples:
            if match := pattern.search("\n".join(example.texts)):
                raise example.build_error(f"the model reads {match[0]} as a control token, not as text; remove it")

    def preload_examples(self, train: list[Example], test: list[Example], runtime: Runtime) -> DataHashes:
        return hash_examples(train + test)

    def is_cached(self, examples: Sequence[Example]) -> bool:
        return False

    def collate(self, examples: Sequence[Example], rng: np.random.RandomState | None = None) -> Batch:
        """Return the model inputs, the `positions` that predict an answer token in any row, and their `targets`."""
        batch = self._encode_batch(examples, [self._render_chat(example, include_answer=True) for example in examples])
        tokens = batch["input_ids"]
        targets = torch.full_like(tokens, IGNORE_INDEX)
        for row, example in enumerate(examples):
            for span in self._find_answer_spans(example):
                if not self._has_stop_token(span):
                    raise example.build_error("the chat template rewrites earlier turns; use single-turn records")
                indices = torch.tensor(list(span))
                targets[row, indices - 1] = tokens[row, indices]
        positions = (targets != IGNORE_INDEX).any(0).nonzero()[:, 0]
        return {**batch, "positions": positions, "targets": targets[:, positions]}

    def compute_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        inputs = dict(batch)
        positions, targets = inputs.pop("positions"), inputs.pop("targets")
        logits = model(**inputs, use_cache=False, logits_to_keep=positions).logits
        losses = F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="none")
        return (losses.view_as(targets).sum(1) / (targets != IGNORE_INDEX).sum(1)).mean()

    def collate_for_inference(self, examples: Sequence[Example]) -> Batch:
        return self._encode_batch(examples, [self._render_chat(example, include_answer=False) for example in examples])

    @torch.no_grad()
    def generate_answers(self, model: Any, examples: list[Example], runtime: Runtime, max_tokens: int) -> list[str]:
        """Decode each example's last answer greedily."""
        model.to(runtime.device).eval()
        answers, options = [], {"max_new_tokens": max_tokens, "do_sample": False, "eos_token_id": self.stop_tokens}
        batches = runtime.build_inference_loader(examples, self.settings.batch_size, self.collate_for_inference)
        for batch in tqdm(batches, "Answering", leave=False, delay=2):
            with runtime.autocast():
                tokens = model.generate(**runtime.move_batch(batch), **options)
            answers += self.tokenizer.batch_decode(tokens[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
        return [answer.strip() for answer in answers]

    def score_examples(self, model: nn.Module, examples: list[Example], runtime: Runtime) -> ExampleScores:
        """Score every turn by exact match, given the reference answers of the preceding turns."""
        turns = [turn for example in examples for turn in example.iter_turns()]
        max_tokens = max(len(span) for example in examples for span in self._find_answer_spans(example)) + 2
        answers = map(_normalize_answer, self.generate_answers(model, turns, runtime, max_tokens))
        references = [_normalize_answer(turn.answer) for turn in turns]
        return [(reference, answer == reference) for answer, reference in zip(answers, references, strict=True)]

    def _render_chat(self, example: Example, include_answer: bool) -> str:
        turns: list[dict[str, Any]] = []
        for index, text in enumerate(example.texts if include_answer else example.texts[:-1]):
            role, suffix = ("assistant", self.answer_suffix) if index % 2 else ("user", "")
            turns.append({"role": role, "content": [{"type": "text", "text": text + suffix}]})
        if example.source is not None:
            turns[0]["content"].insert(0, {"type": "image"})
        return self.processor.apply_chat_template(turns, tokenize=False, add_generation_prompt=not include_answer)

    def _find_answer_spans(self, example: Example) -> list[dict[int, int]]:
        """For each turn, map negative indices in the conversation to the answer's tokens, stop token included."""
        chats = [self._render_chat(turn, answered) for turn in example.iter_turns() for answered in (False, True)]
        prefixes = self.tokenizer(chats, add_special_tokens=False)["input_ids"]
        tokens = prefixes[-1]
        # len(prefix) would be wrong when the prompt's last token merges with the answer's first.
        bounds = [_count_common_prefix(prefix, tokens) - len(tokens) for prefix in prefixes]
        return [{i: tokens[i] for i in range(start, end)} for start, end in zip(bounds[::2], bounds[1::2], strict=True)]

    def _has_stop_token(self, span: dict[int, int]) -> bool:
        return any(token in self.stop_tokens for token in span.values())

    def _encode_batch(self, examples: Sequence[Example], chats: list[str]) -> Batch:
        images = [[] if example.source is None else [example.load_image()] for example in examples]
        if size := self.settings.image_size:
            for image in itertools.chain(*images):
                image.thumbnail((size, size))
        has_bos = bool(self.tokenizer.bos_token) and chats[0].startswith(self.tokenizer.bos_token)
        options = {"add_special_tokens": not has_bos, "padding": True, "return_tensors": "pt"}
        return dict(self.processor(text=chats, images=images if any(images) else None, **options))


def _count_common_prefix(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _normalize_answer(answer: str) -> str:
    """Ignore case, whitespace and a final period."""
    return " ".join(answer.casefold().split()).removesuffix(".")


def load_model_and_task(settings: Settings, runtime: Runtime) -> tuple[nn.Module, QuestionAnsweringTask]:
    """Load `settings.model` in `runtime.dtype`, and build its task."""
    model = AutoModelForImageTextToText.from_pretrained(settings.model, dtype=runtime.dtype)
    processor = load_processor(settings, model.config)
    eos_ids = model.generation_config.eos_token_id
    eos_ids = [processor.tokenizer.eos_token_id, *(eos_ids if isinstance(eos_ids, list) else [eos_ids])]
    if not (stop_tokens := list(dict.fromkeys(token for token in eos_ids if token is not None))):
        raise ValueError(f"{settings.model} has no eos_token_id, so it cannot learn to end an answer")
    return model, QuestionAnsweringTask(processor, settings, stop_tokens)


def load_processor(settings: Settings, config: Any) -> Any:
    """Load the processor of `settings.model`, whose model config is `config`, and apply `settings.image_size`."""
    processor, size = AutoProcessor.from_pretrained(settings.model), settings.image_size
    # By default Idefics3 and SmolVLM upsample even a small image to 17 tiles. Use one tile of `size` pixels.
    if size and hasattr(image_processor := processor.image_processor, "max_image_size"):
        pixels_per_token = config.vision_config.patch_size * config.scale_factor
        if size % pixels_per_token:
            raise ValueError(f"image_size must be a multiple of {pixels_per_token} for this model, got {size}")
        image_processor.do_image_splitting = False
        image_processor.size = {"longest_edge": size}
        image_processor.max_image_size = {"longest_edge": size}
        processor.image_seq_len = (size // pixels_per_token) ** 2
    return processor
