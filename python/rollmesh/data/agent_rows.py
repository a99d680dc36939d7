"""Loads the rows of a run with an agent, which makes its own prompts of them."""

import contextlib
from collections.abc import Sequence

from rollmesh.config.data import DataConfig
from rollmesh.config.objects import DataSource
from rollmesh.data.prompts import PromptDataset, PromptRow
from rollmesh.data.rows import StoredRow
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError


class AgentDataset(PromptDataset):
    """A row needs no prompt. If it has one, rewards get it as they do without an agent."""

    def __init__(
        self, names: Sequence[DataSource], split: str, settings: DataConfig, tokenizer: Tokenizer
    ) -> None:
        super().__init__(names, split, settings, tokenizer, 0)
        self.has_chats = True
        self.warnings += [
            f"`data.{key}` has no effect, since the agent writes the prompts."
            for key in ("system", "max_prompt_tokens")
            if getattr(settings, key)
        ]

    @property
    def fingerprint(self) -> str:
        return self.content_digest

    def _read_row(self, stored: StoredRow) -> tuple[PromptRow, str]:
        with contextlib.suppress(InputError):
            prompt, chat = self._open_row(stored.values, stored.source).read_prompt()
            return PromptRow(*stored, prompt, chat is not None), ""
        return PromptRow(*stored, "", False), ""

    def _add_rows_that_fit(self, rendered: Sequence[tuple[PromptRow, str]]) -> None:
        self.rows += [row for row, _ in rendered]
