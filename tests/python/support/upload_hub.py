"""A mock Hugging Face hub on loopback that takes uploads."""

import base64
import contextlib
import http.server
import json
import threading
import types

import huggingface_hub

TOKEN = "made-up-token"
_COMMIT = "0" * 40


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name, action = self._read_path()
        repo = self.server.repos[name]
        if action == "tree":
            listed = ({"type": "file", "path": each, "size": 1, "oid": "0"} for each in repo.files)
            return self._send(list(listed))
        files = [{"rfilename": each} for each in repo.files]
        return self._send({"id": name, "sha": _COMMIT, "private": repo.private, "siblings": files})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._send({"error": "Invalid credentials"}, 400)
        if self.path == "/api/validate-yaml":
            return self._send({})
        if self.path == "/api/repos/create":
            return self._create(json.loads(body))
        name, action = self._read_path()
        if action == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return self._send({"files": [each | mode for each in json.loads(body)["files"]]})
        if action == "commit":
            self._commit(self.server.repos[name].files, map(json.loads, body.splitlines()))
        url = f"{self.server.address}/{name}/commit/{_COMMIT}"
        return self._send({"commitUrl": url, "commitOid": _COMMIT})

    def _create(self, request):
        name = f"{request['organization'] or 'me'}/{request['name']}"
        status = 409 if name in self.server.repos else 200
        private = request.get("private") or request.get("visibility") == "private"
        self.server.repos.setdefault(name, types.SimpleNamespace(private=private, files={}))
        self._send({"url": f"{self.server.address}/{name}"}, status)

    def _commit(self, files, operations):
        for each in operations:
            if each["key"] == "file":
                files[each["value"]["path"]] = base64.b64decode(each["value"]["content"])
            elif each["key"] == "deletedFile":
                del files[each["value"]["path"]]

    def _read_path(self):
        owner, name, *rest = self.path.partition("?")[0].removeprefix("/api/models/").split("/")
        return f"{owner}/{name}", next(iter(rest), None)

    def _send(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def open_upload_hub(monkeypatch):
    """Points this process's client at a new hub, whose `repos` have `private` and `files`."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.address, hub.repos = f"http://127.0.0.1:{hub.server_port}", {}
        settings = {"ENDPOINT": hub.address, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
