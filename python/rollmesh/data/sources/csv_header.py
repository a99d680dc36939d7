"""Finds a table's header: the line that names a column of text, with only titles above it."""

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
# Names of columns that need not hold text. They too speak for a line being the header.
_USUAL_NAMES = ("id", "answer", "solution", "ground_truth", "completion", "response", "output")
# A number as a word of its own, the punctuation of a sentence, or a length that no name has.
_NOT_A_NAME = re.compile(r"(^|\s)[-#]?\d[\d.,/-]*($|\s)|[?!:]|\.$|.{65}")


class HeaderCandidate(NamedTuple):
    """One of a file's first lines, read as if it were the header."""

    number: int
    content: str
    delimiter: str
    is_spaced: bool  # a space follows each delimiter
    cells: list[str]
    texts: list[int]  # which cells name a column of text, in the order of `text_columns`
    known: set[int]  # which name any column that is known

    @property
    def width(self) -> int:
        """Up to the last cell that is not empty."""
        return max((index + 1 for index, cell in enumerate(self.cells) if cell), default=0)

    @property
    def holds_names(self) -> bool:
        return not any(map(_NOT_A_NAME.search, self.cells))

    def has_room_for(self, row: "HeaderCandidate") -> bool:
        is_parted_alike = self.delimiter == row.delimiter
        return is_parted_alike and row.width <= self.width <= len(row.cells)


def find_header(
    path: Path, encoding: str, text_columns: Sequence[str], notes: list[str]
) -> HeaderCandidate | None:
    """None for a blank file. Titles, which are passed over, are quoted in `notes`."""
    with contextlib.closing(text.read_pieces(path, encoding)) as pieces:
        numbered = enumerate(text.join_lines(pieces, path), 1)
        filled = ((number, line) for number, line in numbered if line.strip(' \t\n,;|"'))
        top = list(itertools.islice(filled, _LINES_SEARCHED))
        # A name in quotes may hold a line break, so such a header goes on in the next lines.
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
        except csv.Error:  # a quote that never closes, which reading the rows will report
            cells = []
        names = [plain_name(cell) if len(cell) < _SNIFFED_CHARACTERS else "" for cell in cells]
        texts = [at for each in wanted for at, name in enumerate(names) if name == each]
        known = texts + [at for at, name in enumerate(names) if name in _USUAL_NAMES]
        return HeaderCandidate(number, content, delimiter, is_spaced, cells, texts, set(known))

    # Only this line is sniffed. Prose in the rows below would mislead any sniffer.
    sniffer = csv.Sniffer()
    sniffer.preferred = ["\t", ";", ",", "|"]
    try:
        sniffed = read(sniffer.sniff(content[:_SNIFFED_CHARACTERS], "\t;,|").delimiter)
    except csv.Error:  # there is one column
        return read(usual)
    return max(sniffed, read(usual), key=lambda line: bool(line.texts))


def _count_signs_of_title(
    line: HeaderCandidate, below: HeaderCandidate, text_columns: Sequence[str]
) -> int:
    """Signs that `line` is a title and `below` the header, less signs that `line` is the header
    and `below` a row that holds a word such as `problem`. Two are enough; one leaves doubt."""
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
            line.texts[0] in below.known,  # the first prompt would be a column's name
            len(below.known) > len(line.known),
        ]
    )
    signs -= (not below.holds_names) + (len(below.known) < len(line.known))
    is_plain_header = line.cells[line.texts[0]] in text_columns and not line.is_spaced
    return 0 if signs == 1 and is_plain_header else signs
