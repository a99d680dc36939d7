"""Tokenizes given completions and builds their loss masks, for SFT, DPO and reward models.

The context of a trained turn is exactly the ids that sampling would get as its prompt. Its target
decodes to the turn's whole text, followed by an EOS token. A row for which either cannot hold is
rejected.
"""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from rollmesh._engine import core
from rollmesh.data.chat.assistant_turns import normalize_text, render_turn
from rollmesh.data.chat.messages import ROLES, Chat, Message, is_trained
from rollmesh.data.chat.template import common_prefix_length, find_hidden_tool
from rollmesh.data.images.tokens import ImageSpan, to_engine
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError

# This many final characters of a truncated text are not compared, since truncation may split one.
_TRUNCATION_SLACK = 4


class MaskedSequence(NamedTuple):
    """A sequence's token ids. `mask` is true for the tokens that are in the loss."""

    ids: list[int]
    mask: list[bool]

    @property
    def prompt_tokens(self) -> int:
        return self.mask.index(True) if True in self.mask else len(self.mask)

    def cut(self, limit: int) -> "MaskedSequence":
        return MaskedSequence(self.ids[:limit], self.mask[:limit])


def mask_from(ids: list[int], start: int) -> MaskedSequence:
    """Puts `ids[start:]` in the loss, but never the token at index 0, which nothing predicts."""
    return MaskedSequence(ids, [index >= max(1, start) for index in range(len(ids))])


def mask_after_shared_prefix(sequences: Sequence[list[int]]) -> list[MaskedSequence]:
    """Treats the ids that all sequences begin with as the prompt. Each keeps an id after it."""
    start = common_prefix_length([ids[:-1] for ids in sequences])
    return [mask_from(ids, start) for ids in sequences]


def mask_every_token(
    sequences: Sequence[MaskedSequence], image_token: int | None
) -> list[MaskedSequence]:
    """Adds the prompts of one row's sequences to the loss, except for the tokens of images.

    A prefix that a sequence shares with the one before it counts only there.
    """
    masked, previous = [], list[int]()
    for each in sequences:
        start = min(common_prefix_length([previous, each.ids]), each.prompt_tokens)
        mask = [at >= max(1, start) and token != image_token for at, token in enumerate(each.ids)]
        masked.append(MaskedSequence(each.ids, mask))
        previous = each.ids
    return masked


def encode_text(tokenizer: Tokenizer, text: str, limit: int) -> MaskedSequence:
    (ids,) = tokenizer.encode([text], limit=limit)
    _require_round_trip(tokenizer, text, ids, limit, may_add_bos=True)
    return mask_from(_with_end(tokenizer, ids), 1)


def encode_completion(tokenizer: Tokenizer, prompt: str, answer: str, limit: int) -> MaskedSequence:
    (context,) = tokenizer.encode([prompt], limit=limit)
    target = tokenizer.encode_continuation(answer, limit)
    _require_round_trip(tokenizer, answer, target, limit)
    return mask_from(context + _with_end(tokenizer, target), len(context))


def encode_turns(
    tokenizer: Tokenizer, chat: Chat, first: int, limit: int, *, continues: bool = False
) -> list[MaskedSequence]:
    """Tokenizes a chat, with the assistant turns from message `first` on in the loss.

    Turns share one sequence until the template rewrites an earlier turn, which starts a new
    sequence. Turns that begin after `limit` tokens may be left out. With `continues`, message
    `first` completes an assistant turn that the message before it has begun.
    """
    messages, template = chat.messages, tokenizer.template
    if not any(message["role"] == "assistant" for message in messages[max(1, first) :]):
        raise InputError(
            "it has no reply of the assistant's to train on. Add one, or remove the row."
        )
    for message in messages:
        if (role := message["role"]) not in ROLES and not re.search(
            rf"""['"]{re.escape(role)}['"]""", template.source
        ):
            raise InputError(
                f"a message has the role `{role}`, so it is unclear whether to train on it. Use "
                f"one of {', '.join(ROLES)}."
            )
    sequences: list[MaskedSequence] = []
    shown = 0  # how many leading messages `render_prompt` has already checked for being dropped
    for index in range(max(1, first), len(messages)):
        if not is_trained(messages[index]):
            continue
        history = chat.with_messages(messages[:index])
        has_begun = continues and index == first and messages[index - 1]["role"] == "assistant"
        prompt_text = template.render_prompt(history, continues=has_begun, shown=shown)
        if not sequences:
            require_tools(chat, prompt_text)
        try:
            turn = _encode_turn(tokenizer, history, prompt_text, messages[index], has_begun, limit)
        except InputError as error:
            raise InputError(f"message {index + 1}: {error}") from None
        if sequences and turn.ids[: len(sequences[-1].ids)] == sequences[-1].ids:
            earlier = sequences.pop().mask
            turn.mask[: len(earlier)] = earlier
        sequences.append(turn)
        shown = index
        if len(turn.ids) > limit and not any(turn.mask[:limit]):
            break
    return sequences


def require_tools(chat: Chat, text: str) -> None:
    """Raises unless the rendered `text` mentions each of the chat's tools."""
    if name := find_hidden_tool(chat.tools, text):
        raise InputError(
            f"the chat template does not show the tool `{name}`. Describe the tools in a system "
            "message, such as `data.system`, or name another template in `chat_template`."
        )


def encode_for_classifier(tokenizer: Tokenizer, exchange: str | Chat, limit: int) -> list[int]:
    """Tokenizes a prompt with its completion, as transformers' reward models expect.

    A chat is rendered with no generation prompt, and plain text gets an EOS token.
    """
    if isinstance(exchange, str):
        return _with_end(tokenizer, tokenizer.encode([exchange], limit=limit)[0])
    text = tokenizer.template.render(exchange, "closed")
    return tokenizer.encode([text], is_chat=True, limit=limit)[0]


def _encode_turn(
    tokenizer: Tokenizer,
    history: Chat,
    prompt_text: str,
    turn: Message,
    has_begun: bool,
    limit: int,
) -> MaskedSequence:
    (context,) = tokenizer.encode([prompt_text], is_chat=True, limit=limit)
    if not context:
        raise InputError("the chat template writes nothing before it. Add a user's message.")
    if len(context) >= limit:
        return mask_from([*context, 0], len(context))  # truncation will remove this dummy target
    for ending in tokenizer.turn_ends:  # some data sets include the EOS token in the content
        if turn["content"].rstrip().endswith(ending):
            turn = turn | {"content": turn["content"].rstrip().removesuffix(ending)}
    if has_begun:
        turn_text = _finish_turn(history.messages[-1], prompt_text, turn)
    else:
        turn_text = render_turn(tokenizer.template, history, prompt_text, turn)
    pieces, end = _split_at_ends(tokenizer, turn, turn_text)
    if len(pieces) == 1:
        # Prefer to tokenize context and turn together, since later turns will see those ids.
        (whole,) = tokenizer.encode([prompt_text + pieces[0]], is_chat=True, limit=limit)
        target = whole[len(context) :]
        if whole[: len(context)] != context:
            target = tokenizer.encode_continuation(pieces[0], limit)
    else:
        # Encode EOS tokens inside the turn as ordinary text, or they would teach the model to stop.
        target = []
        for number, piece in enumerate(pieces):
            is_token = number % 2 == 1
            target += (
                tokenizer.encode_as_ordinary(piece)
                if is_token
                else tokenizer.encode_continuation(piece, limit)
            )
    _require_round_trip(tokenizer, "".join(pieces), target, limit - len(context))
    return mask_from([*context, *target, end], len(context))


def _finish_turn(begun: Message, prompt_text: str, turn: Message) -> str:
    if turn.keys() & {"tool_calls", "reasoning_content"}:
        raise InputError(
            "it goes on from a turn that the prompt has begun, so it can only be text. Move that "
            "beginning into it."
        )
    # The template may have trimmed trailing whitespace from the begun turn. If so, put it back.
    space: str = begun["content"][len(begun["content"].rstrip()) :]
    return ("" if prompt_text.endswith(space) else space) + str(turn["content"])


def _split_at_ends(tokenizer: Tokenizer, turn: Message, turn_text: str) -> tuple[list[str], int]:
    """Returns a turn's text up to its closing EOS token, in pieces, and that token's id.

    If the message itself contains EOS tokens, they are the pieces at odd indices.
    """
    ends = tokenizer.turn_ends
    pattern = re.compile(
        f"({'|'.join(map(re.escape, sorted(ends, key=len, reverse=True))) or '(?!)'})"
    )
    # `own` counts the EOS tokens in the message itself. Splitting puts text at even indices and EOS
    # tokens at odd ones, so the template's closing token, if any, is at index 2 * own + 1.
    own = len(pattern.findall(json.dumps(turn, ensure_ascii=False, default=str)))
    pieces = pattern.split(turn_text)
    if len(pieces) > 2 * own + 1:
        return pieces[: 2 * own + 1], ends[pieces[2 * own + 1]]
    # The template closes the turn without an EOS token, so replace its closing text with one.
    pieces[-1] = pieces[-1].removesuffix(tokenizer.template.footer)
    return pieces, _require_end(tokenizer.turn_end)


def _with_end(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    if ids and ids[-1] in tokenizer.end_ids:
        return ids
    return [*ids, _require_end(tokenizer.text_end)]


def _require_end(token: int | None) -> int:
    if token is None:
        raise InputError("the model has no end token, so it would never stop. Set `eos_token`.")
    return token


def _require_round_trip(
    tokenizer: Tokenizer, text: str, ids: list[int], limit: int, *, may_add_bos: bool = False
) -> None:
    """Raises unless `ids` decode to `text`. Only the first `limit` tokens are compared."""
    is_truncated = len(ids) > limit
    decoded = tokenizer.decode(ids[:limit], with_special=True)
    if decoded == text:
        return
    wanted, found = normalize_text(text), normalize_text(decoded)
    if may_add_bos and ids and (bos := tokenizer.special_tokens.get(ids[0])):
        wanted, found = wanted.replace(bos, ""), found.replace(bos, "")
    if wanted.startswith(found[:-_TRUNCATION_SLACK]) if is_truncated else wanted == found:
        return
    at = common_prefix_length([wanted, found])
    raise InputError(
        f"the tokenizer cannot spell {wanted[at : at + 20]!r}, so other text would be trained on. "
        "Change it, or remove the row."
    )


def mask_for_scalar_head(ids: list[int]) -> MaskedSequence:
    """Masks a sequence so that only the scalar head's output at its last token is used.

    The engine attributes the output at one position to the next token. So a dummy token is
    appended, which is scored but never fed to the model.
    """
    return mask_from([*ids, 0], len(ids))


def make_group(
    row: int, sequences: Sequence[MaskedSequence], images: Sequence[ImageSpan] = ()
) -> core.Group:
    """Groups sequences. Their prompt is the prefix that they share before any trained token."""
    size = min(
        common_prefix_length([each.ids for each in sequences]),
        *(each.prompt_tokens for each in sequences),
    )
    if size == 0:
        raise InputError("the answers share no prompt. Add one.")
    samples = [core.Sample(ids[size:], mask[size:]) for ids, mask in sequences]
    return core.Group(core.Prompt(row, sequences[0].ids[:size], to_engine(images)), samples)
