"""Reads the images of a chat request. Only the server's options let one name a URL or a file."""

import contextlib
import dataclasses
import http.client
import socket
import threading
import time
import urllib.parse
from collections.abc import Callable
from pathlib import Path

from rollmesh.data.images.reader import Image, ImageReader
from rollmesh.errors import InputError, first_line
from rollmesh.serving.options import ServerOptions
from rollmesh.system import image_files

_FETCH_SECONDS = 10  # for all the images of a request together
_CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
_DATA_URL = "Send it as a data URL"


class RequestImageReader(ImageReader):
    """Reads the images of one request.

    `read` looks only at a file's header, so that a request which is too long is refused before
    anything is decoded. Each image must then go through `check`.
    """

    size_limit, pixel_limit = "the server's --max-body-mib", "the server's --max-pixels"
    count_limit = "the server's --max-images"

    def __init__(self, options: ServerOptions) -> None:
        super().__init__(options.settings.images)
        self._options = options
        self._deadline = time.monotonic() + _FETCH_SECONDS
        self._total_bytes = 0
        self._checked: dict[str, Image] = {}  # by digest

    def check(self, image: Image) -> Image:
        """Decodes an image that `read` has returned, and returns it with its true size."""
        if image.digest not in self._checked:
            try:
                size = super()._measure(image.read())
            except InputError as error:
                raise InputError(f"image {len(self._checked) + 1} {error}.") from None
            self._checked[image.digest] = dataclasses.replace(image, size=size)
        return self._checked[image.digest]

    def locate(self, name: str) -> Path:
        if not self._options.image_folder:
            raise InputError(f"is no data URL, and this server opens no files. {_DATA_URL}")
        folder = self._options.image_folder.resolve()
        with contextlib.suppress(OSError, RuntimeError, ValueError):
            if (path := (folder / name).resolve()).is_relative_to(folder):
                return path
        raise InputError(f"is not inside the server's --image-folder. {_DATA_URL}")

    def fetch(self, url: str) -> bytes:
        try:
            parts = urllib.parse.urlsplit(url)
            if parts.netloc.lower() not in map(str.lower, self._options.image_host):
                raise InputError(
                    f"is on a host that the server's --image-host does not name. {_DATA_URL}"
                )
            return self._download(parts)
        except (OSError, ValueError, http.client.HTTPException) as error:
            is_late = time.monotonic() >= self._deadline
            reason = f"it took over {_FETCH_SECONDS} s" if is_late else first_line(error)
            raise InputError(f"could not be fetched ({reason}). {_DATA_URL}") from None

    def _measure(self, content: bytes) -> tuple[int, int]:
        return image_files.read_header_size(content, self._settings.max_pixels)

    def _remember(self, content: bytes, path: Path | None, digest: str) -> Callable[[], bytes]:
        # Files and URLs must not let a request hold more than its body could.
        self._total_bytes += len(content)
        self.check_size(self._total_bytes)
        return super()._remember(content, path, digest)

    def _download(self, url: urllib.parse.SplitResult) -> bytes:
        """Follows no redirect, since that could lead to a host that is not allowed."""
        timeout = max(0.001, self._deadline - time.monotonic())
        with contextlib.closing(
            _CONNECTIONS[url.scheme](url.netloc, timeout=timeout)
        ) as connection:
            connection.connect()
            # A socket's timeout starts again with every byte that arrives.
            timer = threading.Timer(self._deadline - time.monotonic(), _hang_up, [connection.sock])
            timer.start()
            try:
                connection.request("GET", url._replace(scheme="", netloc="", fragment="").geturl())
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise OSError(f"the host answered with status {response.status}")
                    self.check_size(response.length or 0)
                    content: bytes = response.read(self.max_bytes + 1)
            finally:
                timer.cancel()
        if time.monotonic() >= self._deadline:
            raise TimeoutError
        return content


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
