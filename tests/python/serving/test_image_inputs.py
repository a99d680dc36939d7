"""Chats with images, through the official OpenAI client."""

import contextlib
import http.server
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

import vision
from rollmesh.config.recipe import Settings
from rollmesh.errors import InputError
from rollmesh.serving.openai import image_inputs
from servers import serving
from vision import draw, say

QUESTION = "what is in this picture and why"


class Host(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        self.send_response(302 if self.path == "/moved" else 200)
        self.send_header("Location", "/a.png")
        self.end_headers()
        with contextlib.suppress(OSError):
            while self.path in ("/slow", "/endless"):
                self.wfile.write(b"0" * (1 if self.path == "/slow" else 2**16))
                time.sleep(0.01)
            self.wfile.write(vision.to_bytes(draw(0)))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def host():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.paths, server.name = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return vision.Seeing("qwen3_vl", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(seeing):
    flags = ["--stages=prefill=1:tp=2:pp=2,decode=1", "--max-images=2", "--max-pixels=10000"]
    with serving(seeing.folder, *flags) as started:
        yield started


def chat(server, messages):
    return server.client.chat.completions.create(
        model="m",
        messages=vision.with_urls(messages),
        max_tokens=8,
        seed=1,
        logprobs=True,
        extra_body={"return_token_ids": True, "ignore_eos": True},
    )


def ask_about(server, url):
    part = {"type": "image_url", "image_url": {"url": url}}
    return chat(server, [{"role": "user", "content": [part]}])


def assert_matches(seeing, messages, answer):
    inputs, (choice,) = seeing.encode(messages), answer.choices
    assert answer.usage.prompt_tokens == inputs["input_ids"].numel()
    ours = torch.tensor([each.logprob for each in choice.logprobs.content])
    torch.testing.assert_close(ours, seeing.log_probs(inputs, choice.token_ids), rtol=0, atol=1e-4)


def test_answers_match_transformers_and_the_prefix_cache_tells_images_apart(seeing, server):
    for seed, is_cached in ((0, False), (1, False), (0, True)):
        messages = [say("user", draw(seed), QUESTION)]
        answer = chat(server, messages)
        assert_matches(seeing, messages, answer)
        assert (answer.usage.prompt_tokens_details.cached_tokens > 0) == is_cached
    chats = [[say("user", draw(n, (16, 8 * n)), "and", draw(0), QUESTION)] for n in range(2, 7)]
    chats.append([say("user", QUESTION)])
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda messages: chat(server, messages), chats))
    for messages, answer in zip(chats, answers, strict=True):
        assert_matches(seeing, messages, answer)
    server.await_rest()  # No worker keeps features.


def test_a_server_refuses_what_its_options_do_not_allow(server, host, tmp_path):
    draw(0).save(tmp_path / "a.png")
    for url, message in (
        (f"http://{host.name}/a.png", "--image-host does not name"),
        (str(tmp_path / "a.png"), "opens no files"),
        (f"file://{tmp_path}/a.png", "opens no files"),
        (vision.to_url(draw(0, (101, 100))), "--max-pixels"),
        (vision.to_url(draw(0))[:202], "is damaged"),
        ("", "holds no image"),
    ):
        with pytest.raises(openai.BadRequestError, match=message):
            ask_about(server, url)
    assert not host.paths
    with pytest.raises(openai.BadRequestError, match="--max-images"):
        chat(server, [say("user", *[draw(0)] * 3)])


def test_hosts_and_a_folder_can_be_allowed(host, tmp_path, monkeypatch):
    monkeypatch.setattr(image_inputs, "_FETCH_SECONDS", 2)
    (folder := tmp_path / "public").mkdir()
    for path in (folder / "a.png", tmp_path / "private.png"):
        draw(0).save(path)
    (folder / "link.png").symlink_to(tmp_path / "private.png")
    options = types.SimpleNamespace(
        settings=Settings(model="m", images={"max_mib": 0.2}),
        image_host=[host.name],
        image_folder=folder,
    )

    def read(url):
        return image_inputs.RequestImageReader(options).read(url)

    assert read(f"http://{host.name}/a.png") == read("a.png") == read(f"file://{folder}/a.png")
    for url, message in (
        ("../private.png", "not inside"),
        ("link.png", "not inside"),
        (f"http://localhost:{host.server_port}/a.png", "does not name"),
        (f"http://{host.name}/moved", "status 302"),
        (f"http://{host.name}/endless", "takes over 0.2 MiB"),
        (f"http://{host.name}/slow", "took over 2 s"),
    ):
        with pytest.raises(InputError, match=message):
            read(url)
    host.paths.clear()
