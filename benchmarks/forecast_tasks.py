"""The rewards, the tool and the agent of the recipes in check_forecast.py."""

import time


def varied(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [float(sum(ids) % 7) for ids in completion_ids]


def slow(completion_ids: list[list[int]], **_: object) -> list[float]:
    time.sleep(0.4)
    return varied(completion_ids)


def rare(completion_ids: list[list[int]], **_: object) -> list[float]:
    """Leaves about two groups in five flat."""
    return [float(sum(ids) % 9 == 0) for ids in completion_ids]


def look(word: str) -> str:
    """Looks a word up.

    Args:
        word: The word.
    """
    time.sleep(0.1)
    return word[::-1]


def agent(prompt: str, base_url: str, api_key: str, model: str) -> float:
    """Asks twice, and waits for a service in between."""
    import openai  # the rewards' processes would take a second longer to start

    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        messages = [{"role": "user", "content": prompt}]
        for _ in range(2):
            answer = client.chat.completions.create(model=model, messages=messages, max_tokens=24)
            text = answer.choices[0].message.content or ""
            time.sleep(0.1)
            messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "On."}]
    return float(len(text) % 7)
