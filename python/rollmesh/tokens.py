"""Text to token ids and back, for one model."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from rollmesh.errors import InputError, first_line
from rollmesh.pretrained import Pretrained

Messages = list[dict[str, Any]]


class Tokenizer:
    def __init__(self, pretrained: Pretrained) -> None:
        self._tokenizer = tokenizer = pretrained.load_tokenizer()
        self.vocabulary = pretrained.model.vocabulary
        self.end_ids = sorted({tokenizer.eos_token_id, *pretrained.end_ids()} - {None})
        # Models pad their vocabulary with rows that no text stands for.
        known = {*tokenizer.get_vocab().values(), *self.end_ids}
        self.unknown_ids = [token for token in range(self.vocabulary) if token not in known]
        bos = tokenizer.bos_token_id
        self._bos = bos if tokenizer("").input_ids[:1] == [bos] else None

    def render(
        self, chats: list[Messages], tools: Any, variables: Any, has_begun: bool
    ) -> list[str]:
        """The texts that precede the assistant's replies, or the rest of them if begun."""
        if not self._tokenizer.chat_template:
            raise InputError(
                "the prompt is a chat, but the model has no chat template. Use plain strings "
                "without `data.chat`, or an instruction-tuned model."
            )
        try:
            texts: list[str] = self._tokenizer.apply_chat_template(
                chats,
                tools=tools,
                **(variables or {}),
                tokenize=False,
                add_generation_prompt=not has_begun,
                continue_final_message=has_begun,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(
                f"the model's chat template refuses the messages: {first_line(error)}. Change them."
            ) from None
        return texts

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """With exactly one BOS where the tokenizer uses one, whether or not the text has it."""
        encoded: list[list[int]] = self._tokenizer(
            list(texts), add_special_tokens=False, verbose=False
        ).input_ids
        if self._bos is None:
            return encoded
        return [[self._bos, *itertools.dropwhile(self._bos.__eq__, ids)] for ids in encoded]

    def decode(self, ids: Sequence[int], *, with_special: bool = False) -> str:
        text: str = self._tokenizer.decode(
            ids, skip_special_tokens=not with_special, clean_up_tokenization_spaces=False
        )
        return text

    def to_json(self) -> str:
        """For the workers, which find stop strings without loading transformers."""
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise InputError(
                "`sampling.stop` needs a tokenizer.json, and this model's tokenizer "
                f"({type(self._tokenizer).__name__}) has none. Remove it."
            )
        return str(self._tokenizer.backend_tokenizer.to_str())

    def save(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)
