"""Text to token ids and back, for one model."""

import functools
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jinja2
from transformers.convert_slow_tokenizer import bytes_to_unicode

from rollmesh.errors import InputError, first_line
from rollmesh.pretrained import Pretrained

_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}

Messages = list[dict[str, Any]]


class Form(NamedTuple):
    """What a chat template takes beside the messages."""

    tools: Any = None
    variables: Any = None


class Tokenizer:
    def __init__(self, pretrained: Pretrained) -> None:
        self._tokenizer = tokenizer = pretrained.load_tokenizer()
        self.vocabulary = pretrained.model.vocabulary
        self.end_ids = sorted({tokenizer.eos_token_id, *pretrained.end_ids()} - {None})
        # Models pad their vocabulary with rows that no text stands for.
        known = {*tokenizer.get_vocab().values(), *self.end_ids}
        self.unknown_ids = [token for token in range(self.vocabulary) if token not in known]
        self.special_tokens: dict[int, str] = {
            number: token.content
            for number, token in tokenizer.added_tokens_decoder.items()
            if token.special
        }
        bos = tokenizer.bos_token_id
        self._bos = bos if tokenizer("").input_ids[:1] == [bos] else None

    @property
    def has_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def render(
        self, chats: list[Messages], form: Form, ending: Literal["reply", "continue", "closed"]
    ) -> list[str]:
        """A text ends where the assistant is to reply, or inside the last message, or after it."""
        if not self.has_template:
            raise InputError(
                "the prompt is a chat, but the model has no chat template. Use plain strings "
                "without `data.chat`, or an instruction-tuned model."
            )
        try:
            texts: list[str] = self._tokenizer.apply_chat_template(
                chats,
                tools=form.tools,
                **(form.variables or {}),
                tokenize=False,
                add_generation_prompt=ending == "reply",
                continue_final_message=ending == "continue",
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(
                f"the model's chat template refuses the messages: {first_line(error)}. Change them."
            ) from None
        return texts

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """With exactly one BOS where the tokenizer uses one, whether or not the text has it."""
        encoded = self.encode_pieces(texts)
        if self._bos is None:
            return encoded
        return [[self._bos, *itertools.dropwhile(self._bos.__eq__, ids)] for ids in encoded]

    def encode_pieces(self, texts: Sequence[str]) -> list[list[int]]:
        """For texts that follow others."""
        try:
            encoded: list[list[int]] = self._tokenizer(
                list(texts), add_special_tokens=False, verbose=False
            ).input_ids
        except TypeError:
            raise InputError("its text holds half of a \\u escape pair. Remove it.") from None
        return encoded

    def encode_answer(self, text: str) -> list[int]:
        """With exactly one end token, where the tokenizer has one."""
        ids = self.encode_pieces([text])[0]
        end = self._tokenizer.eos_token_id
        return ids if end is None or (ids and ids[-1] in self.end_ids) else [*ids, end]

    def check_ids(self, ids: Sequence[int]) -> None:
        if max(ids, default=0) >= self.vocabulary:
            raise InputError(
                f"the tokenizer gives id {max(ids)}, but the model has {self.vocabulary} ids. Use "
                "the model's own tokenizer."
            )

    def as_plain_text(self, text: str) -> str:
        """A space breaks each special token in it, so that it cannot pose as the template's."""
        text = text.encode(errors="replace").decode()
        for token in self.special_tokens.values():
            text = text.replace(token, f"{token[0]} {token[1:]}")
        return text

    def decode(self, ids: Sequence[int], *, with_special: bool = False) -> str:
        text: str = self._tokenizer.decode(
            ids, skip_special_tokens=not with_special, clean_up_tokenization_spaces=False
        )
        return text

    @functools.cached_property
    def longest_token(self) -> int:
        """In characters."""
        return max(map(len, self._tokenizer.get_vocab()))

    def spell(self, token: int) -> bytes:
        """Its bytes inside a text, which may be part of a character."""
        name: str = self._tokenizer.convert_ids_to_tokens(token) or ""
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        text = self.decode([token], with_special=True)
        if "\ufffd" in text and set(name) <= _BYTES.keys():
            return bytes(_BYTES[character] for character in name)
        return (name.replace("\u2581", " ") if name.startswith("\u2581") else text).encode()

    def to_json(self) -> str:
        """For the workers, which find stop strings without loading transformers."""
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise InputError(
                "serving and `sampling.stop` need a tokenizer.json, and this model's tokenizer "
                f"({type(self._tokenizer).__name__}) has none. Convert it, or do without them."
            )
        return str(self._tokenizer.backend_tokenizer.to_str())

    def save(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)
