"""Reads rows from files, glob patterns, folders, hub data sets and memory.

Each source is resolved to a list of files, and a file is read in the same way however it was found.
Rows are streamed, so one that the caller drops takes no memory.
"""

import contextlib
import dataclasses
import itertools
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rollmesh.config.data import DataConfig
from rollmesh.config.objects import DataSource, InMemoryRows
from rollmesh.config.paths import BINARY_ENDINGS, ENDINGS, has_wildcard
from rollmesh.data.columns import NumberedRows
from rollmesh.data.sources import folders, paths, text
from rollmesh.data.sources.csv_rows import read_table
from rollmesh.data.sources.json_rows import open_json
from rollmesh.data.sources.memory_rows import open_in_memory
from rollmesh.errors import InputError, first_line


class Origin(NamedTuple):
    """What the user has named to get a file: the file itself, a folder, or a whole data set."""

    name: str  # a file's stem, or the name of a folder, a hub data set or rows in memory
    path: Path | None = None
    entry: int = 0  # the index of the source in `data.train` or `data.eval`
    is_named: bool = False  # whether the user has chosen `name` as a label

    @property
    def folder(self) -> str:
        return self.path.parent.name if self.path else ""


@dataclasses.dataclass(eq=False)
class DataFile:
    """The rows of one file or in-memory collection.

    `rows` yields each row with its position, and `unit` says what that counts: "line", "record" or
    "index".
    """

    name: str
    unit: str
    rows: NumberedRows
    # Whether nested objects may have extra keys set to null. Arrow and Parquet add those, so that
    # all objects in a column have the same keys.
    fills_nulls: bool = False
    # Warnings for the user, such as skipped files. They are complete once `rows` is exhausted.
    notes: list[str] = dataclasses.field(default_factory=list)
    folder: Path | None = None  # the folder to which the rows' paths are relative, for a file
    origin: Origin = dataclasses.field(init=False)  # `open_sources` sets it

    def place(self, position: int) -> str:
        return f"{self.name}, {self.unit} {position}"


class _FileSlice(NamedTuple):
    """A file to read, or a range of its rows for a split such as `train[:100]`."""

    path: Path
    name: str
    start: int = 0
    stop: int | None = None
    data_set: str | None = None  # the folder or hub data set whose split the file is in

    def overlaps(self, other: "_FileSlice") -> bool:
        stops = [stop for stop in (self.stop, other.stop) if stop is not None]
        return not stops or max(self.start, other.start) < min(stops)

    def find_origin(self, entry: int) -> Origin:
        if self.data_set is None:
            return Origin(text.split_ending(self.path)[0], self.path, entry)
        folder = Path(self.data_set)
        if folder.is_absolute():
            return Origin(folder.name, folder, entry)
        return Origin(self.data_set, None, entry)


def open_sources(
    names: Sequence[DataSource], settings: DataConfig, split: str, text_columns: Sequence[str]
) -> Iterator[DataFile]:
    """Yields each file of the given split of the sources.

    A CSV file's header is the line that names one of `text_columns`. The first of those columns
    that the file has is never parsed as numbers.
    """
    text.check_encoding(settings.encoding)
    for entry, name in enumerate(names):
        if isinstance(name, InMemoryRows):
            yield _open_rows(name, entry, settings)
            continue
        notes: list[str] = []
        parts = _find_parts(name, settings, split, text_columns, notes)
        if split == settings.eval_split and _is_in_both_on_purpose(name, settings):
            notes.append(f"{name} is in `data.train` too, so its scores are not held-out ones.")
        for part in parts:
            source = _open_part(part, settings, text_columns)
            source.name, source.origin = part.name, part.find_origin(entry)
            source.rows = itertools.islice(source.rows, part.start, part.stop)
            source.notes += notes
            notes = []
            yield source


def _open_part(part: _FileSlice, settings: DataConfig, text_columns: Sequence[str]) -> DataFile:
    return open_file(part.path, text_columns, settings.encoding, any_header=bool(settings.map))


def _open_rows(given: InMemoryRows, entry: int, settings: DataConfig) -> DataFile:
    fills_nulls, rows = open_in_memory(given)
    source = DataFile(given.name, "index", rows, fills_nulls)
    source.origin = Origin(given.name, None, entry, given.is_named)
    source.rows = _finish_rows(rows, source)
    if given in settings.train and any(given is each for each in settings.eval):
        source.notes.append(f"{given} is in `data.train` too, so its scores are not held-out ones.")
    return source


def check_disjoint(settings: DataConfig, text_columns: Sequence[str]) -> None:
    """Raises if `data.train` also reads a file of `data.eval`, through any path or link."""

    def list_parts(
        sources: Sequence[DataSource], split: str
    ) -> Iterator[tuple[object, str, _FileSlice]]:
        for name in _list_names(sources):
            # Different hub data sets share no files, so list one only if both settings name it.
            if os.path.isabs(name) or (name in settings.train and name in settings.eval):
                for part in _find_parts(name, settings, split, text_columns, []):
                    status = _stat(part.path)
                    yield (status.st_dev, status.st_ino), name, part

    held_out: dict[object, list[tuple[str, _FileSlice]]] = {}
    for identity, name, part in list_parts(settings.eval, settings.eval_split):
        held_out.setdefault(identity, []).append((name, part))
    for identity, name, part in list_parts(
        settings.train if held_out else (), settings.train_split
    ):
        for other_name, other in held_out.get(identity, ()):
            is_meant = name == other_name and _is_in_both_on_purpose(name, settings)
            if part.overlaps(other) and not is_meant:
                alias = "" if part.name in (other.name, name) else f", as {part.name}"
                raise InputError(
                    f"{other.name} is held out by `data.eval`, but `data.train` reads it too, "
                    f"through {name}{alias}. Narrow one of the two, or move the file."
                )


def _list_names(sources: Sequence[DataSource]) -> list[str]:
    return [source for source in sources if isinstance(source, str)]


def _is_in_both_on_purpose(name: str, settings: DataConfig) -> bool:
    """Returns whether train and eval name the same file or split, as in an overfitting test."""
    is_one_split = settings.train_split == settings.eval_split and not paths.is_pattern(name)
    is_in_both = name in settings.train and name in settings.eval
    return is_in_both and (os.path.isfile(name) or is_one_split)


def open_file(
    path: Path, text_columns: Sequence[str], encoding: str = "utf-8", *, any_header: bool = False
) -> DataFile:
    """With `any_header`, a table that names none of `text_columns` has its first line as header."""
    status = _stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is not a regular file. Save the rows in one.")
    if status.st_size > text.MAX_FILE_BYTES:
        raise text.too_large(path)
    source = DataFile(str(path), "line", iter(()), folder=path.absolute().parent)
    match ending := text.split_ending(path)[1]:
        case ".jsonl" | ".ndjson" | ".json":
            source.unit, rows = open_json(path, encoding)
        case ".csv" | ".tsv":
            rows = read_table(path, encoding, text_columns, source.notes, any_header=any_header)
        case ".txt":
            lines = enumerate(text.read_lines(path, encoding), 1)
            rows = ((at, {"text": line.rstrip("\n")}) for at, line in lines if line.strip())
        case None:
            raise InputError(f"{path} is not a {', '.join(ENDINGS)} file. Save it as one.")
        case _:
            from rollmesh.data.sources.arrow_rows import open_table

            source.unit = "record"
            source.fills_nulls, rows = open_table(path, ending == ".parquet")
    source.rows = _finish_rows(rows, source)
    return source


def _finish_rows(rows: NumberedRows, source: DataFile) -> NumberedRows:
    position = None
    for position, values in rows:
        for name, value in values.items():
            if isinstance(value, float) and value != value:  # pandas writes a missing value as NaN
                values[name] = None
        yield position, values
    if position is None:
        source.notes.append(f"{source.name} has no rows.")


def _stat(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"{path}: {reason}. Correct the path.") from None


def _find_parts(
    name: str, settings: DataConfig, split: str, text_columns: Sequence[str], notes: list[str]
) -> list[_FileSlice]:
    """Resolves a source to files. A recipe's paths are absolute, so other names are on the hub."""
    if not os.path.isabs(name) or os.path.isdir(name):
        return _find_split(name, settings, split, text_columns, notes)
    if not paths.is_pattern(name):
        return [_FileSlice(Path(name), name)]
    matches = paths.match_pattern(Path("/"), name)
    inner_folders = {path for path in matches if os.path.isdir(path) and paths.is_searched(path)}
    files = [path for path in matches if path not in inner_folders]
    # A pattern like */samples.jsonl or .part-* explicitly asks for files that are normally skipped.
    last = Path(name).name
    is_named = last.startswith(".") or not has_wildcard(last)
    kept = set(files if is_named else paths.keep_data(files, name, notes))
    parts = []
    for path in matches:
        if path in kept:
            parts.append(_FileSlice(path, str(path)))
        elif path in inner_folders:
            parts += _find_split(str(path), settings, split, text_columns, notes)
    inner_names = [Path(paths.show_names(name, [part.path])) for part in parts]
    by_split = set(map(folders.name_split, inner_names))
    if "train" in by_split and by_split & {"validation", "test"}:
        notes.append(f"{name} matches files that are named as held out, such as `test`, too.")
    if not parts:
        others = f" but {paths.show_names(name, matches)}, which is not data" if matches else ""
        raise InputError(f"{name}: No such file{others}. Correct the path.")
    return parts


def _find_split(
    name: str, settings: DataConfig, split: str, text_columns: Sequence[str], notes: list[str]
) -> list[_FileSlice]:
    """Resolves a split of a folder or hub data set. `train[:90%]` and `train+test` work too."""
    folder = Path(name)
    splits = folders.list_splits(folder, settings.subset, notes) if folder.is_absolute() else None

    def list_parts(plain_split: str) -> list[_FileSlice]:
        if splits is not None:
            files = folders.choose_split(splits, plain_split, folder)
            folders.note_irregular_files(files, folder, notes)
            return [_FileSlice(path, str(path)) for path in files]
        from rollmesh.data.sources.hub import fetch_split

        fetched = fetch_split(name, settings.subset, plain_split, notes)
        return list(itertools.starmap(_FileSlice, fetched.items()))

    parts, read = [], set()
    for term in map(str.strip, split.split("+")):
        whole = list_parts(term.partition("[")[0])
        read |= {part.path for part in whole}
        parts += _slice(whole, term, settings, text_columns) if "[" in term else whole
    if splits is not None:
        # Do not warn about skipping files that the recipe reads as its other split.
        read |= set(map(Path, _list_names([*settings.train, *settings.eval])))
        if name in settings.train and name in settings.eval:
            for other in (settings.train_split, settings.eval_split):
                with contextlib.suppress(InputError):
                    read.update(folders.choose_split(splits, other, folder))
        others = {path for files in splits.values() for path in files} - read
        paths.note_passed_over(folder, others, f"not in split `{split}`", notes)
    return [part._replace(data_set=name) for part in parts]


def _slice(
    parts: Sequence[_FileSlice], term: str, settings: DataConfig, text_columns: Sequence[str]
) -> list[_FileSlice]:
    import datasets

    from rollmesh.data.sources.arrow_rows import count_rows

    def count(part: _FileSlice) -> int:
        if (ending := text.split_ending(part.path)[1]) in BINARY_ENDINGS:
            return count_rows(part.path, ending == ".parquet")
        return sum(1 for _ in _open_part(part, settings, text_columns).rows)

    sizes = list(map(count, parts))
    try:
        instruction = datasets.ReadInstruction.from_spec(term)
        (wanted,) = instruction.to_absolute({term.partition("[")[0]: sum(sizes)})
    except (AssertionError, ValueError) as error:
        raise InputError(
            f"`{term}` is not a split ({first_line(error)}). Write one such as train[:90%]."
        ) from None
    return [
        part._replace(start=max(0, wanted.from_ - first), stop=min(size, wanted.to - first))
        for part, size, first in zip(parts, sizes, itertools.accumulate([0, *sizes]), strict=False)
        if max(first, wanted.from_) < min(first + size, wanted.to)
    ]
