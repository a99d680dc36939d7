"""SFT, DPO and reward models, against torch."""

import copy
import math
import shutil

import pytest
import torch
import transformers
from torch.nn.functional import logsigmoid

import rollmesh
import tiny
import truth
from projects import Run, overrides
from tiny import BOS, EOS, encode

# This template ends a turn with EOS, followed by a newline that is not trained on.
TEMPLATE = tiny.TEMPLATE.replace("{{ m.content }}", "{{ m.content }}{{ eos_token }}")
ROWS = [
    ("a", "b c", "zz"),
    ("count:", "1 2 3 4 5", "9"),
    ("the fox", " jumps", " jumped over it"),
    ("1 2", " 3", ""),
    ("z", "ebra", "oo"),
]
PAIRS = [{"prompt": p, "chosen": c, "rejected": r} for p, c, r in ROWS]
SETTINGS = ("reward=null", "data.shuffle=false", "batch.rows=5", "optimizer={name: sgd, lr: 0.1}")

# What it takes to follow transformers' `Trainer`. The warm-up is two updates long.
TRAINER_OPTIMIZER = {
    "name": "adamw",
    "lr": 0.02,
    "betas": [0.7, 0.8],
    "epsilon": 1e-3,
    "weight_decay": 2.0,
    "decay_norms_and_biases": False,
    "freeze_padding": True,
    "schedule": "cosine",
    "schedule_by": "update",
    "max_updates": 7,
    "warmup_share": 0.2,
    "warmup_from_zero": True,
    "min_lr": 0.005,
}


def chat(*texts):
    return [
        {"role": ("user", "assistant")[index % 2], "content": text}
        for index, text in enumerate(texts)
    ]


def token_scores(model, *pieces):
    """Returns the target tokens' log-probabilities. `pieces` alternate context and target."""
    ids = torch.tensor([token for piece in pieces for token in piece])
    mask = torch.tensor([index % 2 == 1 for index, piece in enumerate(pieces) for _ in piece])
    return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(-1, ids[1:, None])[mask[1:], 0]


def answer_scores(model, prompt, answer, limit=None):
    prompt_ids = [BOS, *encode(prompt)]
    return token_scores(
        model, prompt_ids, [*encode(answer), EOS][: limit and limit - len(prompt_ids)]
    )


def follow(run, model, loss, saved=None):
    start, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters())
    for metrics in run.metrics:
        truth.assert_logged(metrics, [truth.descend(optimizer, loss(model), metrics["lr"], 1.0)])
    truth.assert_same_change(saved or run.model(), model, start)


def dpo_loss(reference, rows=ROWS, kind="sigmoid", limit=None):
    def loss(model):
        reduce = torch.sum if kind == "sigmoid" else torch.mean
        gains = torch.stack(
            [
                reduce(
                    answer_scores(model, prompt, answer, limit)
                    - answer_scores(reference, prompt, answer, limit).detach()
                )
                for prompt, *answers in rows
                for answer in answers
            ]
        )
        margins = gains[::2] - gains[1::2]
        return (
            -logsigmoid(0.3 * margins) if kind == "sigmoid" else (margins - 1 / 0.6) ** 2
        ).mean()

    return loss


@pytest.mark.quick
def test_sft_on_prompts_and_completions_matches_torch(project, train):
    project.set_rows([{"prompt": p, "completion": c} for p, c, _ in ROWS])
    run = train(*SETTINGS, "algorithm=sft", "steps=3")
    follow(
        run,
        project.model,
        lambda model: -torch.cat([answer_scores(model, p, c) for p, c, _ in ROWS]).mean(),
    )


def test_dft_weighs_each_token_by_its_probability(project):
    project.set_rows([{"prompt": p, "completion": c} for p, c, _ in ROWS])

    def loss(model):
        scores = torch.cat([answer_scores(model, p, c) for p, c, _ in ROWS])
        return -(scores.exp().detach() * scores).mean()

    follow(project.train(*SETTINGS, "algorithm=sft", "loss.kind=dft"), project.model, loss)


def test_adamw_and_its_schedule_can_match_those_of_transformers(project, workers):
    # The padding token occurs in the texts, so that its true gradient is not 0.
    project.set_model("llama-biased", {"pad_token_id": encode("o")[0]})
    texts = ["".join(row) for row in ROWS[:4]]
    project.set_rows([{"text": text} for text in texts])
    run = project.train(
        *SETTINGS,
        "algorithm=sft",
        "steps=5",
        "batch={rows: 4, updates: 2, iterations: 2}",
        "placement.train={dp: 3, tp: 2}",
        *overrides("optimizer", TRAINER_OPTIMIZER),
        on=workers,
    )

    model = copy.deepcopy(project.model)
    groups = [
        {
            "params": [each for each in model.parameters() if each.ndim == ndim],
            "weight_decay": decay,
        }
        for ndim, decay in ((1, 0), (2, 2.0))
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.02, betas=(0.7, 0.8), eps=1e-3)
    schedule = transformers.get_scheduler("cosine_with_min_lr", optimizer, 2, 7, {"min_lr": 0.005})
    accuracies = []
    for part in ([texts[:2], texts[2:]] * 4)[:7]:
        rows = [torch.tensor([BOS, *encode(text), EOS]) for text in part]
        logits = torch.cat([model(ids[None]).logits[0, :-1] for ids in rows])
        targets = torch.cat([ids[1:] for ids in rows])
        accuracies.append((logits.argmax(1) == targets).float().mean())
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, targets).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    truth.assert_same_change(run.model(), model, project.model)
    expected = [step.mean().item() for step in torch.stack(accuracies).split(4)]
    assert [step["token_accuracy"] for step in run.metrics] == pytest.approx(expected)
    assert expected[-1] > 0


def test_sft_trains_on_the_assistants_tokens_up_to_each_end_token(project, train):
    project.set_model("llama", template=TEMPLATE)
    project.set_rows([{"messages": chat("hi", "yo", "and", "ok", "bye")}])
    pieces = (
        [BOS, *encode("user:hi"), EOS, *encode("\nassistant:")],
        [*encode("yo"), EOS],
        [*encode("\nuser:and"), EOS, *encode("\nassistant:")],
        [*encode("ok"), EOS],
    )
    run = train(*SETTINGS, "algorithm=sft", "placement.train.micro_batch_tokens=64")
    follow(run, project.model, lambda model: -token_scores(model, *pieces).mean())


def test_a_template_that_rewrites_earlier_turns_gives_each_its_own_context(project):
    # The template cuts earlier turns up to the colon, as real ones drop earlier reasoning.
    template = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split(':')[-1]")
    project.set_model("llama", template=template)
    project.set_rows([{"messages": chat("hi", "hm:yo", "and", "so:ok")}])
    asked = [BOS, *encode("user:hi"), EOS, *encode("\nassistant:")]
    again = [*asked, *encode("yo"), EOS, *encode("\nuser:and"), EOS, *encode("\nassistant:")]
    turns = [(asked, [*encode("hm:yo"), EOS]), (again, [*encode("so:ok"), EOS])]
    run = project.train(*SETTINGS, "algorithm=sft")
    follow(
        run,
        project.model,
        lambda model: -torch.cat([token_scores(model, *turn) for turn in turns]).mean(),
    )


def test_rows_with_no_room_or_no_answer_are_dropped_and_counted(project, capfd):
    long, empty = {"prompt": "a" * 7, "completion": "b"}, {"prompt": "a", "completion": ""}
    project.set_rows([long, long, empty, {"prompt": "abc", "completion": "defghijk"}])
    run = project.train(*SETTINGS, "algorithm=sft", "data.max_tokens=8")
    errors = capfd.readouterr().err
    assert all(text in errors for text in ("dropped 2 more", "dropped 1 more", "1 of them are cut"))
    follow(run, project.model, lambda model: -answer_scores(model, "abc", "defghijk", 8).mean())
    project.set_rows([long])
    assert "no prompt leaves room" in project.refusal(
        *SETTINGS, "algorithm=sft", "data.max_tokens=8"
    )


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["sigmoid", "ipo"])
def test_dpo_matches_torch(project, train, kind):
    project.set_rows(PAIRS)
    run = train(*SETTINGS, "algorithm=dpo", f"loss={{kind: {kind}, beta: 0.3}}", "steps=3")
    assert run.metrics[0]["loss"] == pytest.approx(
        math.log(2) if kind == "sigmoid" else 1 / 0.36, abs=1e-12
    )
    assert run.metrics[0]["trained_tokens"] == sum(1 + len("".join(row)) for row in ROWS)
    follow(run, project.model, dpo_loss(copy.deepcopy(project.model), kind=kind))


def test_dpo_trains_and_evaluates_against_another_reference(project):
    project.set_rows(PAIRS)
    reference = tiny.make_model("qwen3")
    reference.save_pretrained(project.path / "reference")
    tiny.make_tokenizer().save_pretrained(project.path / "reference")
    settings = [
        *SETTINGS,
        "algorithm=dpo",
        "loss.beta=0.3",
        f"reference={project.path / 'reference'}",
        f"data.eval={project.path / 'rows.jsonl'}",
        "kernels=reference",  # On these, an unchanged policy otherwise is its own reference.
    ]
    run = project.train(*settings)
    own, theirs = (
        torch.tensor([[answer_scores(model, p, a).sum().item() for a in pair] for p, *pair in ROWS])
        for model in (project.model, reference)
    )
    chosen, rejected = (0.3 * (own - theirs)).unbind(1)
    expected = {
        "loss": -logsigmoid(chosen - rejected),
        "accuracy": (chosen > rejected).float(),
        "margin": chosen - rejected,
        "chosen_reward": chosen,
        "rejected_reward": rejected,
        "chosen_logprob": own[:, 0],
        "rejected_logprob": own[:, 1],
    }
    for metrics in (run.metrics[0], rollmesh.evaluate(project.recipe, [*settings, "device=cpu"])):
        for name, values in expected.items():
            assert metrics[name] == pytest.approx(values.mean().item(), abs=1e-4), name
    follow(run, project.model, dpo_loss(reference))


def test_each_answer_of_a_pair_is_truncated_separately(project):
    row = ("ab", "c" * 30, "de")
    project.set_rows([dict(zip(PAIRS[0], row, strict=True))])
    run = project.train(
        *SETTINGS, "algorithm=dpo", "loss.beta=0.3", "steps=2", "data.max_tokens=16"
    )
    follow(run, project.model, dpo_loss(copy.deepcopy(project.model), [row], limit=16))


def test_every_form_of_a_pair_gives_the_same_step(project):
    project.set_model("llama", template=TEMPLATE)
    good, bad = chat("hi", "yes"), chat("hi", "no")
    forms = [
        {"prompt": good[:1], "chosen": good[1:], "rejected": bad[1:]},
        {"prompt": good[:1], "chosen": "yes", "rejected": "no"},
        {"prompt": "hi", "chosen": good, "rejected": bad},
        {"chosen": good, "rejected": bad},
    ]
    norms = set()
    for row in forms:
        project.set_rows([row])
        norms.add(project.train(*SETTINGS, "algorithm=dpo").metrics[0]["grad_norm"])
    assert len(norms) == 1


def test_dpo_scores_the_reference_once_even_across_a_resume(project, capfd):
    project.set_rows(PAIRS)
    settings = [
        *SETTINGS,
        "algorithm=dpo",
        "steps=4",
        "batch.rows=2",
        "checkpoint.every=3",
        "device=cpu",
        f"data.eval={project.path / 'rows.jsonl'}",
    ]
    unbroken = project.train(*settings)
    assert len(unbroken.read("reference.jsonl")) == len(PAIRS)
    assert (
        unbroken.result["eval_loss_after"]
        < unbroken.result["eval_loss_before"]
        == pytest.approx(math.log(2))
    )
    again = shutil.copytree(unbroken.path, project.path / "again")
    shutil.rmtree(again / "checkpoints/step-00000004")
    capfd.readouterr()
    rollmesh.train(project.recipe, [*settings, f"output={again}"])
    assert "scoring" not in capfd.readouterr().err
    assert Run(again, None).change(unbroken.model()).count_nonzero() == 0


@pytest.mark.quick
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3"])
def test_reward_model_training_matches_torch(project, train, family):
    project.set_model(family)
    project.set_rows(PAIRS)
    run = train(
        *SETTINGS, "algorithm=reward", "steps=4", f"data.eval={project.path / 'rows.jsonl'}"
    )

    def loss(model):
        scores = torch.cat(
            [
                model(torch.tensor([[BOS, *encode(prompt + answer), EOS]])).logits[0]
                for prompt, *answers in ROWS
                for answer in answers
            ]
        )
        return -logsigmoid(scores[::2] - scores[1::2]).mean()

    follow(run, tiny.make_classifier(project.model, zero=True), loss, run.classifier())
    assert run.result["eval_loss_after"] == pytest.approx(loss(run.classifier()).item(), abs=1e-5)
    alone = rollmesh.evaluate(
        run.path / "recipe.yaml", [f"model={run.path / 'model'}", "placement=auto"]
    )
    assert alone["loss"] == pytest.approx(run.result["eval_loss_after"], abs=1e-6)
    assert alone["accuracy"] == run.read("eval.jsonl")[-1]["accuracy"] > 0.5


def test_evaluation_reads_weights_that_are_sharded(project, workers):
    project.set_rows([{"text": "".join(row)} for row in ROWS])
    run = project.train(
        *SETTINGS,
        "algorithm=sft",
        f"data.eval={project.path / 'rows.jsonl'}",
        "placement.train={dp: 3, shard_weights: true}",
        on=workers,
    )
    for key, model in (("before", project.model), ("after", run.model())):
        expected = -torch.cat([answer_scores(model, "", "".join(row)) for row in ROWS]).mean()
        assert run.result[f"eval_loss_{key}"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "row", "message"),
    [
        ("sft", {"prompt": "a"}, "line 1: there is no `completion` column"),
        ("sft", {"messages": chat("hi")}, "line 1: it has no reply of the assistant's"),
        ("sft", {"prompt": "a", "completion": "\ud83d"}, "line 1: its text holds half"),
        ("dpo", {"prompt": "a", "chosen": "b"}, "`data.columns.rejected`"),
        ("reward", {"prompt": "a", "chosen": "b", "rejected": {"c": 1}}, "`rejected` is neither"),
    ],
)
def test_a_bad_row_is_named(project, algorithm, row, message):
    project.set_rows([row])
    assert message in project.refusal(f"algorithm={algorithm}")


def test_keys_without_effect_are_named(project, capfd):
    project.set_rows([{"text": "abc"}])
    project.train("algorithm=sft", "loss.kl=0.1", "placement.values.dp=1")
    errors = capfd.readouterr().err
    assert all(
        f"`{key}` has no effect" in errors for key in ("loss.kl", "reward", "placement.values")
    )
