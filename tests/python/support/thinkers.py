"""A tiny model that has learnt to reason, to call a tool and then to answer."""

import itertools
import shutil

import transformers

import chats
from client_agents import TOOLS
from projects import Project

SPECIAL = ["<unk>", "<s>", "</s>", "<open>"]
# As in Qwen3's template, a user's message removes all earlier reasoning.
TEMPLATE = (
    "{% if tools %}<open>tools\n{{ tools | map(attribute='function.name') | join(' ') }}</s>\n"
    "{% endif %}{% set seen = namespace(at=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set seen.at = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}<open>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.index > seen.at %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<open>assistant\n{% endif %}"
)
THOUGHTS = ("Oak tree", "the café", "is 42")


def make_tokenizer():
    tokenizer = chats.make_tokenizer("byte-level", TEMPLATE, SPECIAL)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return tokenizer


def train_thinker(folder):
    """Returns the folder of a model that calls `add` with the 1 or 2 in its prompt. It then says
    "a" or "the", also if its earlier reasoning is left out."""
    project = Project(folder)
    chats.save_model(folder / "model", make_tokenizer())
    rows = []
    for a, thought, word, keeps in itertools.product((1, 2), THOUGHTS, ("a", "the"), (True, False)):
        call = {"type": "function", "function": {"name": "add", "arguments": {"a": a}}}
        first = {"role": "assistant", "content": "", "tool_calls": [call]}
        prompt = [{"role": "user", "content": str(a)}]
        later = [
            {"role": "tool", "content": str(a + 1)},
            {"role": "assistant", "content": word, "reasoning_content": thought},
        ]
        rows.append(
            {"tools": TOOLS}
            | (
                {"prompt": prompt, "completion": [first | {"reasoning_content": thought}, *later]}
                if keeps
                else {"prompt": [*prompt, first, later[0]], "completion": later[1:]}
            )
        )
    project.set_rows(rows)
    settings = ("steps=250", "optimizer={lr: 1e-2, schedule: linear}", "checkpoint.every=0")
    return project.train("algorithm=sft", "batch.rows=8", *settings).path / "model"


def use_thinker(project, thinker):
    """Gives the project the model in the folder `thinker`, and the rows that it knows."""
    shutil.copytree(thinker, project.path / "model", dirs_exist_ok=True)
    project.model = transformers.AutoModelForCausalLM.from_pretrained(thinker)
    project.set_rows([{"prompt": [{"role": "user", "content": a}], "a": int(a)} for a in "12"])
