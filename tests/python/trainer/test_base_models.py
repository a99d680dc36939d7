"""Starting from a base model, and what transformers makes of the model that is saved."""

import json

import pytest
import torch
import transformers

import chats
import rollmesh

CHATML = chats.FAMILIES["qwen2.5"].template
BARE = ["<s>", "</s>"]
ANSWERS = {"Name a tree": "Oak", "7 is": "the 42"}
ROWS = [
    {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": said}]}
    for asked, said in ANSWERS.items()
]
SFT = ("algorithm=sft", "reward=null", "steps=60", "optimizer.lr=1e-2", "checkpoint.every=0")


def set_base(project, template, special=chats.SPECIAL, family="llama"):
    folder = project.path / "base"
    chats.save_model(folder, chats.make_tokenizer("byte-level", template, special), family)
    project.set_rows(ROWS)
    return f"model={folder}"


def assert_answers_and_stops(folder, end):
    """Checks that the saved model answers and stops in transformers, alone and in a batch."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    asked = [row["messages"][:1] for row in ROWS]
    for batch in (asked[:1], asked):
        inputs = tokenizer.apply_chat_template(
            batch, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        drawn = model.generate(**inputs, max_new_tokens=30)[:, inputs["input_ids"].shape[1] :]
        found = [text.replace(tokenizer.pad_token, "") for text in tokenizer.batch_decode(drawn)]
        endings = "" if end == tokenizer.pad_token else end
        assert found == [ANSWERS[chat[0]["content"]] + endings for chat in batch]
        assert drawn.shape[1] < 30


def test_a_base_model_learns_its_templates_end_token_and_stops_there(project):
    run = project.train(set_base(project, CHATML), *SFT)
    assert_answers_and_stops(run.path / "model", "<end>")
    with rollmesh.Policy(run.path / "model", dtype="float32", device="cpu") as policy:
        ((sample,),) = policy.sample([ROWS[0]["messages"][:1]], temperature=0)
    assert (sample.text, sample.finish) == ("Oak", "stop")


@pytest.mark.parametrize("source", ["file", "file and end token", "model"])
def test_a_template_from_a_file_or_another_model_brings_its_tokens_and_is_saved(project, source):
    (project.path / "chat.jinja").write_bytes(b"\xef\xbb\xbf" + CHATML.encode())
    chats.make_tokenizer("legacy", CHATML).save_pretrained(project.path / "donor")
    settings = {
        "file": [f"chat_template={project.path / 'chat.jinja'}"],
        "file and end token": [f"chat_template={project.path / 'chat.jinja'}", "eos_token=<end>"],
        "model": [f"chat_template={project.path / 'donor'}"],
    }[source]
    run = project.train(set_base(project, None, BARE), *SFT, *settings)
    assert_answers_and_stops(run.path / "model", "</s>" if source == "file" else "<end>")
    assert (run.path / "model/chat_template.jinja").read_text() == CHATML
    assert ("<open>" in (run.path / "model/tokenizer.json").read_text()) == (source == "model")


def test_a_rows_template_variables_override_those_of_the_recipe(project):
    base = set_base(project, chats.FAMILIES["qwen3"].template)
    asked = {"prompt": ROWS[0]["messages"][:1]}
    project.set_rows([asked, asked | {"chat_template_kwargs": {"enable_thinking": True}}])
    run = project.train(base, "chat_template_kwargs.enable_thinking=false")
    endings = {
        sample["row"]: sample["prompt"].partition("assistant\n")[2] for sample in run.samples
    }
    assert endings == {0: "<think>\n\n</think>\n\n", 1: ""}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("eos_token=<ned>", "neither a token of the model's nor in its chat template"),
        ("chat_template=./none.jinja", "none.jinja: No such file"),
        ("chat_template=rows.jsonl", "holds no Jinja template"),
        ("chat_template={% if %}", "chat template refuses"),
    ],
    ids=range(4),
)
def test_a_wrong_template_or_end_token_is_named(project, monkeypatch, setting, message):
    monkeypatch.chdir(project.path)
    assert message in project.refusal(set_base(project, CHATML), *SFT, setting)


@pytest.mark.parametrize(("family", "special"), [("llama", chats.SPECIAL), ("gpt2", ["</s>"])])
def test_a_reward_model_scores_the_same_alone_and_in_padded_batches(project, family, special):
    tokenizer = chats.make_tokenizer("byte-level", None, [*special, "<s>"])
    tokenizer.pad_token, tokenizer.padding_side = "</s>", "left"
    if family == "gpt2":  # GPT-2 has a single special token.
        state = json.loads(tokenizer.backend_tokenizer.to_str())
        state |= {"added_tokens": state["added_tokens"][:1], "post_processor": None}
        backend = type(tokenizer.backend_tokenizer).from_str(json.dumps(state))
        tokenizer = type(tokenizer)(tokenizer_object=backend, eos_token="</s>")
    chats.save_model(project.path / "base", tokenizer, family)
    pairs = [("Name a ", "tree", "7 is the 42"), ("7 i", "s a tree", "s")]
    project.set_rows([dict(zip(("prompt", "chosen", "rejected"), p, strict=True)) for p in pairs])
    run = project.train(
        f"model={project.path / 'base'}",
        "algorithm=reward",
        "reward=null",
        "steps=3",
        "optimizer.lr=1e-2",
        f"data.eval={project.path / 'rows.jsonl'}",
    )
    saved, judge = transformers.AutoTokenizer.from_pretrained(run.path / "model"), run.classifier()
    texts = [f"{prompt}{answer}</s>" for prompt, *answers in pairs for answer in answers]
    assert saved(texts).input_ids == tokenizer(texts).input_ids
    alone = torch.cat([judge(**saved(text, return_tensors="pt")).logits[0] for text in texts])
    batched = judge(**saved(texts, padding=True, return_tensors="pt")).logits[:, 0]
    for scores in (alone, batched):
        loss = -torch.nn.functional.logsigmoid(scores[::2] - scores[1::2]).mean()
        assert loss.item() == pytest.approx(run.result["eval_loss_after"], abs=1e-4)
