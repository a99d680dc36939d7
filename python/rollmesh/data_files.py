"""Reads rows from files and hub data sets, as they are: nothing is guessed or converted lossily."""

import csv
import glob
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rollmesh.errors import InputError, first_line
from rollmesh.json_lines import MAX_LINE_BYTES, read_objects

MAX_FILE_BYTES = 2**32

Values = dict[str, Any]
Numbered = Iterator[tuple[int, Values]]


class Source:
    """A file or a split. `rows` gives each row with its number, from 1, in units of `unit`."""

    def __init__(self, name: str, unit: str, rows: Numbered) -> None:
        self.name = name
        self.unit = unit
        self.rows = rows

    def place(self, position: int) -> str:
        return f"{self.name}, {self.unit} {position}"


def open_sources(
    names: Sequence[str], subset: str | None, split: str, prompt_columns: Sequence[str]
) -> Iterator[Source]:
    for name in names:
        if not Path(name).is_absolute() or Path(name).is_dir():
            yield Source(name, "record", _read_data_set(name, subset, split))
            continue
        matches = [name] if Path(name).exists() else sorted(glob.glob(name))
        if not matches:
            raise InputError(f"{name}: No such file. Correct the path.")
        for path in map(Path, matches):
            yield _open_file(path, prompt_columns)


def _open_file(path: Path, prompt_columns: Sequence[str]) -> Source:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over {MAX_FILE_BYTES // 2**30} GiB. Use a part of it.")
    match path.suffix.lower():
        case ".jsonl" | ".ndjson":
            return Source(str(path), "line", read_objects(path))
        case ".json":
            return _open_json(path)
        case ".csv" | ".tsv":
            return Source(str(path), "line", _read_table(path, prompt_columns))
        case ".parquet":
            return Source(str(path), "record", _read_parquet(path))
    raise InputError(f"{path} is not a .jsonl, .json, .csv, .tsv or .parquet file. Save it as one.")


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Correct the path.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line} is not UTF-8 text. Save the file as UTF-8."
        ) from None


def _open_json(path: Path) -> Source:
    """An array of objects, or JSON Lines, which `datasets` also writes under this ending."""
    text = _read_text(path)
    if re.match(r"\s*\{\s*\n", text):
        raise InputError(
            f"{path} is one indented object. Save the rows as an array, or one per line."
        )
    if not text.lstrip().startswith("["):
        return Source(str(path), "line", read_objects(path))
    try:
        records = json.loads(text)
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is not JSON: {error}. Correct it there.") from None
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise InputError(
                f'{path}, record {number} is not an object. Write {{"prompt": "..."}}.'
            )
    return Source(str(path), "record", enumerate(records, 1))


def _read_table(path: Path, prompt_columns: Sequence[str]) -> Numbered:
    csv.field_size_limit(MAX_LINE_BYTES)
    lines = [f"{line}\n" for line in _read_text(path).split("\n")]
    start, delimiter = _find_header(path, lines, prompt_columns)
    is_spaced = f"{delimiter} " in lines[start]
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    rows: dict[int, Values] = {}
    number = start + 1
    try:
        header = [name.strip() for name in next(reader)]
        if not set(header) & set(prompt_columns):
            header = [name.lower() for name in header]
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise InputError(f"{path}: two columns are called `{repeated[0]}`. Rename one.")
        number = start + reader.line_num + 1
        for cells in reader:
            # Files that were joined repeat their header.
            if any(map(str.strip, cells)) and cells != header:
                if (len(cells) < len(header) and any(header[len(cells) :])) or any(
                    cells[len(header) :]
                ):
                    raise csv.Error(f"{len(cells)} cells, but the header has {len(header)}")
                rows[number] = {
                    name: cell or None for name, cell in zip(header, cells, strict=False) if name
                }
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {number}: {error}. Give each row a cell per column, put double "
            f"quotes around one that holds {delimiter!r}, and double any quote inside it."
        ) from None
    for name in set(header) - {"", *prompt_columns}:
        _convert_numbers(list(rows.values()), name)
    yield from rows.items()


def _find_header(
    path: Path, lines: Sequence[str], prompt_columns: Sequence[str]
) -> tuple[int, str]:
    """The first line that names a prompt column, and the delimiter by which it does."""
    for index, line in enumerate(lines[:20]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter), [])
            # What stands above it must be a title, and not rows that would be lost.
            above = csv.reader(lines[:index], delimiter=delimiter)
            is_first = all(sum(map(bool, row)) < max(2, len(cells)) for row in above)
            if is_first and any(
                {cell.strip(), cell.strip().lower()} & set(prompt_columns) for cell in cells
            ):
                return index, delimiter
    top = next((line.strip() for line in lines if line.strip()), "")
    raise InputError(
        f"{path} has no header with a `{prompt_columns[0]}` column; it starts {top[:80]!r}. Name "
        "the prompt's column in `data.columns.prompt`."
    )


def _read_number(cell: str) -> int | float:
    number = int(cell) if cell.lstrip("-").isdigit() else float(cell)
    if str(number) != cell or cell[-1].isalpha():
        raise ValueError(cell)
    return number


def _convert_numbers(rows: Sequence[Values], name: str) -> None:
    """Only if each cell prints back as it was written, so 007 and 1,234 stay text."""
    try:
        numbers = [row[name] and _read_number(row[name]) for row in rows]
    except ValueError:
        return
    for row, number in zip(rows, numbers, strict=True):
        row[name] = number


def _read_parquet(path: Path) -> Numbered:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches()
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"{path} is not Parquet ({first_line(error)}). Write it again.") from None


def _read_data_set(name: str, subset: str | None, split: str) -> Numbered:
    import datasets

    try:
        if any(Path(name, file).is_file() for file in ("state.json", "dataset_dict.json")):
            saved = datasets.load_from_disk(name)
            table = saved[split] if isinstance(saved, datasets.DatasetDict) else saved
        else:
            table = datasets.load_dataset(name, subset, split=split)
    except Exception as error:  # datasets raises many kinds
        raise InputError(
            f"{name} is no file, and split `{split}` of it does not load as a data set "
            f"({first_line(error)}). Check the name, `data.subset` and the split."
        ) from None
    yield from enumerate(
        (row for batch in table.with_format("arrow").iter(4096) for row in batch.to_pylist()), 1
    )
