"""Defines the base class of data sets, which reads, numbers, fingerprints and batches rows."""

import hashlib
import json
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from rollmesh.config.data import DataConfig
from rollmesh.config.objects import DataSource
from rollmesh.config.recipe import Recipe
from rollmesh.data.columns import RowValues
from rollmesh.data.image_columns import RowImages
from rollmesh.data.images.reader import Image
from rollmesh.data.images.tokens import ImageLayout
from rollmesh.data.row_formats import RowReader, list_chat_columns, list_text_columns
from rollmesh.data.sources.reader import DataFile, check_disjoint, open_sources
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError

MAX_ROWS = 5_000_000

# Rows are read in chunks of at most about this size, so dropped rows do not pile up in memory.
_CHUNK_ROWS = 1024
_CHUNK_CHARACTERS = 2**20
_to_json = json.JSONEncoder(sort_keys=True, default=repr).encode

T = TypeVar("T")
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
        self.has_chats = False
        self.image_tokens = 0  # in all rows together
        self.largest_image: ImageLayout | None = None  # the one with the most patches
        self._names = names
        self._settings = settings
        self._tokenizer = tokenizer
        self._digest = hashlib.sha256()
        self._content = hashlib.sha256()

    @property
    def fingerprint(self) -> str:
        """A hash of the model's inputs, in order, after templating."""
        return self._digest.hexdigest()

    @property
    def content_digest(self) -> str:
        """A hash of all columns of all rows as stored, including the rows that were dropped."""
        return self._content.hexdigest()

    @property
    def summary(self) -> str:
        unread = f" (not read: {', '.join(self.unread_columns)})" if self.unread_columns else ""
        return f"{self.name}: {len(self.rows):,} rows{unread}"

    def batches(self, size: int, shuffle_seed: str | None = None) -> Iterator[list[T]]:
        """Yields the batches of one epoch. The last batch may be smaller than `size`."""
        order = list(self.rows)
        if shuffle_seed is not None:
            random.Random(shuffle_seed).shuffle(order)
        for first in range(0, len(order), size):
            yield order[first : first + size]

    def _read_chunks(self, split: str) -> Iterator[list[StoredRow]]:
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
            for position, stored in source.rows:
                if number == MAX_ROWS:
                    raise InputError(f"{self.name} has over {MAX_ROWS:,} rows. Use a part of it.")
                try:
                    values = images.read(stored, source.folder)
                except InputError as error:
                    raise InputError(f"{source.place(position)}: {error}") from None
                content = _to_json(values)
                self._content.update(content.encode())
                chunk.append(StoredRow(number, source, position, values))
                number, size = number + 1, size + len(content)
                if len(chunk) == _CHUNK_ROWS or size > _CHUNK_CHARACTERS:
                    yield chunk
                    chunk, size = [], 0
            self.warnings += source.notes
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
    if data.eval:
        splits["eval"] = load(data.eval, data.eval_split)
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
