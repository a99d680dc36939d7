"""`data.conventions: trl`, compared with what TRL's own trainers feed to the model."""

import json
import random

import datasets
import pytest
import transformers
import trl
from trl.chat_template_utils import qwen2_5_chat_template

import chats
import vision
from loaded_rows import list_sequences, load
from rollmesh import InputError


def say(*texts, first="user"):
    roles = ["user", "assistant"] if first == "user" else ["assistant", "user"]
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]


def reply(text):
    return say(text, first="assistant")


TOOLS = json.dumps([{"type": "function", "function": {"name": "f", "parameters": {}}}])
LONG = "Oak tree 42 " * 30
CHATS = [{"messages": say("Name a tree", "Oak", "a", "\nthe")}, {"messages": say("a", LONG)}]
TEXTS = [{"text": text} for text in ("Oak tree", "<s>the</s>", "", LONG)]
COMPLETIONS = [
    {"prompt": prompt, "completion": completion}
    for prompt, completion in (("Name a tr", "ee"), ("a", " 7</s>"), (LONG, "a"), ("a", LONG))
]
DEMONSTRATIONS = {
    "text": TEXTS,
    "completion": COMPLETIONS,
    "text beside a prompt": [row | {"text": "Oak"} for row in COMPLETIONS],
    "messages beside a text": [row | {"text": "Oak", "system": "a"} for row in CHATS],
    "tools and variables": [
        {"prompt": say("a"), "completion": reply("Oak"), "tools": tools}
        | {"chat_template_kwargs": {"enable_thinking": tools != TOOLS}}
        for tools in (TOOLS, "[]")
    ],
    "sharegpt": [
        {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "Oak"}]}
    ],
    "labels": [{"input_ids": [5, 6, 7, 8], "labels": [5, -100, 7, 8], "text": "a"}],
    "masks": [{"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1], "assistant_masks": [0, 1, 1]}],
}
PAIRS = {
    "text": [
        {"prompt": prompt, "chosen": chosen, "rejected": " 7</s>"}
        for prompt, chosen in (("Name a tr", "ee"), ("a", ""), (LONG, "a"), ("a", LONG))
    ],
    "whole texts": [
        {"chosen": "Name a tree", "rejected": rejected}
        for rejected in ("Name a Oak", "Name a the", "Name a tree 7", "Name a tree")
    ],
    "whole texts that differ after a space": [{"chosen": "a Z", "rejected": "a Q"}],
    "chat": [{"prompt": say("a"), "chosen": reply("Oak"), "rejected": reply("7"), "tools": TOOLS}],
    "whole chats": [
        {"chosen": say("a", "7", "the", "Oak"), "rejected": say("a", "7", "the", "a")},
        {"chosen": say("a", "7", "the", "Oak"), "rejected": say("a", "42")},
    ],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    chats.save_model(folder, chats.make_tokenizer("byte-level", chats.FAMILIES["qwen3"].template))
    return folder


@pytest.fixture
def open_trainer(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)

    def open_trl(kind, model, rows, **settings):
        config = getattr(trl, f"{kind}Config")(
            tmp_path, use_cpu=True, bf16=False, report_to=[], disable_tqdm=True, **settings
        )
        return getattr(trl, f"{kind}Trainer")(
            str(model),
            args=config,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=transformers.AutoTokenizer.from_pretrained(model, pad_token="<unk>"),
        )

    return open_trl


def collate(trainer):
    """Returns TRL's sequences, in the form of `list_sequences`."""
    sequences = []
    for row in trainer.train_dataset:
        batch = trainer.data_collator([row])
        masks = batch["labels"] != -100 if "labels" in batch else batch.get("completion_mask")
        for at, ids in enumerate(batch["input_ids"]):
            positions = [] if masks is None else masks[at].nonzero().flatten().tolist()
            unpadded = ids[batch["attention_mask"][at] == 1].tolist()
            sequences.append((unpadded, [each for each in positions if each]))
    return sequences


@pytest.mark.parametrize(
    ("form", "train_on"),
    [(form, "all") for form in DEMONSTRATIONS]
    + [
        (form, "answers")
        for form in DEMONSTRATIONS
        if "messages" not in form and form != "sharegpt"
    ],
)
def test_demonstrations_have_trls_ids_and_masks(model, open_trainer, form, train_on):
    rows, limit = DEMONSTRATIONS[form], 200 if "tools" in form else 40
    theirs = open_trainer(
        "SFT", model, rows, max_length=limit, completion_only_loss=train_on == "answers"
    )
    settings = {"max_tokens": limit, "train_on": train_on, "columns": {"messages": "text"}}
    ours = load(model, rows, conventions="trl", **settings)
    assert list_sequences(ours.rows) == collate(theirs)
    assert ("adds no end token" in str(ours.warnings)) == (form == "text beside a prompt")


@pytest.mark.parametrize("has_markers", [False, True])
@pytest.mark.parametrize(
    "rows",
    [CHATS, [{"prompt": say("a", "7", "b"), "completion": say("O", "c", "a", first="assistant")}]],
    ids=["messages", "completion"],
)
def test_assistant_turns_have_trls_masks(tmp_path, open_trainer, has_markers, rows):
    marked = (
        "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}<end>{% endfor %}"
    )
    special = [*chats.SPECIAL, "<|im_start|>", "<|im_end|>"]
    template = marked if has_markers else qwen2_5_chat_template
    chats.save_model(tmp_path / "model", chats.make_tokenizer("byte-level", template, special))
    theirs = open_trainer("SFT", tmp_path / "model", rows, max_length=250, assistant_only_loss=True)
    ours = load(tmp_path / "model", rows, conventions="trl", max_tokens=250, train_on="assistant")
    assert list_sequences(ours.rows) == collate(theirs)


def test_turns_that_the_template_rewrites_are_trained_in_their_own_contexts(model):
    ours, native = (load(model, CHATS[:1], conventions=each) for each in ("trl", "rollmesh"))
    assert len(ours.rows[0].groups) == 2
    assert list_sequences(ours.rows) == list_sequences(native.rows)


def test_an_empty_text_keeps_its_place_in_a_batch(project, open_trainer):
    project.set_model("llama", bos=False)
    model, rows = project.path / "model", [{"text": ""}, {"text": "a"}]
    ours = load(model, rows, conventions="trl")
    assert list_sequences(ours.rows) == collate(open_trainer("SFT", model, rows))
    with pytest.raises(InputError, match="has no rows with an answer"):
        load(model, rows[:1], conventions="trl")


@pytest.mark.parametrize("form", PAIRS)
def test_pairs_have_trls_ids_and_masks(model, open_trainer, form):
    limit = 200 if "chat" in form else 40
    ours = load(model, PAIRS[form], "dpo", conventions="trl", max_tokens=limit)
    assert list_sequences(ours.rows) == collate(
        open_trainer("DPO", model, PAIRS[form], max_length=limit)
    )

    ours = load(model, PAIRS[form], "reward", conventions="trl", max_tokens=limit)
    theirs = collate(open_trainer("Reward", model, PAIRS[form], max_length=limit))
    assert list_sequences(ours.rows) == [([*ids, 0], [len(ids)]) for ids, _ in theirs]


def test_packs_are_trls(model, open_trainer):
    lengths = random.Random(0).choices(range(2, 40), k=1100)
    rows = [{"input_ids": [at % 300, *[7] * (size - 1)]} for at, size in enumerate(lengths)]
    theirs = open_trainer("SFT", model, rows, max_length=32, packing=True)
    ours = load(model, rows, conventions="trl", max_tokens=32, pack=True)
    packs = [[each for ids, _ in list_sequences([row]) for each in ids] for row in ours.rows]
    assert packs == list(theirs.train_dataset["input_ids"])


@pytest.mark.parametrize("drop_last", [False, True])
def test_epochs_have_the_trainers_order(model, open_trainer, drop_last):
    rows = [{"input_ids": [number, 7]} for number in range(7)]
    settings = {"per_device_train_batch_size": 3, "num_train_epochs": 2, "save_strategy": "no"}
    theirs = open_trainer("SFT", model, rows, seed=5, dataloader_drop_last=drop_last, **settings)
    fed = []
    theirs.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: fed.append(inputs[0][:, 0].tolist())
    )
    theirs.train()
    ours = load(model, rows, conventions="trl", drop_last=drop_last)
    assert [[row.number for row in batch] for e in (0, 1) for batch in ours.epoch(e, 3, 5)] == fed
    assert 2 * ours.count_batches(3) == len(fed)


def test_a_margin_raises_a_reward_models_loss_as_in_trl(project):
    pair = {"prompt": "a", "chosen": "b", "rejected": "b"}
    project.set_rows([pair | {"margin": 2.0}])
    run = project.train("algorithm=reward", "reward=[]", "data.conventions=trl")
    assert run.metrics[0]["loss"] == pytest.approx(2.126928)  # -log(sigmoid(0 - 2))
    with pytest.raises(InputError, match="index 0: it has `margin`"):
        load(project.path / "model", [pair | {"margin": 2.0}], "reward")
    with pytest.raises(InputError, match="index 0: `margin` is no finite number"):
        load(project.path / "model", [pair | {"margin": "wide"}], "reward", conventions="trl")


@pytest.mark.parametrize("conventions", ["trl", "rollmesh"])
def test_image_tokens_are_never_in_the_loss(tmp_path, conventions):
    seeing, image = vision.Seeing("qwen3_vl", tmp_path), vision.draw(0)
    rows = [{"messages": say("what", "a cat"), "images": [image]}]
    data = load(tmp_path, rows, conventions=conventions, train_on="all")
    ((ids, trained),) = list_sequences(data.rows)
    chat = [vision.say("user", image, "what"), vision.say("assistant", "a cat")]
    (expected,) = seeing.encode(chat, reply=False)["input_ids"].tolist()
    assert ids == (expected if conventions == "trl" else expected[: len(ids)])
    image_token = seeing.model.config.image_token_id
    assert trained == [at for at, token in enumerate(ids) if at and token != image_token]
    assert len(data.rows[0].groups[0].prompt.images) == 1
