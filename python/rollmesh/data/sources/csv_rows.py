"""Reads CSV and TSV rows. A cell becomes a number only if that loses none of its text."""

import contextlib
import csv
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from rollmesh.data.columns import NumberedRows, RowValues, plain_name
from rollmesh.data.sources import text
from rollmesh.data.sources.csv_header import HeaderCandidate, find_header
from rollmesh.errors import InputError

_TOTALS = ("total", "totals", "grand_total")


def read_table(
    path: Path, encoding: str, text_columns: Sequence[str], notes: list[str], *, any_header: bool
) -> NumberedRows:
    """Yields the rows. It reads the file twice, since a column is numeric only if all cells are."""
    csv.field_size_limit(text.MAX_LINE_CHARACTERS)
    if not (header := find_header(path, encoding, text_columns, notes, any_header=any_header)):
        return
    names = _name_columns(header, text_columns, path)
    numeric = _find_numeric_columns(_read_cells(path, encoding, header), header, path, notes)
    for number, cells in _read_cells(path, encoding, header):
        values: RowValues = {
            name: (_read_number(cell) if index in numeric else cell) if cell else None
            for index, (name, cell) in enumerate(zip(names, cells, strict=False))
            if name
        }
        yield number, values


def _find_numeric_columns(
    rows: Iterator[tuple[int, list[str]]], header: HeaderCandidate, path: Path, notes: list[str]
) -> set[int]:
    """Returns the indices of the columns whose non-empty cells are all numbers.

    A mostly numeric column that stays text gets a note, since a reward function may expect numbers.
    """
    columns = [at for at, name in enumerate(header.cells) if name and at != header.text_column]
    number_surplus = dict.fromkeys(columns, 0)  # numeric cells minus other cells
    first_texts: dict[int, str] = {}
    number = 0
    cells: list[str] = []
    for number, cells in rows:
        for at in columns:
            if not (cell := cells[at]):
                continue
            is_number = _is_number(cell)
            number_surplus[at] += 1 if is_number else -1
            if not is_number and at not in first_texts:
                first_texts[at] = f"line {number} has {cell[:40]!r}"
    is_total = cells and plain_name(cells[header.text_column or 0][:20]).rstrip(":") in _TOTALS
    if is_total and any(count > 0 for count in number_surplus.values()):
        raise InputError(f"{path}, line {number} is a row of totals. Remove it.")
    notes += [
        f"{path}: the numbers in `{header.cells[at]}` are read as text, since {place}."
        for at, place in first_texts.items()
        if number_surplus[at] > 0
    ]
    return set(columns) - set(first_texts)


def _name_columns(header: HeaderCandidate, text_columns: Sequence[str], path: Path) -> list[str]:
    names = header.cells
    lowered = [name.lower() for name in names]
    is_spelt_otherwise = header.texts and names[header.texts[0]] not in text_columns
    if is_spelt_otherwise and len(set(lowered)) == len(set(names)):
        names = lowered
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise InputError(f"{path}: two columns are called `{name}`. Rename one.")
        seen.add(name)
    return names


def _read_cells(
    path: Path, encoding: str, header: HeaderCandidate
) -> Iterator[tuple[int, list[str]]]:
    """Yields each row below the header, with the number of the line on which it starts."""
    width, named = len(header.cells), header.width
    with contextlib.closing(text.read_pieces(path, encoding)) as pieces:
        lines = itertools.islice(text.join_lines(pieces, path), header.number - 1, None)
        reader = csv.reader(
            lines, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True
        )
        number = header.number
        try:
            for cells in reader:
                stripped = [cell.strip() for cell in cells]
                # Skip repeated headers, which appear where files were concatenated.
                if any(stripped) and stripped != header.cells:
                    if len(cells) < named or any(stripped[width:]):
                        raise csv.Error(
                            f"{len(cells)} cells, but the header has {width}, in the row that "
                            f"starts {cells[0][:40]!r}"
                        )
                    yield number, cells
                number = header.number + reader.line_num
        except csv.Error as error:
            raise InputError(
                f"{path}, line {number}: {error}. Give each row a cell per column, put double "
                f"quotes around one that holds {header.delimiter!r}, and double any quote in it."
            ) from None


def _read_number(cell: str) -> int | float:
    return int(cell) if cell.lstrip("-").isdigit() else float(cell)


def _is_number(cell: str) -> bool:
    """Returns whether a cell survives parsing and printing. 007, 1e3, 1,234 and nan do not."""
    try:
        return cell[-1].isdigit() and str(_read_number(cell)) == cell
    except ValueError:
        return False
