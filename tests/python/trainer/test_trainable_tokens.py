"""The embedding rows of special tokens that are trained beside LoRA's adapters, against PEFT."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import safetensors.torch
import torch
import transformers

import rollmesh
import tiny
import truth
from projects import PROMPTS
from rollmesh.config.keywords import read_settings
from rollmesh.data.tokenizer import Tokenizer
from rollmesh.models.adapters import LoraAdapter
from rollmesh.models.pretrained import Pretrained
from rollmesh.trainer.untrained_tokens import find_untrained_tokens
from servers import serving

LORA = "lora={rank: 3, alpha: 5}"
SFT = ("algorithm=sft", "reward=null")
START, END = tiny.KNOWN_IDS, tiny.KNOWN_IDS + 1
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ANSWERS = dict(zip(PROMPTS, ["yes", "1 2 3", "a fox", "4", "no"], strict=True))


def user(text):
    return [{"role": "user", "content": text}]


def set_base(project, family, blank=(START, END), template=CHATML, sizes=None, **tokens):
    """Saves a model with ChatML's tokens. The ids in `blank` get the mean row, as if untrained."""
    project.model = model = tiny.make_model(family, **sizes or {})
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[list(blank)] = layer.weight.data[: tiny.KNOWN_IDS].mean(0)
    model.save_pretrained(project.path / "model")
    tokenizer = tiny.make_tokenizer(template=template)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"], **tokens})
    tokenizer.save_pretrained(project.path / "model")
    project.set_rows([{"prompt": user(prompt)} for prompt in PROMPTS])


def set_answers(project):
    project.set_rows(
        [
            {"messages": [*user(prompt), {"role": "assistant", "content": answer}]}
            for prompt, answer in ANSWERS.items()
        ]
    )


def with_adapter(model, folder):
    return peft.PeftModel.from_pretrained(copy.deepcopy(model), folder, is_trainable=True).eval()


def trained_rows(folder):
    return json.loads((folder / "adapter_config.json").read_text()).get("trainable_token_indices")


@pytest.mark.parametrize(
    ("family", "placement"),
    [
        ("llama", "train: {workers: [0]}, generate: {workers: [0]}, reference: {workers: [0]}"),
        ("qwen2", "train: {dp: 1, tp: 3, offload: true}, generate: {dp: 1, pp: 2, offload: true}"),
        ("gpt2", "train: {dp: 2, pp: 2}, generate: {workers: [4, 5, 6, 7], tp: 4}"),
        ("llama3", "train: {dp: 2, tp: 2, pp: 2, shard_weights: true}, generate: {dp: 1, tp: 2}"),
        ("gemma3", "train: {dp: 1, tp: 2, pp: 2}, generate: {workers: [0]}"),
    ],
)
def test_token_rows_train_as_in_peft_under_any_placement(project, workers, family, placement):
    # The trained ids lie at both ends of the vocabulary, so a middle tp rank holds none of them.
    set_base(project, family, blank=(tiny.BOS, START, END))
    start = project.train(LORA, "optimizer.lr=0")
    settings = ("steps=3", "loss.kl=0.2", "optimizer={name: sgd, lr: 0.3}")
    run = project.train(LORA, *settings, f"placement={{{placement}}}", on=workers)
    rows = trained_rows(run.path / "adapter")
    assert list(rows.values()) == [[tiny.BOS, START, END]] * (
        1 if project.model.config.tie_word_embeddings else 2
    )
    assert [step["logprob_gap"] for step in run.metrics] == [0, 0, 0]
    model = with_adapter(project.model, start.path / "adapter")
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    # The replay's KL is to the frozen base, so it also checks that the reference's rows stay fixed.
    truth.replay(run, model, torch.optim.SGD(trained), kl=0.2, known_ids=END + 1)
    ids = torch.tensor([[tiny.BOS, START, *tiny.encode("abc"), END]])
    torch.testing.assert_close(
        with_adapter(project.model, run.path / "adapter")(ids).logits,
        run.model()(ids).logits,
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("family", ["llama", "llama3"])
def test_a_base_model_learns_to_end_its_turn(project, family, capfd):
    set_base(project, family, sizes={"hidden_size": 128})
    set_answers(project)
    run = project.train(*SFT, "lora.rank=16", "optimizer.lr=1e-3", "steps=60")
    assert "trains the rows of <|im_start|>, <|im_end|>" in capfd.readouterr().err
    model = run.model()
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.path / "model")
    chat = [*user("zebra"), {"role": "assistant", "content": ANSWERS["zebra"]}]
    ids = tokenizer.apply_chat_template(chat, return_tensors="pt").input_ids
    assert ids[0, -1] == END
    assert model(ids).logits[0, -2].softmax(-1)[END] > 0.9
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        before, after = (getattr(each, layer)().weight for each in (project.model, model))
        assert (before != after).any(1).nonzero().flatten().tolist() == [START, END]


def test_a_checkpoint_names_its_rows_and_resumes_to_the_same_bits(project, monkeypatch):
    set_base(project, "llama3")
    settings = (LORA, "dtype=bfloat16", "optimizer.lr=0.01")
    whole = project.train(*settings, "steps=4")
    assert [step["logprob_gap"] for step in whole.metrics] == [0] * 4
    half = project.train(*settings, "steps=2")
    moments = safetensors.torch.load_file(
        half.path / "checkpoints/step-00000002/optimizer.safetensors"
    )
    assert not any(tiny.VOCABULARY in moment.shape for moment in moments.values())
    monkeypatch.setattr("rollmesh.trainer.untrained_tokens.find_untrained_tokens", lambda *_: [])
    rollmesh.train(project.recipe, [f"output={half.path}", "device=cpu", *settings, "steps=4"])
    for name in ("adapter/adapter_model.safetensors", "model/model.safetensors"):
        assert (half.path / name).read_bytes() == (whole.path / name).read_bytes()


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_tokens_past_the_vocabulary_get_rows_that_peft_loads(project, family):
    project.set_model(family, {"vocab_size": tiny.KNOWN_IDS})
    set_answers(project)
    other = tiny.make_tokenizer(template=CHATML)
    other.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    other.save_pretrained(project.path / "other")
    run = project.train(*SFT, LORA, f"chat_template={project.path / 'other'}", "optimizer.lr=0.01")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(run.path / "adapter")
    ids = torch.tensor([[START, *tiny.encode("abc"), END]])
    torch.testing.assert_close(adapted(ids).logits, run.model()(ids).logits)
    with pytest.raises(rollmesh.InputError, match="outside the model's"):
        LoraAdapter(str(run.path / "adapter"), Pretrained(str(project.path / "model")))


def test_dpos_reference_gets_the_new_tokens_that_the_starting_model_got(project):
    project.set_model("llama", {"vocab_size": tiny.KNOWN_IDS})
    other = tiny.make_tokenizer(template=CHATML)
    other.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    other.save_pretrained(project.path / "other")
    pairs = [{"prompt": user("a"), "chosen": "bc", "rejected": "d"}]
    trainer = rollmesh.Trainer(
        project.path / "model",
        algorithm="dpo",
        train_data=pairs,
        eval_data=pairs,
        chat_template=str(project.path / "other"),
        output=project.path / "dpo",
        steps=1,
        optimizer={"lr": 0.01},
    )
    trainer.train()
    assert trainer.evaluate()["margin"] == pytest.approx(trainer.eval_history[-1]["margin"])
    assert trainer.eval_history[-1]["margin"] > 0


def test_a_reward_model_and_a_critic_train_the_embeddings_rows(project):
    set_base(project, "llama")
    ppo = project.train(LORA, "algorithm=ppo", "optimizer.lr=0.01", "critic.lr=0.01", "steps=2")
    assert trained_rows(ppo.path / "checkpoints/step-00000002/critic") == {
        "embed_tokens": [START, END]
    }
    project.set_rows([{"prompt": user("a"), "chosen": "bc", "rejected": "d"}])
    run = project.train(LORA, "algorithm=reward", "reward=null", "steps=3", "optimizer.lr=0.01")
    merged = run.classifier()
    before, after = (each.get_input_embeddings().weight for each in (project.model, merged))
    assert (before != after).any(1).nonzero().flatten().tolist() == [START, END]
    ids = torch.tensor([[START, *tiny.encode("abc"), END]])
    adapted = with_adapter(tiny.make_classifier(project.model), run.path / "adapter")
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits)


def test_a_policy_trains_the_rows_of_untrained_tokens(project):
    set_base(project, "llama3")
    settings = {"lora": {"rank": 2}, "optimizer": {"lr": 0.01}, "sampling": {"max_new_tokens": 8}}
    with rollmesh.Policy(project.path / "model", dtype="float32", **settings) as policy:
        sample = policy.encode(user("a"), "b")
        policy.train([sample], "sft")
        (ours,) = policy.score([sample])
        policy.save(project.path / "saved")
    adapter = project.path / "saved/adapter"
    assert trained_rows(adapter) == {"embed_tokens": [START, END], "lm_head": [START, END]}
    ids = torch.tensor([[*sample.prompt_ids, *sample.completion_ids]])
    theirs = with_adapter(project.model, adapter)(ids).logits[0, -2].log_softmax(-1)[END]
    assert ours[-1] == pytest.approx(theirs.item(), abs=1e-4)


def choose(model, **settings):
    own = read_settings({"model": str(model), **settings}, "Policy")
    pretrained = Pretrained(own.model)
    return find_untrained_tokens(pretrained, Tokenizer(pretrained, own), own)


def test_untrained_tokens_are_recognised_by_their_weights(project):
    set_base(project, "llama3", blank=(), sizes={"hidden_size": 256}, eos_token="<|im_end|>")
    folder = project.path / "model"
    assert choose(folder) == []
    path = folder / "model.safetensors"
    trained = safetensors.torch.load(path.read_bytes())
    noise = 0.02 * torch.randn(3, 256, generator=torch.Generator().manual_seed(0))
    unused = [END, END + 1, END + 2]
    embedding, head = "model.embed_tokens.weight", "lm_head.weight"
    for name, ids, rows, expected in [
        (embedding, START, 0 * noise[0], [START]),
        (embedding, START, 1e-3 * noise[0], [START]),
        (embedding, START, trained[embedding][-1], [START]),
        (embedding, START, noise[0], [START]),
        (head, END, trained[head].mean(0), [END]),
        (head, unused, trained[head][END] + noise, [END]),
        (head, START, 0 * noise[0], []),  # The model never has to generate START.
    ]:
        changed = trained[name].clone()
        changed[ids] = rows
        safetensors.torch.save_file(trained | {name: changed}, path)
        assert choose(folder) == expected, (name, ids)


def test_a_real_base_models_chat_tokens_train_and_a_tuned_ones_do_not():
    base, tuned = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert choose(base, chat_template=tuned) == [1, 2]
    assert choose(base) == choose(tuned) == []


@pytest.mark.parametrize(
    ("family", "stages"), [("llama", "model=1:pp=2"), ("llama3", "model=1:tp=2")]
)
def test_served_adapters_have_their_own_rows_templates_and_end_tokens(project, family, stages):
    set_base(project, family, template=tiny.TEMPLATE)
    set_answers(project)
    (project.path / "chatml.jinja").write_text(CHATML)
    template = f"chat_template={project.path / 'chatml.jinja'}"
    run = project.train(*SFT, "lora.rank=8", template, "optimizer.lr=0.005", "steps=40")
    torch.manual_seed(0)
    # PEFT's adapter lists its ids out of order, and trains the head's rows only if it is tied.
    config = peft.LoraConfig(
        target_modules=["v_proj"], init_lora_weights=False, trainable_token_indices=[30, 3, 20, 4]
    )
    foreign = peft.get_peft_model(copy.deepcopy(project.model), config).eval()
    for name, weight in foreign.named_parameters():
        if "trainable_tokens" in name:
            weight.data.normal_(0, 0.3)
    foreign.save_pretrained(project.path / "foreign")

    models = {"m": project.model, "ours": run.model(), "foreign": foreign}
    prompt = [tiny.BOS, START, *tiny.encode("abr 0"), END]
    flags = (f"--lora=ours={run.path / 'adapter'}", f"--lora=foreign={project.path / 'foreign'}")
    with serving(project.path / "model", *flags, f"--stages={stages}") as server:

        def complete(name):
            settings = {"model": name, "temperature": 0, "logprobs": 0, "max_tokens": 40}
            return server.complete(prompt, {"ignore_eos": True}, **settings).choices[0]

        with ThreadPoolExecutor(6) as pool:
            choices = list(pool.map(complete, [*models] * 2))
        answer = server.client.chat.completions.create(
            model="ours", messages=user("zebra"), temperature=0, max_tokens=20
        ).choices[0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.path / "model")
    asked = tokenizer.apply_chat_template(
        user("zebra"), add_generation_prompt=True, return_tensors="pt"
    ).input_ids
    said = models["ours"].generate(asked, do_sample=False, max_new_tokens=20)[0, asked.shape[1] :]
    assert said[-1] == END
    assert (answer.message.content, answer.finish_reason) == (tokenizer.decode(said[:-1]), "stop")
    for model, choice in zip([*models.values()] * 2, choices, strict=True):
        logits = model(torch.tensor([prompt + choice.token_ids])).logits[0, len(prompt) - 1 : -1]
        expected = logits[:, : END + 1].log_softmax(-1).max(-1).values
        torch.testing.assert_close(
            torch.tensor(choice.logprobs.token_logprobs), expected, rtol=0, atol=1e-3
        )
