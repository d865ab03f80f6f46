"""CSV files and VTAB-1k's lists, and the rules for a table's columns, which also apply to Parquet."""

import contextlib
import csv
import itertools
import re
from collections.abc import Collection, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from fused_peft.recipes.examples import Example, SplitLoaders, normalize_text
from fused_peft.recipes.images import is_image_name
from fused_peft.recipes.readers import files

VTAB_TRAIN, VTAB_TEST = "train800val200.txt", "test.txt"
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_DELIMITERS = ",;\t|"
_MAX_PREAMBLE_ROWS = 30  # titles, notes and the header
# Column titles, as `_normalize_title` returns them.
_IMAGE_TITLES = "image", "img", "path", "file", "filename", "filepath", "imagepath"
_LABEL_TITLES = "label", "labels", "class", "classname", "labelname", "category", "target"
_SPLIT_TITLE = re.compile("split|set|subset|partition|is(train|val|test).*")
_BOX_TITLE = re.compile("xmin|xmax|xcenter|x1|objects|(bbox|boxes|boundingbox).*")
_DETECTION_REMEDY = "if each image has only one label, name its column with --label-column"
WITHHELD = object()  # the label of a test image whose class is not published

Row = tuple[str, list[Any]]  # the location for error messages, and the cells


def read_vtab_list(path: Path) -> list[Example]:
    """Read lines of `relative/path label`."""
    examples = []
    for line_number, line in enumerate(files.read_lines(path), 1):
        location, cells = f"{path}:{line_number}", line.strip().rsplit(maxsplit=1)
        if len(cells) == 2 and re.fullmatch(r"\d{1,9}", cells[1]):
            source = files.resolve_image(path.parent, cells[0])
            examples.append(Example(source, str(int(cells[1])), location=location))
        elif cells:
            raise ValueError(f"{location}: expected an image's path, a space and a class number, got {line[:80]!r}")
    return examples


def read_table(path: Path, image_directory: Path, label_column: str | None) -> SplitLoaders:
    """Read a CSV file with one row per image. The arguments are those of `parse_rows`."""
    header, rows = _read_header_and_rows(path)
    images = [index for index in range(len(header)) if any(is_image_name(cells[index]) for _, cells in rows)]
    split_rows = parse_rows(path, header, rows, images, image_directory, label_column)
    _check_label_spelling([example for _, example in split_rows])
    return files.group_by_split(split_rows)


def parse_rows(
    path: Path, header: list[str], rows: list[Row], images: list[int], image_directory: Path, label_column: str | None
) -> list[files.SplitRow]:
    """Select a table's image, split and label columns, and convert its rows to examples.

    Args:
        path: The table's file, for error messages.
        header: The column titles, which are all empty if the file has none.
        rows: The data rows. A row whose label is `WITHHELD` is skipped.
        images: The indices of the columns that hold image paths or encoded images.
        image_directory: The root of relative image paths.
        label_column: The label column's title. None selects the only column with a usual title, or the only one left.

    Returns:
        Each row's split and example.

    Raises:
        ValueError: A column is ambiguous, the table annotates objects, a row is invalid, or labels conflict.
    """
    image, titles = select_image_column(path, header, images), list(map(_normalize_title, header))
    others = [index for index in range(len(header)) if index not in images and (header[index] or not any(header))]
    label_titles = [_normalize_title(label_column)] if label_column else _LABEL_TITLES
    if not label_column and (box_title := next(filter(_BOX_TITLE.fullmatch, titles), None)):
        raise ValueError(f"{path} has object detection boxes ({box_title}); {_DETECTION_REMEDY}")
    splits = [i for i in others if titles[i] not in label_titles and _is_split_column(titles[i], rows, i)]
    split = _select_column(path, header, splits or [0], ["split"], "holds the split; title only that one 'split'")
    labels = [i for i in others if (titles[i] in label_titles if label_column else i not in splits)]
    label = _select_column(path, header, labels, label_titles, "holds the labels; name it with --label-column")
    split_rows, by_source = [], dict[Path | bytes, Example]()
    for location, cells in (row for row in rows if row[1][label] is not WITHHELD):
        source, name = cells[image], cells[label]
        is_image = isinstance(source, bytes) or is_image_name(str(source))
        if not is_image or not isinstance(name, str) or not (name := " ".join(normalize_text(name).split())):
            raise ValueError(f"{location}: expected an image's path and a label, got {source!r:.80} and {name!r:.80}")
        example = Example(source := files.resolve_image(image_directory, source), name, location=location)
        if isinstance(source, Path) and (first := by_source.setdefault(source, example)).answer != name:
            raise example.build_error(f"the label {name!r} conflicts with {first.answer!r} at {first.location}")
        split_rows.append((cells[split] if splits else "train", example))
    return split_rows


def _normalize_title(title: str) -> str:
    return re.sub(r"[\W_]", "", title.casefold())


def _select_column(path: Path, header: list[str], indices: list[int], titles: Collection[str], remedy: str) -> int:
    """Return the only one of `indices` whose title is in `titles`, or else the only index."""
    matches = [index for index in indices if _normalize_title(header[index]) in titles] or indices
    if len(matches) != 1:
        raise ValueError(f"{path}: cannot tell which of the columns {[header[i] for i in matches] or header} {remedy}")
    return matches[0]


def select_image_column(path: Path, header: list[str], candidates: list[int]) -> int:
    return _select_column(path, header, candidates, _IMAGE_TITLES, "holds the images; title only that one 'image'")


def _is_split_column(title: str, rows: list[Row], index: int) -> bool:
    """Return whether the column has a split title, or its values name the training split and another one."""
    values = {cell for _, cells in rows if isinstance(cell := cells[index], str) and len(cell.split()) <= 2}
    return bool(_SPLIT_TITLE.fullmatch(title)) or set(map(files.parse_split, values)) - {None} > {"train"}


def _check_label_spelling(examples: list[Example]) -> None:
    """Reject two spellings of one label, such as `Cat` and `cat`, or `1.0` and `1`."""
    spellings = dict[str | Decimal, str]()
    for example in examples:
        name = example.answer
        # Single letters keep their case, because `A` and `a` are different classes of an alphabet.
        text = "".join(filter(str.isprintable, name.casefold() if len(name) > 1 else name))
        key = Decimal(text) if re.fullmatch(r"-?\d+(\.0+|\.\d+e[+-]\d\d)?", text) else text
        if spellings.setdefault(key, name) != name:
            raise example.build_error(f"are {name!r} and {spellings[key]!r} one class? Use one spelling, or rename one")


def _read_header_and_rows(path: Path) -> tuple[list[str], list[Row]]:
    """Return the titles, which are empty if there is no header, and the rows below them, padded to equal length.

    The delimiter is the one that yields a header, and then the most columns.
    """
    lines, candidates = [line + "\n" for line in files.read_lines(path)], []
    for delimiter in _DELIMITERS:
        with contextlib.suppress(ValueError):  # quotes parse only with the right delimiter
            preamble: list[list[str]] = []
            for _, cells in itertools.islice(_iter_rows(path, lines, delimiter), _MAX_PREAMBLE_ROWS):
                if any(map(is_image_name, cells)):
                    candidates.append((delimiter, *_find_header(preamble, cells)))
                    break
                preamble.append(cells)
    if not candidates:
        raise ValueError(f"{path}: expected rows with a label and an image's path that ends in .jpg, .png or the like")
    delimiter, header, start = max(candidates, key=lambda candidate: (any(candidate[1]), len(candidate[1])))
    header += [""] * (2 - len(header))  # without a header, the first row's label may be missing
    rows = [row for row in itertools.islice(_iter_rows(path, lines, delimiter), start, None) if row[1] != header]
    for location, cells in rows:
        if len(cells) > len(header):
            raise ValueError(f"{location}: expected {len(header)} cells, got {len(cells)}; quote any {delimiter!r}")
        cells += [""] * (len(header) - len(cells))
    return header, rows


def _find_header(preamble: list[list[str]], first_row: list[str]) -> tuple[list[str], int]:
    """Return the titles and the index of the first data row, given the rows above the first row with an image.

    The header is the first row with a known title, or else the first of the same width as the last. A row with a file
    name is data, even if its extension is unknown.
    """
    rows = [row for row in preamble if sum(map(bool, row)) > 1]
    known = [row for row in rows if set(map(_normalize_title, row)) & {*_IMAGE_TITLES, *_LABEL_TITLES}]
    if not (header := next(iter(known or [row for row in rows if len(row) == len(rows[-1])]), None)):
        return [""] * len(first_row), len(preamble)
    if not known and any(re.search(r"\w\.[a-z]\w{1,3}$", cell, re.IGNORECASE) for cell in header):
        return [""] * len(first_row), preamble.index(header)
    return header, preamble.index(header) + 1


def _iter_rows(path: Path, lines: list[str], delimiter: str) -> Iterator[Row]:
    """Skip the empty rows and the trailing empty cells that spreadsheets write."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield f"{path}:{reader.line_num}", cells
    except csv.Error as error:
        raise ValueError(f"{path}:{reader.line_num}: {error}; look for an unmatched quotation mark") from error
