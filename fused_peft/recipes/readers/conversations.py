"""JSON records of an image, a question and an answer, or conversations in LLaVA's format."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fused_peft.recipes.examples import Example, SplitLoaders, normalize_text
from fused_peft.recipes.readers import files

_SPEAKERS = ("human", "user"), ("gpt", "assistant")
_UNSUPPORTED_MEDIA = "video", "videos", "audio", "audios"
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)  # keeps the spelling of an answer such as 1.50
_WHITESPACE = re.compile(r"\s*")


def read_conversations(path: Path, image_directory: Path) -> SplitLoaders:
    """Read a JSON array or JSON Lines. Raises ValueError with the line or record number of an invalid record."""
    return files.group_by_split(parse_record(record, image_directory, line) for line, record in _iter_records(path))


def _iter_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the location and value of each top-level JSON value, or of each element if the value is an array."""
    text, position, line = "\n".join(files.read_lines(path)).rstrip(), 0, 1
    while position < len(text):
        start = _WHITESPACE.match(text, position).end()  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            value, position = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}:{error.lineno}: not valid JSON at column {error.colno} ({error.msg})") from error
        except RecursionError as error:
            raise ValueError(f"{path}:{line}: the JSON is nested too deeply") from error
        if isinstance(value, list):
            yield from ((f"{path}, record {number}", record) for number, record in enumerate(value, 1))
        else:
            yield f"{path}:{line}", value
        line += text.count("\n", start, position)


def parse_record(record: Any, image_directory: Path, location: str) -> files.SplitRow:
    """Return the split and the example of a record. Raises ValueError, prefixed by `location`, if it is invalid."""

    def get_text(values: Any, key: str) -> str:
        if not isinstance(values, dict) or not isinstance(value := values.get(key), str) or not value.strip():
            raise ValueError(f'{location}: expected an object whose "{key}" is text, got {values!r:.80}')
        return normalize_text(value)

    if not isinstance(record, dict):
        raise ValueError(f"{location}: expected a JSON object, got {record!r:.80}")
    if key := next(filter(record.get, _UNSUPPORTED_MEDIA), None):
        raise ValueError(f'{location}: the record has "{key}", and only images and text are supported')
    if isinstance(image := record.get("image", record.get("images")), list) and len(image) < 2:
        image = image[0] if image else None
    if not isinstance(image, str | bytes | None) or not (image or "conversations" in record):
        raise ValueError(f'{location}: expected one image as "image", got {image!r:.80}')
    if "conversations" not in record:
        texts = [get_text(record, "question"), get_text(record, "answer")]
    elif not isinstance(messages := record["conversations"], list) or not messages or len(messages) % 2:
        raise ValueError(f'{location}: "conversations" must be a list in which each question is followed by its answer')
    else:
        texts = [get_text(message, "value") for message in messages]
        for index, message in enumerate(messages):
            if (speaker := get_text(message, "from")).lower() not in (expected := _SPEAKERS[index % 2]):
                raise ValueError(f'{location}: expected message {index + 1} "from" {expected[0]!r}, got {speaker!r}')
    if image:  # the model's chat template inserts the image token
        texts[0] = " ".join(part.strip() for part in texts[0].split("<image>", 1)).strip()
    elif tag := re.search("<(image|video|audio)>", texts[0]):
        raise ValueError(f'{location}: the conversation has the tag {tag[0]}, but has no "image"')
    *history, (question, answer) = zip(texts[::2], texts[1::2], strict=True)
    source = files.resolve_image(image_directory, image) if image else None
    return record.get("split", "train"), Example(source, answer, question, location, tuple(history))
