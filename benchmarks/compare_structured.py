"""Samples under five JSON schemas, validates each answer, and times it against free sampling."""

import argparse
import asyncio
import collections
import json
import sys
import time

import jsonschema
import openai

from server_process import started
from workload import MODEL

CONCURRENT = 100
MAX_TOKENS = 64
TIMED_EVERY = 3  # every third batch is sampled again, freely and to the same lengths


def describe_object(**properties: dict) -> dict:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


SCHEMAS = {
    "a person, with a name and an age": describe_object(
        name={"type": "string"}, age={"type": "integer", "minimum": 0, "maximum": 120}
    ),
    "a verdict, with a label and a score": describe_object(
        label={"enum": ["positive", "negative", "neutral"]},
        score={"type": "number", "minimum": 0, "maximum": 1},
    ),
    "a list of two to four short tags": {
        "type": "array",
        "items": {"type": "string", "maxLength": 12},
        "minItems": 2,
        "maxItems": 4,
    },
    "a booking, with a code and a date": describe_object(
        code={"type": "string", "pattern": "^[A-Z]{2}[0-9]{2}$"},
        date={"type": "string", "format": "date"},
    ),
    "a chain of nested nodes": describe_object(
        id={"type": "integer", "minimum": 0, "maximum": 99},
        next={"anyOf": [{"type": "null"}, {"$ref": "#"}]},
    ),
}


async def sample(client: openai.AsyncOpenAI, subject: str, requests: list[dict]) -> tuple:
    """Returns the responses to requests that are sent together, and the seconds that they took."""
    messages = [{"role": "user", "content": f"Write JSON for {subject}."}]
    start = time.perf_counter()
    responses = await asyncio.gather(
        *(client.chat.completions.create(model=MODEL, messages=messages, **r) for r in requests)
    )
    return responses, time.perf_counter() - start


def judge(choice: openai.types.chat.chat_completion.Choice, schema: dict) -> str:
    if choice.finish_reason == "length":
        return "cut off"
    try:
        jsonschema.validate(json.loads(choice.message.content), schema)
    except (ValueError, jsonschema.ValidationError):
        print("invalid:", choice.message.content, file=sys.stderr)
        return "invalid"
    return "valid"


async def measure(client: openai.AsyncOpenAI, subject: str, schema: dict, samples: int) -> str:
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    options = {"response_format": wanted, "max_tokens": MAX_TOKENS, "temperature": 1}
    await sample(client, subject, [options])  # compiles the schema, and caches the prompt
    totals: collections.Counter = collections.Counter()
    for batch, first in enumerate(range(0, samples, CONCURRENT)):
        seeds = range(first, min(first + CONCURRENT, samples))
        responses, seconds = await sample(client, subject, [options | {"seed": s} for s in seeds])
        totals.update(judge(each.choices[0], schema) for each in responses)
        if batch % TIMED_EVERY == 1:
            lengths = [each.usage.completion_tokens for each in responses]
            free = {"temperature": 1, "extra_body": {"ignore_eos": True}}
            _, plain = await sample(client, subject, [free | {"max_tokens": n} for n in lengths])
            totals.update(tokens=sum(lengths), structured=seconds, free=plain)
    counts = (str(totals[key]) for key in ("valid", "cut off", "invalid"))
    times = (f"{1000 * totals[key] / totals['tokens']:.2f}" for key in ("structured", "free"))
    ratio = totals["structured"] / totals["free"]
    return f"| {subject} | {' | '.join([*counts, *times])} | {ratio:.2f}x |"


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1000, help="for each schema, over 100")
    samples = parser.parse_args().samples

    with started(sys.executable, "-m", "rollmesh", "serve", MODEL, "--dtype", "float32") as url:
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused") as client:
            print("| Schema | Valid | Cut off | Invalid | ms a token | Free | Ratio |")
            print("|---" * 7 + "|")
            for subject, schema in SCHEMAS.items():
                print(await measure(client, subject, schema, samples), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
