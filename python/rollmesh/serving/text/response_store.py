"""Keeps conversations in memory, so that `previous_response_id` can continue them."""

import threading
from collections import OrderedDict

from rollmesh.data.chat.messages import Messages
from rollmesh.serving.errors import ApiError

_MAX_CHARACTERS = 2**26
_LEAST_CHARACTERS = 1024  # what an entry counts as, for the objects that hold it


class ResponseStore:
    """The least recently used conversations are forgotten at the limit. It is thread-safe."""

    def __init__(self) -> None:
        self._entries = OrderedDict[tuple[str, str], tuple[Messages, int]]()
        self._characters = 0
        self._lock = threading.Lock()

    def add(self, owner: object, response: str, messages: Messages) -> None:
        size = _LEAST_CHARACTERS + len(str(messages))
        with self._lock:
            self._entries[ascii(owner), response] = messages, size
            self._characters += size
            while self._characters > _MAX_CHARACTERS:
                self._characters -= self._entries.popitem(last=False)[1][1]

    def find(self, owner: object, response: str) -> Messages:
        with self._lock:
            if (key := (ascii(owner), response)) not in self._entries:
                raise ApiError(
                    400,
                    f"there is no response `{response[:200]}`. Send the whole conversation.",
                    param="previous_response_id",
                    code="previous_response_not_found",
                )
            self._entries.move_to_end(key)
            return self._entries[key][0]
