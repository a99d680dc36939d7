"""Writes agents that ask for completions over plain HTTP, which is quick to import."""

SOURCE = """
import json, urllib.error, urllib.request

def run(prompt, base_url, api_key, model):
    def complete(text, **options):
        return post("completions", prompt=text, **options)

    def post(route, **fields):
        body = json.dumps({{"model": model, **fields}}).encode()
        headers = {{"Authorization": f"Bearer {{api_key}}", "Content-Type": "application/json"}}
        request = urllib.request.Request(f"{{base_url}}/{{route}}", body, headers)
        try:
            response = json.load(urllib.request.urlopen(request))
        except urllib.error.HTTPError as error:
            return json.load(error)["error"] | {{"status": error.code}}
        return response["choices"][0] | {{"id": response["id"], "usage": response["usage"]}}

    def score(answer):
        return sum(map(ord, answer["text"])) % 7

{body}
"""


def write_agent(body):
    """Returns `run`'s source. Its indented `body` may call `complete`, `post` and `score`."""
    return SOURCE.format(body=body)
