"""One task with a tool, as built-in `tools` take it and as agents play it."""

import json
import random

import openai
from openai.types.chat import ChatCompletionMessage

MAX_TURNS = 2
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "multiply",
            "description": "Multiplies two whole numbers.",
            "parameters": {
                "type": "object",
                "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
            },
        },
    }
]


def multiply(a: int, b: int) -> int:
    """Multiplies two whole numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a * b


def make_row(rng: random.Random) -> dict[str, object]:
    """Returns a prompt, with a demonstration as its `completion`."""
    a, b = rng.randrange(100, 1000), rng.randrange(11, 100)
    call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
    return {
        "prompt": [{"role": "user", "content": f"What is {a} times {b}?"}],
        "completion": [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": str(a * b)},
            {"role": "assistant", "content": f"It is {a * b}."},
        ],
    }


def list_replies(turn: ChatCompletionMessage) -> list[dict[str, str]]:
    replies = []
    for call in turn.tool_calls or ():
        try:
            result = str(multiply(**json.loads(call.function.arguments)))
        except TypeError as error:
            result = f"error: {error}"
        replies.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return replies


def plain_agent(prompt: list, base_url: str, api_key: str, model: str) -> None:
    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(MAX_TURNS):
            response = client.chat.completions.create(model=model, messages=prompt, tools=TOOLS)
            turn = response.choices[0].message
            prompt = [*prompt, turn, *list_replies(turn)]
            if not turn.tool_calls:
                break


async def async_agent(prompt: list, base_url: str, api_key: str, model: str) -> None:
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        create = client.chat.completions.create
        for _ in range(MAX_TURNS):
            turn = (await create(model=model, messages=prompt, tools=TOOLS)).choices[0].message
            prompt = [*prompt, turn, *list_replies(turn)]
            if not turn.tool_calls:
                break
