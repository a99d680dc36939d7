"""What the text routes need to know of a request's sender: a server's client, or an episode."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

from rollmesh.serving.engine_client import EngineClient
from rollmesh.serving.errors import check_model
from rollmesh.serving.text.generation import Generation
from rollmesh.serving.text.protocol import SamplingRequest
from rollmesh.serving.text.request_builder import RequestBuilder
from rollmesh.serving.text.response_store import ResponseStore


@dataclasses.dataclass(eq=False)
class Session:
    engine_client: EngineClient
    builders: Mapping[str, RequestBuilder]  # by model name, and the first is the default
    responses: ResponseStore
    identity: object = None  # JSON values that tell clients apart

    def find_builder(self, body: SamplingRequest) -> RequestBuilder:
        names = list(self.builders)
        check_model(body.model, names)
        return self.builders[body.model or names[0]]

    def route(self, body: SamplingRequest) -> dict[str, Any]:
        """Returns the keys of an engine request that depend on its sender.

        A hit in the prefix cache shows in a response's usage and latency. If clients shared the
        cache, one client could test guesses of another's prompt.
        """
        owner = [
            self.identity,
            body.cache_salt,
            body.prompt_cache_key,
            body.safety_identifier,
            body.user,
        ]
        digest = hashlib.sha256(ascii(owner).encode()).digest()
        return {"cache_scope": int.from_bytes(digest[:8], signed=True)}

    def running(self, generation: Generation) -> contextlib.AbstractContextManager[None]:
        """Encloses a generation's time on the engine. Its last tokens are sent afterwards."""
        return contextlib.nullcontext()
