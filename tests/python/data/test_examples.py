"""Training on prompts too, and packing examples."""

import pytest

import chats
from loaded_rows import list_sequences, load
from rollmesh import InputError

TURNS = [{"role": role, "content": "Oak"} for role in ("user", "assistant") * 2]


def test_all_adds_the_prompt_to_the_loss(chat_model):
    rows = [{"prompt": "Name a", "completion": " tree"}, {"messages": TURNS}]
    answers = list_sequences(load(chat_model, rows).rows)
    assert list_sequences(load(chat_model, rows, train_on="all").rows) == [
        (ids, list(range(1, len(ids)))) for ids, _ in answers
    ]
    limited = load(chat_model, rows, train_on="all", max_prompt_tokens=answers[0][1][0])
    assert [row.number for row in limited.rows] == [0]
    with pytest.raises(InputError, match="a turn has the weight 0"):
        load(chat_model, [{"messages": [*TURNS, TURNS[1] | {"weight": 0}]}], train_on="all")


def test_all_counts_a_prefix_once_where_the_template_rewrites_turns(tmp_path):
    tokenizer = chats.make_tokenizer("byte-level", chats.FAMILIES["qwen3"].template)
    chats.save_model(tmp_path, tokenizer, with_weights=False)
    data = load(tmp_path, [{"messages": TURNS}], train_on="all")
    _, (ids, trained) = list_sequences(data.rows)
    assert tokenizer.decode(ids[: trained[0]]) == "<open>user\nOak<end>\n<open>assistant\n"
    assert trained == list(range(trained[0], len(ids)))


def test_packs_hold_every_example_once_and_held_out_rows_stay_apart(chat_model):
    rows = [{"input_ids": [5] * size} for size in (2, 7, 5, 3, 12, 4)]
    data = load(chat_model, rows, pack=True, max_tokens=10)
    packs = [[group.prompt.row for group in row.groups] for row in data.rows]
    assert packs == [[4], [1, 3], [2, 5], [0]]
    assert data.mean_prompt + data.mean_answer == (2 + 7 + 5 + 3 + 10 + 4) / 4
    assert data.summary == "train_data: 6 rows in 4 packs"
    assert len(load(chat_model, rows, held_out=list(rows), pack=True, max_tokens=10).rows) == 6


def test_a_pack_trains_as_its_examples_do(project):
    project.set_rows([{"prompt": "a" * size, "completion": "bc"} for size in (1, 4, 2)])
    settings = ["algorithm=sft", "reward=[]", "data.train_on=all", "data.max_tokens=40"]
    apart = project.train(*settings, "batch.rows=3").metrics[0]
    packed = project.train(*settings, "batch.rows=1", "data.pack=true").metrics[0]
    for name in ("loss", "grad_norm", "trained_tokens"):
        assert packed[name] == pytest.approx(apart[name], rel=1e-5)
