"""A mock Hugging Face model hub on loopback, which has commits and can inject faults."""

import contextlib
import hashlib
import http.server
import threading
import time
import types

import huggingface_hub

from rollmesh.system import files

NAME = "team/model"


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {}
        self.main = None
        # Maps a file's name to the faults of its next requests: a status, "drop" or "silence".
        self.faults = {}

    def push(self, folder):
        content = {name: (folder / name).read_bytes() for name in files.list_files(folder)}
        self.main = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[self.main] = content
        return self.main


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        revision, _, name = self.path.partition("/resolve/")[2].partition("/")
        commit = self.server.main if revision == "main" else revision
        fault = next(self.server.faults.get(name, iter(())), None)
        if fault in ("drop", "silence"):
            time.sleep(0.3 if fault == "silence" else 0)
            return
        content = None if fault else self.server.commits.get(commit, {}).get(name)
        self.send_response(fault or (404 if content is None else 200))
        if commit not in self.server.commits:
            self.send_header("X-Error-Code", "RevisionNotFound")
        elif not fault:
            self.send_header("X-Repo-Commit", commit)
            if content is None:
                self.send_header("X-Error-Code", "EntryNotFound")
            else:
                self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content or b"")

    def do_GET(self):
        self.do_HEAD()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def open_hub(monkeypatch, cache):
    """Starts a hub and points this process's client at it, with an empty cache and fast retries."""
    with Hub() as hub:
        address = f"http://127.0.0.1:{hub.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 0.2,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        hasty = types.SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
        monkeypatch.setattr("huggingface_hub.utils._http.time", hasty)
        monkeypatch.setattr("rollmesh.models.model_files._RETRY_SECONDS", 1)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
