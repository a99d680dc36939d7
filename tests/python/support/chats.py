"""Chat templates with the habits of well-known families, and small real tokenizers."""

import functools
import json
from typing import NamedTuple

import tokenizers
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers

import tiny
from rollmesh.config.recipe_file import read_settings
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.models.pretrained import Pretrained

WORDS = [
    "Oak", "tree", "Name", "a", "the", "7", "42", "is", "user", "assistant", "café", "木", "🌳",
    "\n", "\n\n", " ", '"', "<b>", "{", ".", "think",
]  # fmt: skip
SPECIAL = ["<unk>", "<s>", "</s>", "<open>", "<end>", "[INST]", "[/INST]", "[CALLS]"]


class Family(NamedTuple):
    template: str
    end: str  # of the assistant's turn
    has_system: bool = True
    has_tools: bool = False
    has_reasoning: bool = False


_TOOLS = "{% if tools %}<open>tools\n{{ tools | tojson }}<end>\n{% endif %}"
_CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
_LAST_QUESTION = (
    "{% set seen = namespace(at=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set seen.at = loop.index %}{% endif %}{% endfor %}"
)
FAMILIES = {
    # It writes no BOS, and adds a system message of its own.
    "qwen2.5": Family(
        _TOOLS + "{% if messages[0].role != 'system' %}<open>system\nHelp.<end>\n{% endif %}"
        "{% for m in messages %}<open>{{ m.role }}\n{{ m.content }}" + _CALLS + "<end>\n"
        "{% endfor %}{% if add_generation_prompt %}<open>assistant\n{% endif %}",
        "<end>",
        has_tools=True,
    ),
    # It keeps reasoning only after the last question, and gives the last turn an empty block.
    "qwen3": Family(
        _TOOLS + _LAST_QUESTION + "{% for m in messages %}<open>{{ m.role }}\n"
        "{% if m.role == 'assistant' %}{% set parts = m.content.split('</think>') %}"
        "{% set why = m.reasoning_content or "
        "(parts[0].split('<think>')[-1] if parts[1:] else '') %}"
        "{% if loop.index > seen.at and (loop.last or why) %}"
        "<think>\n{{ why.strip('\\n') }}\n</think>\n\n{% endif %}{{ parts[-1].lstrip('\\n') }}"
        "{% else %}{{ m.content }}{% endif %}" + _CALLS + "<end>\n{% endfor %}"
        "{% if add_generation_prompt %}<open>assistant\n"
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}",
        "<end>",
        has_tools=True,
        has_reasoning=True,
    ),
    # It writes the date, trims texts, quotes tools' replies, and shows a call without its text.
    "llama3.2": Family(
        "{{ bos_token }}<open>date\n{{ strftime_now('%d %b %Y') }}<end>" + _TOOLS + "{% for m in "
        "messages %}<open>{{ m.role }}\n\n{% if 'tool_calls' in m %}"
        "{{ m.tool_calls[0].function | tojson }}{% elif m.role == 'tool' %}"
        "{{ m.content | tojson }}{% else %}{{ m.content | trim }}{% endif %}<end>{% endfor %}"
        "{% if add_generation_prompt %}<open>assistant\n\n{% endif %}",
        "<end>",
        has_tools=True,
    ),
    # It writes the system text only while the user's turn is the last, and asks with nothing.
    "mistral": Family(
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] "
        "{% if loop.last and messages[0].role == 'system' %}"
        "{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content }}[/INST]{% elif m.role == 'assistant' %}"
        "{{ ' ' + m.content | trim + eos_token }}{% endif %}{% endfor %}",
        "</s>",
    ),
    # It refuses a system message, and its turns end in a token that is not the tokenizer's.
    "gemma": Family(
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}"
        "{{ raise_exception('no system role') }}{% endif %}"
        "<open>{{ 'model' if m.role == 'assistant' else m.role }}\n{{ m.content | trim }}<end>\n"
        "{% endfor %}{% if add_generation_prompt %}<open>model\n{% endif %}",
        "<end>",
        has_system=False,
    ),
    # It opens a block of reasoning to ask, and cuts that block out of every given turn.
    "r1": Family(
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}"
        "[/INST]{{ m.content.split('</think>')[-1] }}</s>{% else %}"
        "{{ '[INST]' if m.role == 'user' }}{{ m.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}[/INST]<think>\n{% endif %}",
        "</s>",
        has_reasoning=True,
    ),
}
# The last is SentencePiece as older files have it: a space comes after every special token too.
KINDS = ("byte-level", "sentencepiece", "legacy")


@functools.cache
def _train(kind):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=kind != "byte-level"))
    if kind == "byte-level":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        extra, alphabet = [], pre_tokenizers.ByteLevel.alphabet()
    else:
        if kind == "legacy":
            backend.normalizer = normalizers.Sequence(
                [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            )
        else:
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Sequence(
            [
                decoders.Replace("▁", " "),
                decoders.ByteFallback(),
                decoders.Fuse(),
                decoders.Strip(" ", 1),
            ]
        )
        extra, alphabet = [f"<0x{byte:02X}>" for byte in range(256)], []
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, special_tokens=extra, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(
        [a + b for a in ("", " ", "\n") for b in WORDS[:-9]] + ["\n\n"], trainer
    )
    state = json.loads(backend.to_str())
    return json.dumps(state | {"added_tokens": []})  # the bytes are ordinary tokens


def make_tokenizer(kind, template, special=SPECIAL):
    """It adds a BOS to every text, and its own end token is </s>."""
    backend = tokenizers.Tokenizer.from_str(_train(kind))
    backend.add_special_tokens(special)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def save_model(folder, tokenizer, family="llama", *, with_weights=True):
    """A tiny model with exactly the tokenizer's ids."""
    model = tiny.make_model(family, vocab_size=len(tokenizer), max_position_embeddings=1024)
    for config in (model.config, model.generation_config):
        config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    (model if with_weights else model.config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def open_tokenizer(folder, theirs, now=None, **settings):
    """Rollmesh's, for a model with that tokenizer."""
    save_model(folder, theirs, with_weights=False)
    own = read_settings({"model": str(folder), **settings}, "test")
    return Tokenizer(Pretrained(str(folder)), own, now)
