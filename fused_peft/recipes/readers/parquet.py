"""Parquet files in the Hugging Face Hub's layout, with embedded images or image paths."""

import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fused_peft.recipes.examples import Example, SplitLoaders
from fused_peft.recipes.images import is_image_name
from fused_peft.recipes.readers import conversations, files, tables

log = logging.getLogger(__name__)

MAX_SPLIT_BYTES = 32 * 2**30  # a split's encoded images stay in memory
_SHARD_SUFFIX = re.compile(r"(^|[-_.])(part|shard|chunk)?\d.*")


def read_parquet(
    root: Path, paths: list[Path], recipe: str, image_directory: Path | None, label_column: str | None
) -> SplitLoaders:
    """Group shards by the split in their file name, or else in their directory's name below `root`.

    Args:
        root: The directory that holds `paths`, or the only file.
        paths: The Parquet files.
        recipe: "classify" or "vqa".
        image_directory: The root of relative image paths; None is each file's directory.
        label_column: The title of the label column, or None to select it automatically.

    Returns:
        A loader for each split.

    Raises:
        ValueError: Two shards of one split differ in more than their number.
    """
    shards = defaultdict(list)
    for path in paths:
        shards[next(filter(None, map(files.parse_split, path.relative_to(root).parts[::-1])), "")].append(path)
    if len(shards) > 1 and (skipped := shards.pop("", None)):
        log.warning("Skipped %d file(s) of no known split, such as %s", len(skipped), skipped[0])
    for first, *others in shards.values():
        if other := next((path for path in others if _strip_shard_number(path) != _strip_shard_number(first)), None):
            raise ValueError(f"{first} and {other} are of different data sets; pass the directory of only one")

    def read_rows(paths: list[Path]) -> Iterator[files.SplitRow]:
        if sum(path.stat().st_size for path in paths) > MAX_SPLIT_BYTES:
            raise ValueError(
                f"the split of {paths[0]} is over {MAX_SPLIT_BYTES >> 30} GiB; write it out as image files"
            )
        for path in paths:
            try:
                yield from _read_shard(path, recipe, image_directory or path.parent, label_column)
            except pa.ArrowException as error:
                raise ValueError(f"cannot read {path} as Parquet: {error}") from error

    def load_split(split: str) -> list[Example]:
        if split == "train":  # without the rows that a split column assigns to another split
            return files.group_by_split(read_rows(shards[split])).get(split, list)()
        return [example for _, example in read_rows(shards[split])]

    if shards.keys() <= {"", "train"}:
        return files.group_by_split(read_rows(*shards.values()))
    return {split: partial(load_split, split) for split in shards}


def _strip_shard_number(path: Path) -> tuple[str, str]:
    """`train-part0/0000.parquet` and `train-00000-of-00002.parquet` each equal the other shards of their split."""
    return re.sub(r"-part\d+$", "", str(path.parent)), _SHARD_SUFFIX.sub("", path.stem)


def _read_shard(path: Path, recipe: str, image_directory: Path, label_column: str | None) -> list[files.SplitRow]:
    with pq.ParquetFile(path) as file:
        header, metadata, rows = file.schema_arrow.names, file.schema_arrow.metadata or {}, list[tables.Row]()
        features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
        class_names = [_index_class_names(features.get(title)) for title in header]
        for record in (record for batch in file.iter_batches(256) for record in batch.to_pylist()):
            rows.append((f"{path}, row {len(rows) + 1}", list(map(_decode_cell, record.values(), class_names))))
    if not rows:
        return []
    embedded = [index for index, cell in enumerate(rows[0][1]) if isinstance(cell, bytes) or header[index] == "image"]
    images = embedded or [index for index, cell in enumerate(rows[0][1]) if is_image_name(str(cell))]
    if recipe == "classify":
        return tables.parse_rows(path, header, rows, images, image_directory, label_column)
    image = tables.select_image_column(path, header, images)
    records = ((location, dict(zip(header, cells, strict=True), image=cells[image])) for location, cells in rows)
    return [conversations.parse_record(record, image_directory, location) for location, record in records]


def _index_class_names(feature: Any) -> dict[int, Any]:
    """Map the indices of a Hub `ClassLabel` to names. A repeated name, such as ImageNet's "crane", gets its index."""
    counts = Counter(names := (isinstance(feature, dict) and feature.get("names")) or [])
    indexed = {index: name if counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)}
    return indexed and indexed | {-1: tables.WITHHELD}


def _decode_cell(cell: Any, class_names: dict[int, Any]) -> Any:
    if isinstance(cell, dict):  # the Hub's encoding of an image
        return cell.get("bytes") or cell.get("path") or cell
    if isinstance(cell, int):  # an index without a name stays an integer, which is rejected as a label
        return class_names.get(cell, cell) if class_names else str(cell)
    return cell
