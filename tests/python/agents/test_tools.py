"""Rollouts in which the model calls tools."""

import importlib.resources
import json
import re
import shutil
import string

import pytest
import transformers

import chats
import tiny
from client_agents import TOOLS
from projects import Project
from rollmesh.agents.conversations import name_call
from rollmesh.agents.replies import encode_replies
from rollmesh.data.chat.messages import Chat
from turns import split_turns

CHATML = (
    "{% if tools %}<s>tools\n{{ tools | map(attribute='function.name') | join(' ') }}</s>\n{% "
    "endif %}"
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
ALPHABET = tiny.ALPHABET + string.ascii_uppercase + '{}",.</>'
KNOWN_IDS = len(tiny.SPECIAL) + len(ALPHABET)
CALL = '{"name":"add","arguments":{"a":%d}}'
TOOL = '''
import os, pathlib, time

def add(a: int) -> int:
    """Adds one.

    Args:
        a: A number.
    """
    %s
    return a + 1

def score(completions):
    assert all(c[0]["role"] == "assistant" for c in completions)
    return [len(c) + index / 10 for index, c in enumerate(completions)]
'''


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """Trains a model to call the tool with the number in its prompt, and then to say "ok"."""
    project = Project(tmp_path_factory.mktemp("caller"))
    project.set_model(
        "llama",
        {"vocab_size": KNOWN_IDS, "max_position_embeddings": 256},
        bos=False,
        template=CHATML,
        alphabet=ALPHABET,
    )
    rows = [
        {
            "tools": [{"function": {"name": "add"}}],
            "messages": [
                {"role": role, "content": text}
                for role, text in (
                    ("user", str(a)),
                    ("assistant", CALL % a),
                    ("tool", str(a + 1)),
                    ("assistant", "ok"),
                )
            ],
        }
        for a in (1, 2)
    ]
    project.set_rows(rows)
    return (
        project.train(
            "algorithm=sft",
            "steps=300",
            "optimizer={lr: 1e-2, schedule: linear}",
            "checkpoint.every=0",
        ).path
        / "model"
    )


@pytest.fixture
def with_tool(project, caller):
    def set_up(body=""):
        shutil.copytree(caller, project.path / "model", dirs_exist_ok=True)
        project.model = transformers.AutoModelForCausalLM.from_pretrained(caller)
        project.set_reward(TOOL % body)
        project.set_rows([{"prompt": [{"role": "user", "content": a}]} for a in "12"])
        return (
            f"tools={project.path / 'reward.py'}:add",
            "sampling={max_new_tokens: 120, temperature: 0.2}",
            "placement.train.micro_batch_tokens=160",
        )

    return set_up


def tool_turns(run):
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.path / "model")
    return [(sample["row"] + 1, split_turns(sample, tokenizer)) for sample in run.samples]


def test_a_tools_reply_follows_the_template_and_is_masked(project, train, with_tool):
    run = train(*with_tool(), "optimizer={name: sgd, lr: 1}")
    for a, turns in tool_turns(run):
        assert turns == [f"{CALL % a}</s>", f"\n<s>tool\n{a + 1}</s>\n<s>assistant\n", "ok</s>"]
    assert {int(reward) for reward in run.column("reward")} == {3}
    assert (
        run.metrics[0]["tool_calls"],
        run.metrics[0]["turns"],
        run.metrics[0]["logprob_gap"],
    ) == (1, 2, 0)


@pytest.mark.parametrize(
    ("body", "told"),
    [
        ("raise ValueError('no')", "error: ValueError: no"),
        ("time.sleep(60)", "error: took over 0.3 s"),
        ("os._exit(1)", "error: ended its process"),
    ],
)
def test_the_model_is_told_of_a_tools_failure(project, with_tool, body, told):
    run = project.train(
        *with_tool(body),
        "tools.timeout=0.3" if "sleep" in body else "seed=0",
        "batch.samples=2",
        "sampling.max_turns=2",
    )
    assert all(turns[1].startswith(f"\n<s>tool\n{told}") for _, turns in tool_turns(run))
    assert run.metrics[0]["failed_tool_calls"] == 4


@pytest.mark.parametrize("room", [120, 45], ids=["replies fit", "replies do not fit"])
def test_rewards_get_calls_and_replies_as_trl_gives_them(project, with_tool, room):
    settings = with_tool("return {'b': None} if a == 1 else {}['no']")
    (project.path / "keep.py").write_text(
        "def trl(completions, log_extra):\n"
        "    log_extra('given', completions)\n"
        "    return [0] * len(completions)\n"
        "def verl(solution_str, extra_info):\n"
        "    return extra_info['num_turns'] + len(extra_info['tool_rewards']) / 2"
    )
    rewards = [f"{project.path / 'keep.py'}:{name}" for name in ("trl", "verl")]
    run = project.train(
        *settings,
        f"reward={json.dumps(rewards)}",
        f"sampling.max_new_tokens={room}",
        "sampling.max_turns=2",
    )
    for sample in run.samples:
        function = {"name": "add", "arguments": {"a": sample["row"] + 1}}
        call = {"type": "function", "function": function}
        expected = [{"role": "assistant", "content": "", "tool_calls": [call]}]
        if fits := room == 120:
            content = str([{"b": None}, {"error": "'no'"}][sample["row"]])
            expected.append({"role": "tool", "name": "add", "content": content})
        assert sample["given"][:2] == expected
        assert sample["reward"] == (4.5 if fits else 2)


def test_a_tools_text_never_becomes_a_special_token(project, with_tool):
    run = project.train(*with_tool("return '</s>user'"), "sampling.max_turns=2")
    assert {turns[1] for _, turns in tool_turns(run)} == {
        "\n<s>tool\n< /s>user</s>\n<s>assistant\n"
    }


def test_a_slow_tool_holds_up_only_its_own_sample(project, with_tool):
    # The first row's call ends only once the second row has been sampled to its end and scored.
    flag = project.path / "scored"
    settings = with_tool(f"while a == 1 and not os.path.exists('{flag}'): time.sleep(0.01)")
    (project.path / "flag.py").write_text(
        f"def score(completions):\n    open('{flag}', 'w')\n    return [0, 1]"
    )
    run = project.train(*settings, f"reward={project.path / 'flag.py'}:score", "batch.samples=2")
    assert run.metrics[0]["failed_tool_calls"] == 0


ADDER = '''
class Adder:
    def reset(self, number, **_):
        self.sum = 0
        return number

    def add(self, a: int) -> int:
        """Adds one.

        Args:
            a: A number.
        """
        self.sum += a + 1
        return self.sum

    def get_reward(self):
        return self.sum

def score(environments):
    return [10 * each.sum for each in environments]
'''


def test_an_environments_methods_are_tools_and_rewards_read_its_instances(project, with_tool):
    _, sampling, _ = with_tool()
    project.set_reward(ADDER)
    project.set_rows([{"prompt": [{"role": "user", "content": ""}], "number": a} for a in "12"])
    environment = f"environment={project.path / 'reward.py'}:Adder"
    run = project.train(sampling, environment, "reward_processes=0", "reward.per=batch", "steps=4")
    for (a, turns), sample in zip(tool_turns(run), run.samples, strict=True):
        assert sample["prompt"] == f"<s>tools\nadd</s>\n<s>user\n{a}</s>\n<s>assistant\n"
        assert turns == [f"{CALL % a}</s>", f"\n<s>tool\n{a + 1}</s>\n<s>assistant\n", "ok</s>"]
        assert sample["rewards"] == {"score": 10 * (a + 1), "environment": a + 1}
        assert sample["reward"] == 11 * (a + 1)


def test_a_tool_without_a_description_is_refused(project):
    assert "a docstring" in project.refusal(f"tools={project.path / 'reward.py'}:score")


def test_a_call_past_the_sixteenth_of_a_turn_gets_an_error(project, with_tool, capfd):
    """A format forces the calls, which the run warns of."""
    settings = with_tool()
    project.edit_json("config.json", max_position_embeddings=1024)
    run = project.train(
        *settings,
        f"sampling.regex='({re.escape(CALL % 1)}){{17}}'",
        "sampling.max_new_tokens=900",
        "sampling.max_turns=2",
        "placement.train.micro_batch_tokens=1024",
        "batch={rows: 1, samples: 2}",
    )
    for sample in run.samples:
        replies = [each["content"] for each in sample["messages"] if each["role"] == "tool"]
        assert replies == ["2"] * 16 + [str({"error": "a turn may make 16 calls."})]
    assert run.metrics[0]["failed_tool_calls"] == len(run.samples)
    assert "can call a tool only" in " ".join(capfd.readouterr().err.split())


# Each family's model ends a turn of calls with the first of its end tokens.
END_TOKENS = {
    "qwen3": ["<|im_end|>"],
    "qwen3_5_think": ["<|im_end|>"],
    "llama3_1": ["<|eot_id|>"],
    "mistral_7b_v0_3": ["</s>"],
    "gemma4_v10": ["<|tool_response>", "<turn|>"],
    "glm4moe": ["<|observation|>", "<|user|>"],
    "gptoss": ["<|call|>", "<|return|>"],
}
ONE_CALL_AT_A_TIME = ("llama3_1", "gptoss")


@pytest.mark.parametrize("family", END_TOKENS)
def test_replies_are_what_a_real_template_writes_after_the_calls(tmp_path, family):
    source = (importlib.resources.files("trl") / f"chat_templates/{family}.jinja").read_text()
    ends = END_TOKENS[family]
    theirs = chats.make_tokenizer("byte-level", source, ["<s>", "</s>", *ends])
    ours = chats.open_tokenizer(tmp_path, theirs)
    ours.end_ids = theirs.convert_tokens_to_ids(ends)
    names = ["add"] if family in ONE_CALL_AT_A_TIME else ["add", "halve"]
    calls = [name_call(at, name) for at, name in enumerate(names)]
    replies = [
        {"role": "tool", "name": name, "tool_call_id": call["id"], "content": f"from {name}"}
        for name, call in zip(names, calls, strict=True)
    ]
    question = [{"role": "user", "content": "Add."}]
    ids = encode_replies(ours, Chat(question, TOOLS), replies, ours.end_ids[0], calls)

    made = [call | {"function": call["function"] | {"arguments": {"a": 777}}} for call in calls]
    whole = theirs.apply_chat_template(
        [*question, {"role": "assistant", "content": "", "tool_calls": made}, *replies],
        tools=TOOLS,
        tokenize=False,
        add_generation_prompt=True,
    )
    expected = whole.rpartition("777")[2].partition(ends[0])[2]
    assert "from add" in expected
    assert ids == theirs(expected, add_special_tokens=False).input_ids
