"""Datasets from a hub, which the test serves on loopback."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

from data_files import GUESSED_WRONGLY


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the part of the hub's API that `datasets` needs to read one repository."""

    COMMIT = "a" * 40
    FILES = (("train.csv", GUESSED_WRONGLY), ("test.csv", "prompt,answer\nd,1\n"))

    def do_GET(self):
        path, files = self.path.partition("?")[0], dict(self.FILES)
        entries = [
            {"type": "file", "path": name, "size": len(content), "oid": self.COMMIT}
            for name, content in self.FILES
        ]
        if "/resolve/" in path:
            body = files.get(path.rpartition("/")[2])
        elif "/tree/" in path:
            body = json.dumps(entries) if path.endswith(self.COMMIT) else None
        elif "/paths-info/" in path:
            asked = self.rfile.read(int(self.headers["Content-Length"])).decode()
            body = json.dumps([entry for entry in entries if entry["path"] in asked])
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "org/sums", "sha": self.COMMIT, "siblings": siblings})
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", self.COMMIT)
        self.send_header("ETag", f'"{hashlib.sha1(path.encode()).hexdigest()}"')
        self.send_header("Content-Length", str(len(body or "")))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write((body or "").encode())

    do_HEAD = do_POST = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


READ_FROM_HUB = """
import datasets, huggingface_hub
from rollmesh.data.sources.reader import open_sources
from rollmesh.config.data import DataConfig

datasets.config.USE_PARQUET_EXPORT = False  # The export is on a server that is not mocked.
for is_offline in (False, True):
    datasets.config.HF_HUB_OFFLINE = huggingface_hub.constants.HF_HUB_OFFLINE = is_offline
    config = DataConfig(train="org/sums")
    for source in open_sources(["org/sums"], config, "train", ["prompt"]):
        print(source.name, [row["answer"] for _, row in source.rows])
"""


def test_a_table_on_the_hub_keeps_its_cells_online_and_offline(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", READ_FROM_HUB]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        server.shutdown()
    assert result.stdout == "org/sums/train.csv ['007', '1e3', 'NA']\n" * 2, result.stderr
