"""Chats with images, through the official OpenAI client."""

import contextlib
import copy
import http.server
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import openai
import peft
import PIL.Image
import pytest
import torch

import vision
from rollmesh.config.recipe import Settings
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.errors import InputError
from rollmesh.models.pretrained import Pretrained
from rollmesh.serving.text import image_inputs
from rollmesh.serving.text.protocol import ChatCompletionRequest
from rollmesh.serving.text.request_builder import RequestBuilder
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
def coarse(seeing, tmp_path_factory):
    """An adapter that changes no weight, and whose processor scales images down further."""
    other = copy.deepcopy(seeing)
    other.folder = tmp_path_factory.mktemp("adapter")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"])
    peft.get_peft_model(copy.deepcopy(seeing.model), config).save_pretrained(other.folder)
    other.processor.image_processor.size.longest_edge = 256
    other.processor.image_processor.save_pretrained(other.folder)
    return other


@pytest.fixture(scope="module")
def server(seeing, coarse):
    flags = ["--stages=prefill=1:tp=2:pp=2,decode=1", "--max-images=2", "--max-pixels=10000"]
    flags += ["--reserved-pixels=1024", f"--lora=coarse={coarse.folder}"]
    with serving(seeing.folder, *flags) as started:
        yield started


def chat(server, messages, model="m"):
    return server.client.chat.completions.create(
        model=model,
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


def test_responses_and_messages_take_images_as_a_chat_does(server):
    url, settings = vision.to_url(draw(0)), {"temperature": 0}
    header, data = url.split(";base64,")
    source = {"type": "base64", "media_type": header.removeprefix("data:"), "data": data}

    def ask(route, key, part, **limit):
        body = settings | limit | {key: [{"role": "user", "content": [part]}]}
        return server.http.post(f"/v1/{route}", json=body).raise_for_status().json()

    part = {"type": "image_url", "image_url": {"url": url}}
    expected = ask("chat/completions", "messages", part, max_tokens=8)
    part = {"type": "input_image", "image_url": url, "detail": "auto"}
    response = ask("responses", "input", part, max_output_tokens=8)
    message = ask("messages", "messages", {"type": "image", "source": source}, max_tokens=8)
    text = expected["choices"][0]["message"]["content"]
    assert response["output"][0]["content"][0]["text"] == message["content"][0]["text"] == text
    assert response["usage"]["input_tokens"] == expected["usage"]["prompt_tokens"]


def test_an_adapter_has_its_own_processor_settings(seeing, coarse, server):
    messages = [say("user", draw(0, (32, 32)), QUESTION)]
    own, base = chat(server, messages, "coarse"), chat(server, messages)
    assert own.usage.prompt_tokens == base.usage.prompt_tokens - 12
    assert_matches(coarse, messages, own)
    assert_matches(seeing, messages, base)


def test_an_image_is_scaled_down_to_the_reserved_size(seeing, server):
    photo = draw(0, (96, 96))
    scaled = photo.resize((32, 32), PIL.Image.Resampling.BICUBIC)
    answer = chat(server, [say("user", photo, QUESTION)])
    assert_matches(seeing, [say("user", scaled, QUESTION)], answer)


def test_a_request_that_is_too_long_is_refused_from_its_images_headers(seeing):
    options = types.SimpleNamespace(
        settings=Settings(model="m"), max_images=32, return_tokens_as_token_ids=False
    )
    builder = RequestBuilder(Tokenizer(Pretrained(str(seeing.folder))), 40, ["m"], options)
    damaged = {"type": "image_url", "image_url": {"url": vision.to_url(draw(0, (32, 32)))[:202]}}
    never_read = {"type": "image_url", "image_url": {"url": "data:,"}}
    for parts, message in (
        ([damaged] * 3 + [never_read], "images have at least 48 tokens"),
        ([damaged, {"type": "text", "text": QUESTION}], "prompt has at least"),
    ):
        body = ChatCompletionRequest(messages=[{"role": "user", "content": parts}])
        with pytest.raises(InputError, match=message) as refusal:
            builder.for_chat(body)
        assert refusal.value.code == "context_length_exceeded"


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
