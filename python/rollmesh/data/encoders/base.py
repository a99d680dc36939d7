"""Defines what the encoders of all conventions have in common."""

import abc

from rollmesh.config.data import DataConfig
from rollmesh.data.loss_masks import MaskedSequence
from rollmesh.data.row_formats import RowReader
from rollmesh.data.tokenizer import Tokenizer


class RowEncoder(abc.ABC):
    """Encodes the rows of one data set. A mask covers the answers, and no sequence is truncated,
    although its ids after the first `limit` may be inexact."""

    def __init__(
        self, settings: DataConfig, tokenizer: Tokenizer, limit: int, algorithm: str
    ) -> None:
        self.has_chats = False
        self._settings = settings
        self._tokenizer = tokenizer
        self._limit = limit
        self._algorithm = algorithm

    @property
    @abc.abstractmethod
    def warnings(self) -> list[str]:
        """What the user should know about the rows that have been encoded."""

    @property
    @abc.abstractmethod
    def drops_long_rows(self) -> bool:
        """Whether a row over the limit is dropped, as opposed to truncated."""

    @abc.abstractmethod
    def prefers_text(self, row: RowReader) -> bool:
        """Returns whether a row that has token ids is encoded from its text all the same."""

    @abc.abstractmethod
    def read_margin(self, row: RowReader) -> float:
        """Returns by how much a reward model must prefer the chosen answer.

        Raises if the row weights its answers in a way that the convention does not allow.
        """

    @abc.abstractmethod
    def encode_demonstration(self, row: RowReader) -> list[MaskedSequence]:
        """Returns the row's sequences, or none if it has nothing to train on."""

    @abc.abstractmethod
    def encode_pair(self, row: RowReader) -> list[MaskedSequence]:
        """Returns the chosen and the rejected sequence, or none if an answer is not trained on."""
