"""What the responses of OpenAI's completions and chats have in common.

Per-token fields such as `logprobs` are generators, so they are computed a block at a time while the
response is written.
"""

import contextlib
import functools
from collections.abc import AsyncGenerator, Callable
from typing import Any

import fastapi

from rollmesh.data.tokenizer import Tokenizer
from rollmesh.serving.responses import EventStream, respond
from rollmesh.serving.text.detokenizer import ChoiceDelta
from rollmesh.serving.text.generation import Choice, Generation

Fields = dict[str, Any]


@functools.lru_cache(2**18)
def token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    return tokenizer.token_bytes(token)


def name_token(token: int) -> str:
    """Returns a token's text under `return_tokens_as_token_ids`, as vLLM writes it."""
    return f"token_id:{token}"


async def respond_with_choices(
    generation: Generation,
    object_type: str,
    format_choice: Callable[[Choice, ChoiceDelta], Fields],
    first_fields: Fields,
) -> fastapi.Response:
    """`first_fields` go into the response, or into the first chunk of a stream."""
    body = generation.body
    common = {
        "id": generation.id,
        "object": object_type,
        "created": generation.created,
        "model": generation.model,
    }

    def format_whole(choice: Choice, delta: ChoiceDelta) -> Fields:
        ids = {"token_ids": (token.id for token in delta.tokens)} if body.return_token_ids else {}
        finish = delta.finish and choice.finish_reason
        shared = {"index": choice.index, "finish_reason": finish, "logprobs": None, **ids}
        return shared | format_choice(choice, delta)

    async def stream() -> AsyncGenerator[list[Fields], None]:
        options, extra = body.stream_options, first_fields
        async with contextlib.aclosing(generation.deltas()) as batches:
            async for batch in batches:
                chunks = []
                for choice, delta in batch:
                    if options.include_usage:
                        usage = _count(generation) if options.continuous_usage_stats else None
                        extra = extra | {"usage": usage}
                    chunks.append(common | {"choices": [format_whole(choice, delta)]} | extra)
                    extra = {}
                yield chunks
        if options.include_usage:
            yield [common | {"choices": [], "usage": _count(generation)}]

    if body.stream:
        return EventStream(stream())
    choices = list(map(format_whole, generation.choices, await generation.collect()))
    return respond(common | {"choices": choices, "usage": _count(generation)} | first_fields)


def _count(generation: Generation) -> Fields:
    prompt, completion = generation.prompt_tokens, generation.completion_tokens
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
    }
