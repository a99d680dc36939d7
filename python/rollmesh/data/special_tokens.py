"""Applies a recipe's chat template and EOS token to a tokenizer and to a saved model's configs."""

import copy
import itertools
import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from rollmesh.config.paths import is_jinja
from rollmesh.data.chat.template import ChatTemplate
from rollmesh.errors import InputError, suggest
from rollmesh.models.model_files import ModelFiles
from rollmesh.models.tokenizer_files import load_tokenizer


def adopt_template(tokenizer: Any, name: str, open_files: Callable[[str], ModelFiles]) -> None:
    """Sets the chat template from `name`, which is Jinja source, a file or another model.

    From another model, it also copies the added tokens that the template uses.
    """
    try:
        if is_jinja(name):
            tokenizer.chat_template = name
        elif Path(name).is_absolute() and not Path(name).is_dir():
            tokenizer.chat_template = _read_template(Path(name))
        else:
            _copy_template(tokenizer, open_files(name))
    except InputError as error:
        raise InputError(f"`chat_template` is {name}: {error}") from None


def set_end_token(tokenizer: Any, token: str) -> None:
    """Sets the EOS token. An unknown one is added if the chat template uses it, else rejected."""
    if token not in tokenizer.get_vocab() and token not in str(tokenizer.chat_template):
        raise InputError(
            f"`eos_token` is {token}, which is neither a token of the model's nor in its chat "
            f"template. {suggest(token, tokenizer.get_added_vocab())}"
        )
    tokenizer.add_special_tokens({"eos_token": token})


def adopt_turn_end(tokenizer: Any, template: ChatTemplate, own_ends: Collection[int]) -> int | None:
    """Returns the added token that ends an assistant turn, if any, and marks it as special.

    A base model often ships with its chat model's template, but does not list this token as EOS.
    `own_ends` are the EOS ids that it does list.
    """
    added = tokenizer.added_tokens_decoder
    written = [
        number
        for number in tokenizer(template.footer, add_special_tokens=False).input_ids
        if number in added and added[number].content.strip()
    ]
    if not written:
        return None
    # Prefer the model's own EOS token, unless the template writes it only after the final turn.
    own = (n for n in written if n in own_ends and added[n].content in template.turn_footer)
    end: int = next(itertools.chain(own, (n for n in written if added[n].special), written))
    if not added[end].special:
        token = copy.copy(added[end])
        token.special = True
        tokenizer.add_tokens([token], special_tokens=True)
    return end


def choose_padding(tokenizer: Any, last_ids: Collection[int]) -> str:
    """Chooses a pad token for a classifier whose sequences end in one of `last_ids`.

    transformers scores the last token that is not padding, so the pad token must not be one of
    `last_ids`. If no special token qualifies, a token with a long, preferably non-ASCII name is
    used, since real text is unlikely to contain that name.
    """
    vocabulary: dict[str, int] = tokenizer.get_vocab()
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    candidates = [
        tokenizer.pad_token,
        *(name for name in special if "pad" in name.lower()),
        tokenizer.unk_token,
        *reversed(special),
        *sorted(vocabulary, key=lambda name: (name.isascii(), -len(name), name)),
    ]
    return str(next(name for name in candidates if name and vocabulary[name] not in last_ids))


def write_token_ids(
    folder: Path, end_ids: list[int], pad_id: int | None, *, generates: bool
) -> None:
    """Writes the EOS and pad ids into a saved model's configs, so transformers uses them."""
    ends = end_ids[0] if len(end_ids) == 1 else end_ids or None
    config_path, generation_path = folder / "config.json", folder / "generation_config.json"
    if config_path.is_file():
        config = json.loads(config_path.read_bytes())
        if not generates:
            (config.get("text_config") or config)["pad_token_id"] = pad_id
        elif end_ids and end_ids[0] not in _as_list(config.get("eos_token_id")):
            config["eos_token_id"] = end_ids[0]
        _write_json(config_path, config)
    if generates:
        settings = json.loads(generation_path.read_bytes()) if generation_path.is_file() else {}
        settings.pop("_from_model_config", None)  # or transformers may use config.json instead
        _write_json(generation_path, settings | {"eos_token_id": ends, "pad_token_id": pad_id})


def _read_template(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
        template = json.loads(text)["chat_template"] if path.suffix == ".json" else text
    except OSError as error:
        raise InputError(f"{error.strerror}. Give a Jinja file, or a model.") from None
    except UnicodeDecodeError:
        raise InputError("it is not UTF-8 text. Save it as UTF-8.") from None
    except (KeyError, TypeError, ValueError):
        template = None
    if not isinstance(template, str) or not is_jinja(template):
        raise InputError("it holds no Jinja template. Give a file that does, or a model.")
    return template


def _copy_template(tokenizer: Any, files: ModelFiles) -> None:
    other = load_tokenizer(files, trust_remote_code=None)
    if not other.chat_template:
        raise InputError("that model has no chat template. Name an instruction-tuned one.")
    tokenizer.chat_template = other.chat_template
    source, known = str(other.chat_template), tokenizer.get_added_vocab()
    tokenizer.add_tokens(
        [
            token
            for token in other.added_tokens_decoder.values()
            if token.content in source and token.content.strip() and token.content not in known
        ]
    )


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
