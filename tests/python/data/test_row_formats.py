"""Chat and tool data in the forms in which it is stored, seen through `rollmesh data`."""

import json
import re
import subprocess
import sys

import datasets
import pytest

import chats
from rollmesh import InputError
from rollmesh.config.recipe_file import load_recipe
from rollmesh.trainer.preview import preview_data

HELP = "<open>system\nHelp.<end>\n"
HI, OAK = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Oak"}
ASKED = "<open>user\nHi<end>\n<open>assistant\n"


@pytest.fixture
def preview(chat_model, tmp_path):
    def preview(rows, *overrides, form="jsonl"):
        path = tmp_path / f"rows.{form}"
        if form == "jsonl":
            path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        elif form == "saved":
            datasets.Dataset.from_list(rows).save_to_disk(path)
        else:
            getattr(datasets.Dataset.from_list(rows), f"to_{form}")(path)
        recipe = {"model": str(chat_model), "algorithm": "sft", "data": {"train": str(path)}}
        (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
        return preview_data(load_recipe(tmp_path / "recipe.yaml", overrides), 9)

    return preview


def sequences(shown):
    return re.split(r"\n\n--- .*\n", shown.rpartition("\n\ndata.train is")[0])[1:]


def schema(name, key):
    parameters = {"type": "object", "properties": {key: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def calling(name, arguments):
    call = {"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def shown_call(name, arguments):
    function = json.dumps({"name": name, "arguments": arguments})
    tools = json.dumps([schema(name, next(iter(arguments)))])
    return f"<open>tools\n{tools}<end>\n{HELP}{ASKED}⟦<call>{function}</call><end>⟧"


@pytest.mark.parametrize("form", ["jsonl", "parquet", "saved", "json"])
def test_null_keys_that_arrow_filled_in_are_not_trained_on(preview, form):
    calls = [("weather", {"town": "x"}), ("play", {"song": "y"})]
    rows = [
        {"messages": [HI, calling(name, arguments)], "tools": [schema(name, *arguments)]}
        for name, arguments in calls
    ]
    assert sequences(preview(rows, form=form)) == [shown_call(*each) for each in calls]


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_arguments_and_tools_may_be_json_text_and_keep_their_nulls(preview, form):
    arguments = {"town": "x", "day": None}
    row = {
        "messages": [HI, calling("weather", json.dumps(arguments))],
        "tools": json.dumps([schema("weather", "town")]),
    }
    assert sequences(preview([row], form=form)) == [shown_call("weather", arguments)]


TOWN = {"name": "weather", "arguments": '{"town": "x"}'}
LOGGED = {"role": "assistant", "refusal": None, "annotations": [], "function_call": None}


@pytest.mark.parametrize(
    "row",
    [
        {
            "messages": [HI, {"role": "assistant", "function_call": TOWN}],
            "functions": [schema("weather", "town")["function"]],
        },
        {
            "conversations": [
                {"from": "human", "value": "Hi"},
                {"from": "function_call", "value": json.dumps(TOWN)},
            ],
            "tools": json.dumps([schema("weather", "town")]),
        },
        {
            "request": {"messages": [HI], "tools": [schema("weather", "town")]},
            "response": {"choices": [{"message": LOGGED | calling(*TOWN.values())}]},
        },
    ],
    ids=["legacy", "sharegpt", "log"],
)
def test_every_tool_call_format_gives_the_same_sequence(preview, row):
    assert sequences(preview([row])) == [shown_call("weather", {"town": "x"})]


BRIEF = {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}


@pytest.mark.quick
@pytest.mark.parametrize(
    "row",
    [
        {"messages": [BRIEF, HI, LOGGED | OAK | {"tool_calls": []}]},
        {"messages": json.dumps([BRIEF, HI, OAK])},
        {"messages": [BRIEF, HI], "completion": "Oak"},
        {"prompt": [BRIEF, HI], "completion": "Oak"},
        {
            "system": "Be brief.",
            "conversations": [
                {"from": "human", "value": "Hi", "weight": 0.0},
                {"from": "gpt", "value": "Oak", "weight": 1.0},
            ],
        },
        {"System": "Be brief.", "Instruction": "Hi", "Input": "", "Output": "Oak"},
    ],
    ids=range(6),
)
def test_every_conversation_format_gives_the_same_sequence(preview, row):
    assert sequences(preview([row])) == [f"<open>system\nBe brief.<end>\n{ASKED}⟦Oak<end>⟧"]


def test_an_instructions_input_and_history_reach_the_model(preview):
    row = {"instruction": "Add", "input": "3 4", "output": "7", "text": "unused"}
    asked = "<open>user\nAdd\n\n3 4<end>\n<open>assistant\n"
    shown = preview([row | {"history": [["Hi", "Oak"]]}])
    assert sequences(shown) == [f"{HELP}{ASKED}Oak<end>\n{asked}⟦7<end>⟧"]
    assert shown.endswith("1 rows (not read: text)")
    named = preview([row], "data.columns.prompt=instruction")
    assert sequences(named) == ["<s>Add\n\n3 4⟦7</s>⟧"]
    sampled = preview([row], "algorithm=grpo", "reward=exact_match")
    assert sequences(sampled) == [f"{HELP}{asked}⟦⟧"]


@pytest.mark.parametrize("switch", [{"weight": 0}, {"train": False}, {"loss": False}])
def test_a_turn_that_is_switched_off_is_context_alone(preview, switch):
    shown = preview([{"messages": [HI, OAK | switch, HI, OAK]}, {"messages": [HI, OAK | switch]}])
    assert sequences(shown) == [f"{HELP}{ASKED}Oak<end>\n{ASKED}⟦Oak<end>⟧"]
    assert "dropped 1 more" in shown


NO = OAK | {"content": "No"}


@pytest.mark.quick
@pytest.mark.parametrize(
    "row",
    [
        {
            "input": {"messages": [BRIEF, HI]},
            "preferred_output": [OAK],
            "non_preferred_output": [NO],
        },
        {"prompt": [BRIEF], "chosen": [HI, OAK], "rejected": [HI, NO]},
        {
            "system": "Be brief.",
            "conversations": [{"from": "human", "value": "Hi"}],
            "chosen": {"from": "gpt", "value": "Oak"},
            "rejected": {"from": "gpt", "value": "No"},
        },
    ],
    ids=range(3),
)
def test_every_preference_format_gives_the_same_sequences(preview, row):
    asked = f"<open>system\nBe brief.<end>\n{ASKED}"
    assert sequences(preview([row], "algorithm=dpo")) == [
        f"{asked}⟦{a}<end>⟧" for a in ("Oak", "No")
    ]
    scored = [f"{asked}{answer}<end>⟦\n⟧" for answer in ("Oak", "No")]
    assert sequences(preview([row], "algorithm=reward")) == scored


PLAIN = {"prompt": "Hi", "completion": "Oak"}
PICTURE = {"type": "image_url", "image_url": {"url": "x.png"}}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [HI, OAK | {"weight": 0.5}]}, "message 2 has the `weight` 0.5"),
        ({"messages": [HI | {"train": True}, OAK]}, "message 1 is the user's and has `train`"),
        (
            {"messages": [HI | {"content": [PICTURE]}, OAK]},
            "it has an image, but .* reads only text",
        ),
        ({"messages": [HI, OAK], "images": ["x.png"]}, "it has an image in `images`"),
        ({"messages": [HI, OAK], "tools": "a hammer"}, "`tools` is no list of JSON schemas"),
        ({"messages": [HI, OAK], "chat_template_kwargs": {"tokenize": 1}}, "`tokenize` in"),
        ({"messages": [BRIEF, HI, OAK], "system": "Other."}, "system message differ"),
        ({"messages": [HI], "choices": [{"message": OAK, "finish_reason": "length"}]}, "cut off"),
        (PLAIN | {"system": "Be brief."}, "it has `system`, which only a chat"),
        (PLAIN | {"tools": [schema("play", "song")]}, "it has `tools`, which only a chat"),
        (PLAIN | {"label": False}, "`label` is false"),
        (PLAIN | {"weight": 2}, "it has `weight`"),
    ],
    ids=range(12),
)
def test_a_field_that_cannot_be_honoured_is_refused_by_row(preview, row, message):
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{message}"):
        preview([PLAIN, row])


def test_tools_that_the_template_does_not_show_are_refused(preview):
    row = {"messages": [HI, OAK], "tools": [schema("play", "song")]}
    with pytest.raises(InputError, match="does not show the tool `play`"):
        preview([row], f"chat_template={chats.FAMILIES['gemma'].template!r}".replace("\\n", " "))


def test_a_finished_conversation_is_not_taken_for_a_prompt(preview):
    settings = ("algorithm=grpo", "reward=exact_match")
    assert sequences(preview([{"messages": [HI]}], *settings)) == [f"{HELP}{ASKED}⟦⟧"]
    with pytest.raises(InputError, match="ends with the assistant's message"):
        preview([{"messages": [HI, OAK]}], *settings)


def test_an_end_of_turn_marker_that_is_not_one_token_is_reported(preview, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text(chats.FAMILIES["qwen2.5"].template.replace("<end>", "[done]"))
    rows, chosen = [{"messages": [HI, OAK]}], f"chat_template={template}"
    assert "closes a turn with '[done]', which is not one token" in preview(rows, chosen)
    assert "closes a turn" not in preview(rows)
    shown = preview(rows, chosen, "eos_token='[done]'")
    assert "⟦Oak[done]⟧" in shown
    assert "closes a turn" not in shown


def test_each_row_is_shown_with_its_file_and_line(preview, tmp_path):
    (tmp_path / "more.jsonl").write_text(f"\n{json.dumps(PLAIN)}\n")
    shown = preview([PLAIN], f"data.train={tmp_path}/*.jsonl")
    assert re.findall(r"--- .*/(.*):", shown) == ["more.jsonl, line 2", "rows.jsonl, line 1"]


@pytest.mark.parametrize(
    ("content", "remedy"),
    [
        ({name: {"0": value} for name, value in PLAIN.items()}, 'orient="records"'),
        ({"data": [PLAIN]}, "the rows seem to lie inside `data`"),
    ],
    ids=["by columns", "wrapped"],
)
def test_a_whole_table_in_one_object_is_refused_with_its_remedy(preview, content, remedy):
    with pytest.raises(InputError, match=remedy):
        preview([content])


def test_template_settings_without_effect_are_named(preview):
    shown = preview([PLAIN], "chat_template_kwargs.enable_thinkng=false")
    assert "no row is a chat" in shown
    assert "does not read `enable_thinkng`" in shown


def test_the_command_counts_long_prompts_that_it_never_holds_or_encodes(preview, tmp_path):
    preview([PLAIN | {"prompt": "a\x1b[2J"}])
    with (tmp_path / "rows.jsonl").open("a") as file:
        for size in [33_000] * 1000 + [5_000_000]:
            file.write(json.dumps(PLAIN | {"prompt": "ab " * size}) + "\n")
    program = (
        "import resource, sys\n"
        "import rollmesh.cli, rollmesh.trainer.preview\n"
        "start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss\n"
        "for algorithm in (['algorithm=sft'], ['algorithm=grpo', 'reward=exact_match']):\n"
        "    rollmesh.cli.app(['data', 'recipe.yaml', *algorithm], standalone_mode=False)\n"
        "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - start)"
    )
    shown = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert shown.count("dropped 1,001 more") == 2
    assert "<s>a\\x1b[2J⟦Oak</s>⟧" in shown
    assert int(shown.split()[-1]) < 400 * 1024  # KiB
