"""Finds the header line of a CSV file, which may have title lines above it."""

import contextlib
import csv
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rollmesh.data.columns import plain_name
from rollmesh.data.sources import text
from rollmesh.errors import InputError

_LINES_SEARCHED = 20
_SNIFFED_CHARACTERS = 1024
# These common column names are further evidence that a line is the header.
_USUAL_NAMES = ("id", "answer", "solution", "ground_truth", "completion", "response", "output")
# A cell is not a column name if it has a separate number or sentence punctuation, or is very long.
_NOT_A_NAME = re.compile(r"(^|\s)[-#]?\d[\d.,/-]*($|\s)|[?!:]|\.$|.{65}")


class HeaderCandidate(NamedTuple):
    """One of a file's first lines, read as if it were the header."""

    number: int
    content: str
    delimiter: str
    is_spaced: bool  # a space follows each delimiter
    cells: list[str]
    # The indices of the cells that name one of `text_columns`, in that list's order.
    texts: list[int]
    known: set[int]  # the indices of the cells that name a text column or one of _USUAL_NAMES

    @property
    def width(self) -> int:
        """The number of cells, not counting empty ones at the end."""
        return max((index + 1 for index, cell in enumerate(self.cells) if cell), default=0)

    @property
    def text_column(self) -> int | None:
        """The index of the column that is never read as numbers."""
        return self.texts[0] if self.texts else None

    @property
    def holds_names(self) -> bool:
        return not any(map(_NOT_A_NAME.search, self.cells))

    def has_room_for(self, row: "HeaderCandidate") -> bool:
        """Returns whether `row` has the shape of a data row under this line as the header."""
        is_parted_alike = self.delimiter == row.delimiter
        return is_parted_alike and row.width <= self.width <= len(row.cells)


def find_header(
    path: Path, encoding: str, text_columns: Sequence[str], notes: list[str], *, any_header: bool
) -> HeaderCandidate | None:
    """Returns the header, or None for a blank file.

    Lines above the header, such as a document's title, are skipped and reported in `notes`. With
    `any_header`, the first line is the header if no line names one of `text_columns`.
    """
    with contextlib.closing(text.read_pieces(path, encoding)) as pieces:
        numbered = enumerate(text.join_lines(pieces, path), 1)
        filled = ((number, line) for number, line in numbered if line.strip(' \t\n,;|"'))
        top = list(itertools.islice(filled, _LINES_SEARCHED))
        # A quoted name may contain a newline, so each candidate gets the following lines too.
        lines = [_read_line(top[index:], path, text_columns) for index in range(len(top))]
    for index, header in reversed(list(enumerate(lines))):
        if not header.texts:
            continue
        signs = [_count_signs_of_title(line, header, text_columns) for line in lines[:index]]
        if (least := min(signs, default=2)) == 1:
            raise InputError(
                f"{path}: either line {lines[signs.index(1)].number} or line {header.number} "
                "could be the header. Remove the title, or write the header in lower case and "
                "with no spaces."
            )
        if least > 1:
            if titles := [repr(line.content[:60]) for line in lines[:index]]:
                notes.append(f"{path}: passed over {', '.join(titles)}, above the header.")
            return header
    if not lines:
        return None
    if any_header:
        return lines[0]
    raise InputError(
        f"{path} has no header with a `{text_columns[0]}` column; it starts "
        f"{lines[0].content[:80]!r}. Name the prompt's column in `data.columns.prompt`."
    )


def _read_line(
    top: Sequence[tuple[int, str]], path: Path, text_columns: Sequence[str]
) -> HeaderCandidate:
    wanted = list(dict.fromkeys(map(plain_name, text_columns)))
    number, content = top[0][0], top[0][1].rstrip("\n")
    usual = "\t" if text.split_ending(path)[1] == ".tsv" else ","

    def read(delimiter: str) -> HeaderCandidate:
        is_spaced = f"{delimiter} " in re.sub('"[^"]*"', "", content[:_SNIFFED_CHARACTERS])
        reader = csv.reader(
            (line for _, line in top), delimiter=delimiter, skipinitialspace=is_spaced
        )
        try:
            cells = [cell.strip() for cell in next(reader)]
        except csv.Error:  # an unclosed quote; reading the rows will report it
            cells = []
        names = [plain_name(cell) if len(cell) < _SNIFFED_CHARACTERS else "" for cell in cells]
        texts = [at for each in wanted for at, name in enumerate(names) if name == each]
        known = texts + [at for at, name in enumerate(names) if name in _USUAL_NAMES]
        return HeaderCandidate(number, content, delimiter, is_spaced, cells, texts, set(known))

    # Detect the delimiter from this line only, because prose in the rows would mislead the sniffer.
    sniffer = csv.Sniffer()
    sniffer.preferred = ["\t", ";", ",", "|"]
    try:
        sniffed = read(sniffer.sniff(content[:_SNIFFED_CHARACTERS], "\t;,|").delimiter)
    except csv.Error:  # no delimiter was found, so the line has one column
        return read(usual)
    return max(sniffed, read(usual), key=lambda line: bool(line.texts))


def _count_signs_of_title(
    line: HeaderCandidate, below: HeaderCandidate, text_columns: Sequence[str]
) -> int:
    """Scores the evidence that `line` is a title and `below` is the real header.

    The alternative is that `line` is the header, and `below` a data row that happens to contain a
    word such as `problem`. A score of 2 or more means a title, 1 is ambiguous, and less means that
    `line` is the header.
    """
    is_another_shape = not line.has_room_for(below)
    is_spaced_otherwise = line.is_spaced != below.is_spaced
    if not line.texts:
        is_title = is_another_shape or is_spaced_otherwise or not line.holds_names
        return 2 * (is_title or line.width == 1 or len(below.known) > 1)
    if line.cells == below.cells:
        return 0
    signs = sum(
        [
            2 * is_another_shape,
            is_spaced_otherwise,
            not line.holds_names,
            line.texts[0] in below.known,  # otherwise the first prompt would be a column name
            len(below.known) > len(line.known),
        ]
    )
    signs -= (not below.holds_names) + (len(below.known) < len(line.known))
    is_plain_header = line.cells[line.texts[0]] in text_columns and not line.is_spaced
    return 0 if signs == 1 and is_plain_header else signs
