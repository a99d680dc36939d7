"""On-policy distillation, against autograd."""

import copy
import json
import shutil

import peft
import pytest
import torch

import other_families
import rollmesh
import tiny
import truth
from projects import PROMPTS, Run, overrides
from rollmesh.config.recipe_file import load_recipe
from rollmesh.trainer.evaluation import run_evaluation
from rollmesh.trainer.training_loop import run_training

SETTINGS = ("algorithm=distill", "reward=null", "steps=2", "optimizer={name: sgd, lr: 0.5}")
# The micro-batches are so small that a prompt's samples are split between them.
SPLIT = {"tp": 2, "pp": 2, "micro_batch_tokens": 48}


def save_teacher(project, teacher, **tokenizer):
    """Returns the settings that distil from `teacher`."""
    teacher.save_pretrained(project.path / "teacher")
    tiny.make_tokenizer(**tokenizer).save_pretrained(project.path / "teacher")
    return (*SETTINGS, f"teacher={project.path / 'teacher'}")


def make_teacher(family="qwen3", **sizes):
    return tiny.make_model(family, hidden_size=56, num_hidden_layers=3, **sizes)


def place(**calls):
    together = {name: {"workers": [0]} for name in ("generate", "teacher", "train")}
    return f"placement={json.dumps(together | calls)}"


def replay(run, model, teacher, **maths):
    optimizer = torch.optim.SGD(each for each in model.parameters() if each.requires_grad)
    truth.replay(run, model, optimizer, teacher=teacher, **maths)


@pytest.mark.quick
def test_the_loss_is_the_reverse_kl_and_needs_no_reward(project):
    teacher = make_teacher()
    run = project.train(*save_teacher(project, teacher))
    replay(run, project.model, teacher)
    for step in run.metrics:
        assert step["divergence"] == pytest.approx(step["loss"])
        assert step["logprob_gap"] == 0
        assert "reward" not in step


@pytest.mark.parametrize(
    ("student", "family", "vocabulary", "loss"),
    [
        ("gemma3-capped", "granite", 64, {"divergence": "jensen-shannon", "teacher_share": 0.3}),
        ("granite", "gemma3-capped", tiny.KNOWN_IDS, {"divergence": "forward-kl"}),
    ],
)
def test_the_models_may_differ_in_logit_cap_scale_and_padding(
    project, workers, student, family, vocabulary, loss
):
    project.set_model(student)
    teacher, sampling = (
        make_teacher(family, vocab_size=vocabulary),
        {"temperature": 0.7, "top_k": 9},
    )
    run = project.train(
        *save_teacher(project, teacher),
        *overrides("loss", loss),
        *overrides("sampling", sampling),
        place(**{name: {"workers": [0], "offload": True} for name in ("teacher", "train")}),
        on=workers,
    )
    replay(run, project.model, teacher, sampling=sampling, **loss)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_the_divergence_in_bfloat16_is_close_to_that_in_float32(project, kernels):
    # The first token's divergence does not depend on what is sampled.
    settings = (*save_teacher(project, make_teacher()), "steps=1", "sampling.max_new_tokens=1")
    exact = project.train(*settings).metrics[0]
    rounded = project.train(*settings, "dtype=bfloat16", f"kernels={kernels}").metrics[0]
    for key in ("divergence", "grad_norm"):
        assert rounded[key] == pytest.approx(exact[key], rel=0.05)


def test_a_teacher_on_other_workers_mixes_with_a_reward_over_several_passes(project, workers):
    teacher = make_teacher("gpt2")
    run = project.train(
        *save_teacher(project, teacher),
        f"reward={project.path / 'reward.py'}:score",
        "loss.distill=0.4",
        "batch={updates: 2, iterations: 2}",
        place(teacher={"workers": [4, 5, 6, 7], **SPLIT}, train={"workers": [0, 1, 2, 3], **SPLIT}),
        on=workers,
    )
    replay(run, project.model, teacher, distill=0.4, updates=2, iterations=2)


def test_lora_learns_from_a_teacher_that_transformers_computes(project, workers):
    teacher = other_families.make_model("phi")  # Its head has a bias.
    placement = place(teacher={"workers": [2]}, train={"workers": [0, 1], "tp": 2})
    settings = (*save_teacher(project, teacher), "lora.rank=4", placement)
    untrained = project.train(*settings, "steps=1", "optimizer.lr=0", on=workers)
    model = peft.PeftModel.from_pretrained(
        copy.deepcopy(project.model), untrained.path / "adapter", is_trainable=True
    )
    replay(project.train(*settings, on=workers), model.eval(), teacher)


def test_the_held_out_divergence_is_the_mean_over_sampled_tokens(project, workers):
    project.set_rows([{"prompt": each, "data_source": each[0]} for each in PROMPTS])
    teacher = make_teacher()
    settings = (
        *save_teacher(project, teacher),
        f"data.eval={project.path / 'rows.jsonl'}",
        "eval.temperature=0",
        "sampling={max_new_tokens: 6, ignore_eos: true}",
        place(generate={"workers": [1, 2, 3, 4], **SPLIT}),
    )
    run = project.train(*settings, on=workers)

    @torch.no_grad()
    def measure(model, prompt):
        sample = {"prompt_ids": [tiny.BOS, *tiny.encode(prompt)], "completion_ids": []}
        for _ in range(6):
            ids = torch.tensor([sample["prompt_ids"] + sample["completion_ids"]])
            sample["completion_ids"].append(model(ids).logits[0, -1, : tiny.KNOWN_IDS].argmax())
        return truth.Maths(teacher=teacher).divergences(model, sample).mean().item()

    for logged, model in zip(run.read("eval.jsonl"), (project.model, run.model()), strict=True):
        expected = [measure(model, prompt) for prompt in PROMPTS]
        assert logged["divergence"] == pytest.approx(sum(expected) / len(PROMPTS), rel=1e-4)
        assert logged["z/divergence"] == pytest.approx(expected[-1], rel=1e-4)
    trained = load_recipe(project.recipe, [*settings, "device=cpu", f"model={run.path / 'model'}"])
    alone = run_evaluation(trained, workers)["metrics"]["divergence"]
    assert alone == pytest.approx(run.result["eval_divergence_after"], rel=1e-5)


def test_a_run_resumes_exactly_but_only_with_the_same_teacher(project, workers):
    settings = (*save_teacher(project, make_teacher()), place(), "checkpoint.every=1")
    unbroken = project.train(*settings, on=workers)
    again = shutil.copytree(unbroken.path, project.path / "again")
    shutil.rmtree(again / "checkpoints/step-00000002")
    recipe = load_recipe(project.recipe, [*settings, "device=cpu", f"output={again}"])
    assert Run(again, run_training(recipe, workers)).change(unbroken.model()).count_nonzero() == 0
    save_teacher(project, make_teacher("llama"))
    with pytest.raises(rollmesh.InputError, match="teacher have changed"):
        run_training(recipe, workers)


def test_a_teacher_with_another_vocabulary_is_refused_by_name(project):
    settings = save_teacher(project, make_teacher(), alphabet=tiny.ALPHABET.replace("ab", "ba"))
    message = project.refusal(*settings)
    assert f"teacher {project.path / 'teacher'} has another vocabulary" in message
    assert "its token 3 is 'b', and the model's is 'a'" in message


def test_a_kl_penalty_in_a_reward_that_does_not_exist_is_refused(project):
    settings = (*SETTINGS, "teacher=any", "loss={kl: 0.1, kl_in: reward}")
    assert "the run has no `reward`" in project.refusal(*settings)
