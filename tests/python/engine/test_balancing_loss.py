"""The experts' balancing loss is transformers' in each layer, whatever the placement."""

import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import rollmesh
import tiny
import truth
from projects import PLAIN_STEP, assert_same_step

COEFFICIENT = 3.0
BALANCED = f"loss.router_aux_loss_coef={COEFFICIENT}"
SFT = ("algorithm=sft", "reward=null", "batch.rows=3", PLAIN_STEP)
# The loss counts a beginning that two prompts have in common for each of them.
ROWS = [
    {"prompt": "the cat ate", "completion": " it"},
    {"prompt": "f", "completion": "g h"},
    {"prompt": "the cat ", "completion": "sat"},
]


def record_routers(model):
    """Returns, by layer, the list that collects its router's (logits, weights, choices)."""
    layers = []
    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            layers.append(outputs := [])
            module.register_forward_hook(lambda _, __, output, to=outputs: to.append(output))
    return layers


def softmax_loss(logits, choices):
    return load_balancing_loss_func((logits,), logits.shape[1], choices.shape[1])


def sigmoid_loss(logits, choices):
    """The form of the DeepSeek-V3 report, on transformers' scale. transformers has none."""
    experts = logits.shape[1]
    shares = choices.flatten().bincount(minlength=experts) / len(choices)
    return experts * shares @ torch.nn.functional.normalize(logits.sigmoid(), p=1).mean(0)


@pytest.mark.parametrize(
    ("family", "layer_loss"), [("mixtral", softmax_loss), ("deepseek_v3", sigmoid_loss)]
)
def test_an_update_descends_the_sum_of_both_losses(project, family, layer_loss):
    project.set_model(family)
    project.set_rows(ROWS)
    run = project.train(*SFT, BALANCED, "placement.train.micro_batch_tokens=24")

    model = truth.merged(project.model)
    layers, losses = record_routers(model), []
    for row in ROWS:
        ids = torch.tensor([tiny.BOS, *tiny.encode(row["prompt"] + row["completion"]), tiny.EOS])
        each = torch.nn.functional.cross_entropy(
            model(ids[None, :-1]).logits[0], ids[1:], reduction="none"
        )
        losses.append(each[len(row["prompt"]) :])
    terms = []
    for outputs in layers:
        logits, _, choices = (torch.cat(each) for each in zip(*outputs, strict=True))
        terms.append(layer_loss(logits, choices))
    balancing = torch.stack(terms).mean()
    loss = torch.cat(losses).mean() + COEFFICIENT * balancing

    (metrics,) = run.metrics
    assert metrics["aux_loss"] == pytest.approx(balancing.item(), rel=1e-5)
    result = truth.descend(torch.optim.SGD(model.parameters()), loss, metrics["lr"], 1e9)
    truth.assert_logged(metrics, [result])
    truth.assert_same_change(run.model(), model, project.model)


@pytest.mark.parametrize("extra", [(), ("algorithm=ppo", "lora.rank=2")], ids=["GRPO", "PPO, LoRA"])
def test_the_placement_does_not_change_the_update(project, workers, extra):
    project.set_model("qwen3_moe", {"mlp_only_layers": [0]})
    settings = (PLAIN_STEP, BALANCED, "batch.rows=3", *extra)
    alone = project.train(*settings)
    for layout in (
        # With 3 rows, one replica has none, and the others split their groups.
        "dp: 4, ep: 2, pp: 2, micro_batch_tokens: 48, shard_weights: true",
        "dp: 2, tp: 2, recompute: true",
    ):
        placement = f"placement={{train: {{{layout}}}, generate: {{dp: 1}}}}"
        (metrics,) = (run := project.train(*settings, placement, on=workers)).metrics
        for name in ["aux_loss", "grad_norm", *(["critic/aux_loss"] if extra else [])]:
            assert metrics[name] == pytest.approx(alone.metrics[0][name], rel=1e-4)
        if "tp" not in layout:  # another tp rounds the samples' log-probabilities differently
            assert_same_step(run, alone, project.model)


def test_updates_without_tokens_leave_the_metrics_of_the_load_alone(project):
    project.set_model("mixtral")
    project.set_reward("def score(prompts, **_): return [0, prompts[0] == 'a', 0, 0]")
    # Only one group of the five is not flat.
    whole, split = (
        project.train(BALANCED, "batch.rows=5", f"batch.updates={updates}").metrics[0]
        for updates in (1, 5)
    )
    for name in ("aux_loss", "expert_imbalance", "unused_experts"):
        assert split[name] == pytest.approx(whole[name], rel=1e-6)

    project.set_reward("def score(**_): return [0, 0, 0, 0]")
    assert "aux_loss" not in project.train(BALANCED).metrics[0]


def test_a_policy_adds_it_to_a_loss_function(project):
    project.set_model("mixtral")
    settings = {
        "loss": {"router_aux_loss_coef": COEFFICIENT},
        "optimizer": {"lr": 0},
        "sampling": {"max_new_tokens": 16},
    }
    with rollmesh.Policy(project.path / "model", dtype="float32", **settings) as policy:
        samples = [policy.encode(row["prompt"], row["completion"]) for row in ROWS]
        named = policy.train(samples, "sft")
        own = policy.train(samples, lambda scores: -torch.cat(scores).mean())
    for name in ("loss", "aux_loss", "grad_norm"):
        assert own[name] == pytest.approx(named[name], rel=1e-5)


def test_a_model_without_experts_is_refused(project):
    assert "`loss.router_aux_loss_coef` needs a native model with experts" in project.refusal(
        BALANCED
    )
