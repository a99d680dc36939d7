"""Agents that use the tool `add`, written with OpenAI's client."""

import asyncio
import json

import openai

ADD = {
    "name": "add",
    "description": "Adds one.",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]},
}
TOOLS = [{"type": "function", "function": ADD}]


def score(*texts):
    return sum(map(ord, "".join(text or "" for text in texts))) % 11


def reply_to(call):
    return {
        "role": "tool",
        "tool_call_id": call.id,
        "content": str(json.loads(call.function.arguments).get("a", 0) + 1),
    }


def chat(prompt, base_url, api_key, model, keeps_reasoning=True):
    client, messages = openai.OpenAI(base_url=base_url, api_key=api_key), list(prompt)
    for _ in range(2):
        response = client.chat.completions.create(model=model, messages=messages, tools=TOOLS)
        answer = response.choices[0].message
        dropped = set() if keeps_reasoning else {"reasoning_content", "reasoning"}
        messages.append(answer.model_dump(exclude=dropped))
        messages += map(reply_to, answer.tool_calls or ())
        if not answer.tool_calls:
            break
    return score(answer.content, getattr(answer, "reasoning_content", ""))


async def streamed_chat(prompt, base_url, api_key, model):
    client, messages = openai.AsyncOpenAI(base_url=base_url, api_key=api_key), list(prompt)
    for _ in range(2):
        async with client.chat.completions.stream(
            model=model, messages=messages, tools=TOOLS
        ) as stream:
            answer = (await stream.get_final_completion()).choices[0].message
        messages += [answer, *map(reply_to, answer.tool_calls or ())]
        if not answer.tool_calls:
            break
    return score(answer.content, getattr(answer, "reasoning_content", ""))


async def branching(prompt, base_url, api_key, model):
    """Continues one call three times in parallel."""
    create = openai.AsyncOpenAI(base_url=base_url, api_key=api_key).chat.completions.create
    first = (await create(model=model, messages=prompt, tools=TOOLS)).choices[0].message
    messages = [*prompt, first, *map(reply_to, first.tool_calls or ())]
    responses = await asyncio.gather(
        *(create(model=model, messages=messages, tools=TOOLS) for _ in range(3))
    )
    return score(*(each.choices[0].message.content for each in responses))
