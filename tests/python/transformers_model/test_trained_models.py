"""Training a model that transformers computes, against autograd. `make sweep` has every family."""

import copy
import json
import math

import pytest
import torch
import transformers

import other_families
import rollmesh
import tiny
import truth
from projects import Run, read_tensors
from rollmesh.models.transformers_pretrained import open_pretrained

# Paged attention with a biased head, a recurrent model, a hybrid, fused experts, and capped logits.
FAMILIES = [pytest.param("phi", marks=pytest.mark.quick), "mamba", "jamba", "olmoe", "gemma2"]
STEPS = ("steps=2", "batch={rows: 4, updates: 2}", "optimizer={name: sgd, lr: 0.3}")
PAIRS = [
    {"prompt": "a", "chosen": "b c", "rejected": "zz"},
    {"prompt": "the fox", "chosen": " jumps", "rejected": " jumped over it"},
]


def use(project, family, **settings):
    (project.path / "model/config.json").unlink()
    model = other_families.make_model(family, **settings)
    project.model = other_families.save(model, project.path / "model")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_grpo_step_matches_autograd(family, tmp_path):
    settings = {"final_logit_softcapping": 2.0} if family == "gemma2" else {}
    other_families.check_grpo_step(other_families.make_model(family, **settings), tmp_path)
    model = open_pretrained(str(tmp_path / "model"), model_impl="transformers").model
    assert model.has_own_cache == (family not in ("phi", "olmoe"))


@pytest.mark.parametrize("family", ["gpt_neox", "falcon_h1"])
def test_a_lora_step_matches_peft(family, tmp_path):
    other_families.check_lora_step(other_families.make_model(family), tmp_path)


@pytest.mark.parametrize("family", ["opt", "bloom"])
def test_small_batches_with_recomputation_give_the_same_step(family, tmp_path):
    # A group is split between micro-batches, a prompt is prefilled in chunks, and samples are
    # preempted.
    placement = {
        "train": {"micro_batch_tokens": 48, "recompute": True},
        "generate": {"micro_batch_tokens": 11, "cache_tokens": 80},
    }
    other_families.check_grpo_step(other_families.make_model(family), tmp_path, placement=placement)


@pytest.mark.parametrize("family", ["stablelm", "lfm2"])
def test_grpo_with_a_reference_matches_torch_under_dp(project, workers, family):
    use(project, family)
    placement = (
        "placement={train: {workers: [0, 1], dp: 2}, generate: {workers: [1], offload: true}}"
    )
    run = project.train(*STEPS, "loss.kl=0.2", placement, on=workers)
    optimizer = torch.optim.SGD(project.model.parameters())
    truth.replay(run, project.model, optimizer, updates=2, kl=0.2)


def test_rounding_in_bfloat16_clips_no_sample(project):
    use(project, "jamba")
    (metrics,) = project.train("dtype=bfloat16", "loss={clip_low: 1e-6, clip_high: 1e-6}").metrics
    assert 0 < metrics["logprob_gap"] < 0.5
    assert metrics["clipped"] == 0
    assert metrics["grad_norm"] > 0


def test_ppo_matches_torch(project):
    use(project, "gpt_neox")
    run = project.train(*STEPS, "algorithm=ppo", "critic.lr=0.1", "loss.kl=0")
    critic = tiny.make_classifier(project.model, zero=True)
    start, optimizer = copy.deepcopy(critic), torch.optim.SGD(project.model.parameters())
    maths = {"baseline": "critic", "scale": "batch", "gae_lambda": 0.95}
    truth.replay(run, project.model, optimizer, updates=2, critic=critic, **maths)
    truth.assert_same_change(run.classifier("checkpoints/step-00000002/critic"), critic, start)


def test_dpo_matches_torch(project):
    use(project, "mamba")
    project.set_rows(PAIRS)
    run = project.train("algorithm=dpo", "reward=null", "batch.rows=2", "loss.beta=0.3")

    def score(prompt, answer):
        ids = torch.tensor([tiny.BOS, *tiny.encode(prompt + answer), tiny.EOS])
        log_probs = project.model(ids[None]).logits[0, :-1].log_softmax(-1)
        total = log_probs.gather(-1, ids[1:, None])[len(prompt) :].sum()
        return total - total.detach()

    margins = [score(p["prompt"], p["chosen"]) - score(p["prompt"], p["rejected"]) for p in PAIRS]
    loss = -torch.nn.functional.logsigmoid(0.3 * torch.stack(margins)).mean()
    optimizer = torch.optim.SGD(project.model.parameters())
    truth.assert_logged(run.metrics[0], [truth.descend(optimizer, loss, 0, math.inf)])


def test_a_reward_model_of_a_family_without_a_classifier_trains_and_scores(project):
    use(project, "mamba")
    project.set_rows(PAIRS)
    judge = project.train("algorithm=reward", "reward=null", "steps=3", "optimizer.lr=0.01")
    assert judge.metrics[-1]["loss"] < judge.metrics[0]["loss"]

    project.set_rows([{"prompt": "a"}])
    run = project.train(f"reward={{model: {judge.path / 'model'}}}", "batch.rows=1")
    score = read_tensors(judge.path / "model")["score.weight"]
    body = other_families.load(judge.path / "model").base_model
    for sample in run.samples:
        text = [each for each in sample["completion_ids"] if each >= len(tiny.SPECIAL)]
        ids = torch.tensor([[*sample["prompt_ids"], *text, tiny.EOS]])
        expected = body(ids).last_hidden_state[0, -1] @ score[0]
        assert sample["reward"] == pytest.approx(expected.item(), abs=1e-4)


def test_new_tokens_train_under_lora_with_a_biased_head(project):
    import peft

    use(project, "phi", vocab_size=tiny.KNOWN_IDS)
    template = tiny.TEMPLATE.replace("{{ m.content }}", "{{ m.content }}<end>")
    tiny.make_tokenizer(template=template).save_pretrained(project.path / "model")
    project.set_rows([{"prompt": "a", "completion": "bc"}])
    settings = ("algorithm=sft", "reward=null", "lora.rank=2", "eos_token=<end>", "batch.rows=1")
    first, second = (project.train(*settings, "optimizer.lr=0.05", f"steps={n}") for n in (1, 2))
    ids = torch.tensor([[tiny.BOS, *tiny.encode("abc"), tiny.KNOWN_IDS]])
    loss = torch.nn.functional.cross_entropy(first.model()(ids).logits[0, 1:-1], ids[0, 2:])
    assert second.metrics[1]["loss"] == pytest.approx(loss.item(), abs=1e-4)
    config = peft.PeftConfig.from_pretrained(first.path / "adapter")
    assert tiny.KNOWN_IDS in config.trainable_token_indices["lm_head"]


def test_buffers_and_an_idle_vision_tower_are_saved_unchanged(tmp_path):
    model = other_families.make_model(
        "gemma3",
        text_config=other_families.shrink(transformers.Gemma3TextConfig),
        vision_config=other_families.shrink(transformers.SiglipVisionConfig),
        mm_tokens_per_image=4,
    )
    other_families.check_grpo_step(model, tmp_path)
    model = other_families.make_model("deepseek_v4")  # it routes by a table of integers
    other_families.save(model, tmp_path / "hashed")
    optimizer = {"name": "adamw", "lr": 0.1, "weight_decay": 0.5}
    other_families.take_grpo_step(tmp_path / "hashed", tmp_path / "decayed", optimizer=optimizer)
    after = other_families.load(tmp_path / "decayed").state_dict()
    buffers = {name: each for name, each in model.named_buffers() if name in after}
    assert {each.dtype for each in buffers.values()} == {torch.float32, torch.int64}
    torch.testing.assert_close({name: after[name] for name in buffers}, buffers, rtol=0, atol=0)


def test_a_run_resumes_on_the_implementation_that_it_began_with(project):
    use(project, "olmoe")
    settings = ["optimizer.lr=0.01", "device=cpu"]
    unbroken, broken = project.train(*settings, "steps=2"), project.train(*settings).path
    resumed = [*settings, "steps=2", f"output={broken}"]
    with pytest.raises(rollmesh.InputError, match='`model_impl` was "auto" and is now "native"'):
        rollmesh.train(project.recipe, [*resumed, "model_impl=native"])
    rollmesh.train(project.recipe, [*resumed, "model_impl=transformers"])
    assert Run(broken, None).samples == unbroken.samples
    assert Run(broken, None).change(unbroken.model()).count_nonzero() == 0
    assert json.loads((broken / "plan.json").read_text())["model_impl"] == "transformers"
