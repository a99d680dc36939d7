"""An agent that uses the tool `add`, written with Anthropic's client."""

import anthropic

from client_agents import ADD, score


def run(prompt, base_url, api_key, model):
    client, messages = anthropic.Anthropic(base_url=base_url, api_key=api_key), list(prompt)
    tools = [{"name": "add", "description": "Adds one.", "input_schema": ADD["parameters"]}]
    options = {"model": model, "max_tokens": 1024, "messages": messages, "tools": tools}
    blocks = client.messages.create(**options).content
    replies = [
        {"type": "tool_result", "tool_use_id": each.id, "content": str(each.input["a"] + 1)}
        for each in blocks
        if each.type == "tool_use"
    ]
    if replies:
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": replies}]
        with client.messages.stream(**options) as stream:
            blocks = stream.get_final_message().content
    return score(*(getattr(each, "text", None) or getattr(each, "thinking", "") for each in blocks))
