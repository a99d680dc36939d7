"""Defines the base class of data sets, which reads, numbers, fingerprints and batches rows."""

import contextlib
import hashlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from rollmesh.config.data import DataConfig
from rollmesh.config.objects import DataSource
from rollmesh.config.recipe import Recipe
from rollmesh.data import parts
from rollmesh.data.columns import RowValues
from rollmesh.data.image_columns import RowImages
from rollmesh.data.images.reader import Image
from rollmesh.data.images.tokens import ImageLayout
from rollmesh.data.ordering import Mixture, WeightedSource, shuffle_rows
from rollmesh.data.row_formats import RowReader, list_chat_columns, list_text_columns
from rollmesh.data.row_map import RowMap
from rollmesh.data.sources.reader import DataFile, check_disjoint, open_sources
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError

MAX_ROWS = 5_000_000

# Rows are read in chunks of at most about this size, so dropped rows do not pile up in memory.
_CHUNK_ROWS = 1024
_CHUNK_CHARACTERS = 2**20
_to_json = json.JSONEncoder(sort_keys=True, default=repr).encode


class Row(Protocol):
    @property
    def number(self) -> int: ...

    @property
    def source(self) -> DataFile: ...


T = TypeVar("T", bound=Row)
R = TypeVar("R", bound="RowDataset[Any]")


class StoredRow(NamedTuple):
    number: int  # the row's index, counted from 0 across all files
    source: DataFile
    position: int  # its line or record number in `source`, for error messages
    values: RowValues

    @property
    def place(self) -> str:
        return self.source.place(self.position)


class RowDataset(Generic[T]):
    def __init__(
        self, names: Sequence[DataSource], settings: DataConfig, tokenizer: Tokenizer
    ) -> None:
        self.name = ", ".join(map(str, names))
        self.rows: list[T] = []
        self.warnings: list[str] = []
        self.image_warnings: list[str] = []  # `load_splits` adds them to `warnings`
        self.unread_columns: list[str] = []
        self.has_chats = self.is_for_training = False
        self.image_tokens = 0  # in all rows together
        self.largest_image: ImageLayout | None = None  # the one with the most patches
        self._names = names
        self._settings = settings
        self._tokenizer = tokenizer
        self._digest = hashlib.sha256()
        self._content = hashlib.sha256()
        self._parts = parts.Parts()
        self._weighted: list[WeightedSource] = []  # empty unless the rows are mixed by weight

    @property
    def fingerprint(self) -> str:
        """A hash of the model's inputs, in order, after templating."""
        return self._digest.hexdigest()

    @property
    def content_digest(self) -> str:
        """A hash of all columns of all rows after `data.map`, even of rows not trained on."""
        return self._content.hexdigest()

    @property
    def summary(self) -> str:
        unread = f" (not read: {', '.join(self.unread_columns)})" if self.unread_columns else ""
        shares = (f"{each.name} ({each.share * 100:.3g}%)" for each in self._weighted)
        return f"{', '.join(shares) or self.name}: {self._describe_size()}{unread}"

    def use_for_training(self, batch_size: int) -> None:
        """Applies the settings that only training rows have, and checks that batches can form."""
        self.is_for_training = True
        if weights := self._settings.weights:
            indices: list[list[int]] = [[] for _ in weights]
            for index, row in enumerate(self.rows):
                indices[row.source.origin.entry].append(index)
            scaled = [weight / max(weights) for weight in weights]  # their sum could overflow
            self._weighted = [
                WeightedSource(str(name), rows, weight / sum(scaled))
                for name, rows, weight in zip(self._names, indices, scaled, strict=True)
            ]
            self._mix(batch_size)
        self.count_batches(batch_size)

    def use_for_evaluation(self) -> None:
        if self._parts.has_too_many_values:
            self.warnings.append(
                f"`{parts.COLUMN}` has over {parts.MAX_VALUES} values, so they are not evaluated "
                "apart."
            )

    def count_batches(self, size: int) -> int:
        """Returns the number of batches in an epoch."""
        if not self._settings.drop_last:
            return math.ceil(len(self.rows) / size)
        if len(self.rows) < size:
            raise InputError(
                f"{self.name} has {self._describe_size()}, so `data.drop_last` leaves no batch of "
                f"{size:,}. Lower `batch.rows`, or turn `data.drop_last` off."
            )
        return len(self.rows) // size

    def epoch(self, number: int, size: int, seed: int) -> Iterator[list[T]]:
        """Yields the training batches of an epoch. Epochs are numbered from 0."""
        settings = self._settings
        seed = seed if settings.seed is None else settings.seed
        order: Sequence[int] = range(len(self.rows))
        if self._weighted:
            order = self._mix(size).list_rows(number, seed if settings.shuffle else None)
        elif settings.shuffle:
            order = shuffle_rows(len(self.rows), number, seed, settings.conventions)
        for first in range(0, self.count_batches(size) * size, size):
            yield [self.rows[index] for index in order[first : first + size]]

    def batches(self, size: int) -> Iterator[list[T]]:
        """Yields all rows in their order. The last batch may be smaller than `size`."""
        for first in range(0, len(self.rows), size):
            yield self.rows[first : first + size]

    def list_parts(self) -> dict[str, list[int]]:
        """Returns the row numbers of each source and of each `data_source`, by a unique name.

        A row may be in one part of each kind. It is empty if there is nothing to tell apart.
        """
        return self._parts.divide((row.number, row.source) for row in self.rows)

    def _describe_size(self) -> str:
        return f"{len(self.rows):,} rows"

    def _mix(self, batch_size: int) -> Mixture:
        length = min(len(self.rows), self.count_batches(batch_size) * batch_size)
        return Mixture(self._weighted, length, batch_size)

    @contextlib.contextmanager
    def _open_chunks(self, split: str) -> Iterator[Iterator[list[StoredRow]]]:
        with contextlib.closing(RowMap(self._settings.map)) as row_map:
            yield self._read_chunks(split, row_map)

    def _read_chunks(self, split: str, row_map: RowMap) -> Iterator[list[StoredRow]]:
        number = size = 0
        chunk: list[StoredRow] = []
        tokenizer = self._tokenizer
        images = RowImages(
            self._settings,
            tokenizer.image_settings,
            tokenizer.image_refusal,
            list_chat_columns(self._settings),
        )
        for source in open_sources(
            self._names, self._settings, split, list_text_columns(self._settings)
        ):
            for position, stored in row_map.apply(source):
                if number == MAX_ROWS:
                    raise InputError(f"{self.name} has over {MAX_ROWS:,} rows. Use a part of it.")
                try:
                    values = images.read(stored, source.folder)
                except InputError as error:
                    raise InputError(f"{source.place(position)}: {error}") from None
                content = _to_json(values)
                self._content.update(content.encode())
                self._parts.note(number, values)
                chunk.append(StoredRow(number, source, position, values))
                number, size = number + 1, size + len(content)
                if len(chunk) == _CHUNK_ROWS or size > _CHUNK_CHARACTERS:
                    yield chunk
                    chunk, size = [], 0
            self.warnings += source.notes
        if row_map.dropped and not number:
            raise InputError(
                f"`data.map` returns None for every row of {self.name}, which drops them all. "
                "Have it return a dict of columns."
            )
        if row_map.dropped:
            self.warnings.append(f"`data.map` dropped {row_map.dropped:,} more")
        if (named := self._settings.columns.images) and number and not images.has_image_column:
            raise InputError(
                f"{self.name} has no column `{named}`. Name the right one in `data.columns.images`."
            )
        self.image_warnings = images.warnings
        yield chunk

    def _count_images(self, images: Sequence[Image]) -> None:
        """Adds the images of a row that is kept to the fingerprint and to the sizes."""
        for image in images:
            self._digest.update(image.digest.encode())
            layout = self._tokenizer.images.lay_out(image.size)
            self.image_tokens += sum(layout.runs)
            if not self.largest_image or layout.patches > self.largest_image.patches:
                self.largest_image = layout

    def _open_row(self, values: RowValues, source: DataFile) -> RowReader:
        return RowReader(
            values,
            self._settings,
            has_template=self._tokenizer.has_template,
            fills_nulls=source.fills_nulls,
            sees_images=not self._tokenizer.image_refusal,
        )


def load_splits(
    recipe: Recipe,
    tokenizer: Tokenizer,
    load: Callable[[list[DataSource], str], R],
    *,
    trains: bool,
) -> dict[str, R]:
    """Returns the run's "train" and "eval" data sets, each from `load(sources, split_name)`."""
    data, splits = recipe.data, {}
    if trains:
        check_disjoint(data, list_text_columns(data))
        splits["train"] = load(data.train, data.train_split)
        splits["train"].use_for_training(recipe.batch.rows)
    if data.eval:
        splits["eval"] = load(data.eval, data.eval_split)
        splits["eval"].use_for_evaluation()
    given: set[str] = set()
    for each in splits.values():
        each.warnings += [warning for warning in each.image_warnings if warning not in given]
        given.update(each.image_warnings)
    first = next(iter(splits.values()))
    if not first.has_chats and (recipe.chat_template or recipe.chat_template_kwargs):
        first.warnings.append(
            "no row is a chat, so none goes through the chat template. Set `data.chat: true`."
        )
    for name in sorted(tokenizer.template.unused_variables):
        first.warnings.append(f"the chat template does not read `{name}`, so it has no effect.")
    return splits
