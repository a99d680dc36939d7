"""Chat templates with the quirks of well-known model families, and small real tokenizers."""

import functools
import json
from typing import NamedTuple

import tokenizers
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers

import tiny
from rollmesh.config.keywords import read_settings
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.models.pretrained import Pretrained

WORDS = [
    "Oak", "tree", "Name", "a", "the", "7", "42", "is", "user", "assistant", "café", "木", "🌳",
    "\n", "\n\n", " ", '"', "<b>", "{", ".", "think",
]  # fmt: skip
SPECIAL = ["<unk>", "<s>", "</s>", "<open>", "<end>", "[INST]", "[/INST]", "[CALLS]"]


class Family(NamedTuple):
    template: str
    end: str  # This token ends an assistant's turn.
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
    # Qwen2.5's template writes no BOS, and adds a default system message.
    "qwen2.5": Family(
        _TOOLS + "{% if messages[0].role != 'system' %}<open>system\nHelp.<end>\n{% endif %}"
        "{% for m in messages %}<open>{{ m.role }}\n{{ m.content }}" + _CALLS + "<end>\n"
        "{% endfor %}{% if add_generation_prompt %}<open>assistant\n{% endif %}",
        "<end>",
        has_tools=True,
    ),
    # Qwen3's template keeps reasoning only after the last user message. It gives the last turn an
    # empty think block if that turn has no reasoning.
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
    # Llama 3.2's template writes the date, trims contents, quotes a tool's reply, and drops the
    # text beside a tool call.
    "llama3.2": Family(
        "{{ bos_token }}<open>date\n{{ strftime_now('%d %b %Y') }}<end>" + _TOOLS + "{% for m in "
        "messages %}<open>{{ m.role }}\n\n{% if 'tool_calls' in m %}"
        "{{ m.tool_calls[0].function | tojson }}{% elif m.role == 'tool' %}"
        "{{ m.content | tojson }}{% else %}{{ m.content | trim }}{% endif %}<end>{% endfor %}"
        "{% if add_generation_prompt %}<open>assistant\n\n{% endif %}",
        "<end>",
        has_tools=True,
    ),
    # Mistral's template writes the system text only while the user's turn is the last one, and has
    # no generation prompt.
    "mistral": Family(
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] "
        "{% if loop.last and messages[0].role == 'system' %}"
        "{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content }}[/INST]{% elif m.role == 'assistant' %}"
        "{{ ' ' + m.content | trim + eos_token }}{% endif %}{% endfor %}",
        "</s>",
    ),
    # Gemma's template refuses a system message, and ends turns with a token other than EOS.
    "gemma": Family(
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}"
        "{{ raise_exception('no system role') }}{% endif %}"
        "<open>{{ 'model' if m.role == 'assistant' else m.role }}\n{{ m.content | trim }}<end>\n"
        "{% endfor %}{% if add_generation_prompt %}<open>model\n{% endif %}",
        "<end>",
        has_system=False,
    ),
    # DeepSeek-R1's template opens a think block in the generation prompt, and cuts the reasoning
    # out of every assistant message.
    "r1": Family(
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}"
        "[/INST]{{ m.content.split('</think>')[-1] }}</s>{% else %}"
        "{{ '[INST]' if m.role == 'user' }}{{ m.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}[/INST]<think>\n{% endif %}",
        "</s>",
        has_reasoning=True,
    ),
}
# "legacy" is SentencePiece as older files configure it, with a space after every special token.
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
    return json.dumps(state | {"added_tokens": []})  # The bytes become ordinary tokens.


def make_tokenizer(kind, template, special=SPECIAL):
    """Returns a tokenizer that adds a BOS to every text, and whose EOS is </s>."""
    backend = tokenizers.Tokenizer.from_str(_train(kind))
    backend.add_special_tokens(special)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def save_model(folder, tokenizer, family="llama", *, with_weights=True, **sizes):
    """Saves and returns a tiny model whose vocabulary is exactly that of the tokenizer."""
    model = tiny.make_model(
        family, vocab_size=len(tokenizer), max_position_embeddings=1024, **sizes
    )
    for config in (model.config, model.generation_config):
        config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    (model if with_weights else model.config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def open_tokenizer(folder, theirs, now=None, **settings):
    """Returns Rollmesh's tokenizer for a model that has the transformers tokenizer `theirs`."""
    save_model(folder, theirs, with_weights=False)
    own = read_settings({"model": str(folder), **settings}, "test")
    return Tokenizer(Pretrained(str(folder)), own, now)
