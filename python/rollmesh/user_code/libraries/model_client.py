"""The client with which the built-in agents call their episode's endpoint."""

import openai

# The codes of the errors that end an episode at one of the recipe's limits, through no fault.
LIMIT_CODES = ("context_length_exceeded", "max_calls_exceeded")


def open_client(base_url: str, api_key: str) -> openai.AsyncOpenAI:
    # The endpoint has no TLS, and loading the root certificates would slow every episode down.
    http_client = openai.DefaultAsyncHttpxClient(verify=False)
    return openai.AsyncOpenAI(
        base_url=base_url, api_key=api_key, timeout=None, http_client=http_client
    )
