"""Opens a data file, compressed or not, as text."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

from rollmesh.config.paths import COMPRESSIONS, ENDINGS, TEXT_ENDINGS
from rollmesh.errors import InputError, first_line

MAX_FILE_BYTES = 2**32
MAX_LINE_CHARACTERS = 2**24

_PIECE_CHARACTERS = 2**16


def _open_zstandard(path: Path, _: str) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(path.open("rb"), "zstd")


# There is one opener for each of `COMPRESSIONS`.
_OPENERS: dict[str, Callable[[Path, str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
}


def split_ending(path: Path) -> tuple[str, str | None]:
    """Returns the file's stem and its format, ignoring a compression suffix.

    The format is one of `ENDINGS`, or None if it is not supported.
    """
    is_compressed = path.suffix.lower() in COMPRESSIONS
    inner = Path(path.stem) if is_compressed else path
    ending = inner.suffix.lower()
    return inner.stem, ending if ending in (TEXT_ENDINGS if is_compressed else ENDINGS) else None


def check_encoding(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except (LookupError, ValueError):
        raise InputError(
            f"`data.encoding` is {encoding}, which is no known encoding. Use Python's name for "
            "it, such as utf-8, utf-16 or cp1252."
        ) from None


def read_pieces(path: Path, encoding: str) -> Generator[str, None, None]:
    """Yields the file's text in bounded pieces, none of which crosses the end of a line."""
    line, size = 1, 0
    try:
        binary = _OPENERS.get(path.suffix.lower(), open)(path, "rb")
        with io.TextIOWrapper(binary, encoding) as file:
            starts_line = True
            while piece := file.readline(_PIECE_CHARACTERS):
                # UTF-16 text can be valid UTF-8, so detect it by its NUL bytes.
                if not size and "\0" in piece[:2]:
                    raise UnicodeError
                if (size := size + len(piece)) > MAX_FILE_BYTES:
                    raise too_large(path)
                # Concatenated files may have a byte-order mark at the start of any line.
                yield piece.removeprefix("\ufeff") if starts_line else piece
                starts_line = piece.endswith("\n")
                line += starts_line
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object.count(b"\n", 0, error.start)
        raise InputError(
            f"{path}, line {line} is not {encoding.upper()} text. Set `data.encoding` to the "
            "encoding of all the recipe's files, such as cp1252 or utf-16, or save it as UTF-8."
        ) from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"{path} cannot be read: {reason}. Check the file.") from None


def join_lines(pieces: Iterator[str], path: Path) -> Iterator[str]:
    parts: list[str] = []
    number, length = 1, 0
    for piece in pieces:
        parts.append(piece)
        if (length := length + len(piece)) > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{path}, line {number} is over {MAX_LINE_CHARACTERS:,} characters. Shorten the "
                "row."
            )
        if piece.endswith("\n"):
            yield "".join(parts)
            parts, number, length = [], number + 1, 0
    if parts:
        yield "".join(parts)


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    return join_lines(read_pieces(path, encoding), path)


def too_large(path: Path) -> InputError:
    return InputError(f"{path} is over {MAX_FILE_BYTES // 2**30} GiB. Split it into several files.")
