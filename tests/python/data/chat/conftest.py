"""Models that have the real chat templates which TRL ships, and small tokenizers."""

import functools
import importlib.util
import re
from pathlib import Path

import pytest

import chats
from rollmesh.data.chat.turn_parser import TurnParser

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
FAMILIES = [
    "qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder", "nemotron_3_nano", "llama3_1",
    "mistral_7b_v0_3", "mistral_medium_3_5", "gemma4", "gemma4_v10", "glm4moe", "glm4_7", "gptoss",
]  # fmt: skip
MARKERS = [
    "<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>",
    "</arg_value>", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|tool_call>", "<tool_call|>",
    '<|"|>', "<|channel>", "<channel|>", "<|channel|>", "<|message|>", "<|start|>", "<|end|>",
    "<|constrain|>",
]  # fmt: skip
TURN_END = re.compile(r"(<\|(im_end|eot_id|return|call)\|>|</s>|<turn\|>|<\|tool_response>)\n?\Z")


class Family:
    def __init__(self, folder, name, has_special_markers):
        self.name = name
        source = (TEMPLATES / f"{name}.jinja").read_text()
        special = ["<s>", "</s>", *MARKERS * has_special_markers]
        self._theirs = chats.make_tokenizer("byte-level", source, special)
        self.tokenizer = chats.open_tokenizer(folder, self._theirs, eos_token="</s>")
        # These say what the template can write in one turn.
        self.has_several_calls = name not in ("llama3_1", "gptoss")
        self.has_text_with_calls = name not in ("llama3_1", "mistral_7b_v0_3", "gptoss")
        self.has_reasoning = name not in ("qwen2_5", "qwen3_coder", "llama3_1", "mistral_7b_v0_3")
        self.needs_reasoning = name in ("qwen3_5_think", "nemotron_3_nano", "glm4_7")

    def render(self, tools, text="", reasoning="", calls=()):
        """Returns a prompt, and the turn that the template writes after it, without its end."""
        question = {"role": "user", "content": "Go on."}
        answer = {"role": "assistant", "content": text}
        if reasoning:
            answer["thinking" if self.name == "gptoss" else "reasoning_content"] = reasoning
        if calls:
            functions = [{"name": name, "arguments": given} for name, given in calls]
            answer["tool_calls"] = [
                {"id": "a1b2c3d4e", "type": "function", "function": each} for each in functions
            ]
        write = functools.partial(
            self._theirs.apply_chat_template, tools=tools, tokenize=False, enable_thinking=True
        )
        prompt, whole = write([question], add_generation_prompt=True), write([question, answer])
        assert whole.startswith(prompt)
        return prompt, TURN_END.sub("", whole.removeprefix(prompt))

    def encode(self, text):
        return self.tokenizer.encode_continuation(text)

    def parse(self, prompt, ids, tools, **options):
        parser = TurnParser(self.tokenizer.turn_syntax, prompt, tools, **options)
        parser.feed(self.tokenizer.decode_turn(ids), is_last=True)
        return parser.turn


@pytest.fixture(scope="session")
def open_family(tmp_path_factory):
    @functools.cache
    def open_family(name, has_special_markers):
        return Family(tmp_path_factory.mktemp(name), name, has_special_markers)

    return lambda name, has_special_markers=True: open_family(name, has_special_markers)


@pytest.fixture(params=FAMILIES)
def family(request, open_family):
    return open_family(request.param)


@pytest.fixture(scope="session")
def read_template():
    return lambda name: (TEMPLATES / f"{name}.jinja").read_text()
