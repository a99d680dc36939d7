"""An agent that gives every answer of the model the same reply, for a fixed number of turns."""

import openai


async def chat(
    prompt: list, turns: int, reply: str, base_url: str, api_key: str, model: str
) -> None:
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(turns):
            response = await client.chat.completions.create(model=model, messages=prompt)
            answer = {"role": "assistant", "content": response.choices[0].message.content}
            prompt = [*prompt, answer, {"role": "user", "content": reply}]
