"""`rollmesh.Policy`, with which users write their own training loops."""

import copy
import itertools
import subprocess
import sys

import pytest
import torch
import transformers

import rollmesh
import tiny
import truth

SAMPLING = {"temperature": 0.8, "top_k": 20}
SETTINGS = {
    "device": "cpu",
    "dtype": "float32",
    "max_prompt_tokens": 16,
    "sampling": SAMPLING | {"max_new_tokens": 12},
    "optimizer": {"name": "sgd", "lr": 0.2},
}


def open_policy(project, **settings):
    return rollmesh.Policy(project.path / "model", **SETTINGS | settings)


def scores_of(model, sample, sampler=None):
    logged = {"prompt_ids": sample.prompt_ids, "completion_ids": sample.completion_ids}
    if sampler is None:
        return truth.log_probs(model, logged, truth.kept_ids(model, logged, tiny.VOCABULARY))
    kept = truth.kept_ids(sampler, logged, tiny.KNOWN_IDS, **SAMPLING)
    return truth.log_probs(model, logged, kept, SAMPLING["temperature"])


def own_loss(log_probs):
    """A custom loss that couples samples, including those of different prompts."""
    return (
        torch.stack([each.mean() for each in log_probs]).logsumexp(0)
        + log_probs[0][0] * log_probs[-1][-1]
    )


@pytest.mark.parametrize(
    "placement",
    [
        "auto",
        {
            "train": {"dp": 2, "pp": 2, "offload": True},
            "generate": {"workers": [3, 0], "tp": 2, "offload": True},
            "reference": {"offload": True},
        },
    ],
    ids=["one worker", "dp 2 x pp 2"],
)
def test_a_loop_that_samples_scores_trains_and_saves_matches_torch(project, placement):
    model, start = project.model, copy.deepcopy(project.model)
    optimizer = torch.optim.SGD(model.parameters())

    def check(metrics, loss):
        truth.assert_logged(metrics, [truth.descend(optimizer, loss, 0.2, 1.0)])

    with open_policy(project, placement=placement, reference=True) as policy:
        given = [policy.encode("1 2", " 3"), policy.encode("1 2", " 4 5")]
        assert given[0].completion_ids == [*tiny.encode(" 3"), tiny.EOS]
        check(
            policy.train(given, "sft"),
            -torch.cat([scores_of(model, each) for each in given]).mean(),
        )
        gains = [(scores_of(model, each) - scores_of(start, each).detach()).sum() for each in given]
        check(
            policy.train(given, "dpo"), -torch.nn.functional.logsigmoid(0.1 * (gains[0] - gains[1]))
        )

        samples = list(itertools.chain(*policy.sample(["a", "b"], 3)))
        sampler = copy.deepcopy(model)
        for reference, expected in ((False, model), (True, start)):
            theirs = [scores_of(expected, each, sampler) for each in samples]
            torch.testing.assert_close(
                policy.score(samples, reference=reference), theirs, rtol=0, atol=1e-4
            )
        check(
            policy.train(samples, own_loss),
            own_loss([scores_of(model, each, sampler) for each in samples]),
        )

        losses = []
        for index, sample in enumerate(samples):
            sample.advantage = index - 2.5 if index else torch.arange(len(sample.mask))
            ratio = (scores_of(model, sample, sampler) - torch.tensor(sample.logprobs)).exp()
            losses.append(
                -torch.minimum(ratio * sample.advantage, ratio.clamp(0.8, 1.2) * sample.advantage)
            )
        check(policy.train(samples, "grpo"), torch.cat(losses).mean())
        policy.save(project.path / "saved")
    truth.assert_same_change(
        transformers.AutoModelForCausalLM.from_pretrained(project.path / "saved"), model, start
    )


@pytest.mark.quick
def test_wrong_use_is_named_and_harms_nothing(project):
    with pytest.raises(rollmesh.InputError, match="nearest is `optimizer`"):
        open_policy(project, optimiser={})
    with open_policy(project, lora={"rank": 2}) as policy:
        (drawn,) = policy.sample(["a"], 2)
        given = [policy.encode("a", "b")] * 2
        for use, message in (
            (lambda: policy.sample("a"), "a list of prompts"),
            (lambda: policy.sample(["a" * 20]), "max_prompt_tokens"),
            (lambda: policy.train([drawn]), "a flat list"),
            (lambda: policy.train(drawn), "`advantage`"),
            (lambda: policy.train(given), "as `sample` drew them"),
            (lambda: policy.train(given, "dpo"), "reference=True"),
            (lambda: policy.train(given, lambda _: 1.0), "one number"),
            (lambda: policy.score([rollmesh.Sample([1], [999], [True])]), "an id outside"),
            (lambda: policy.save(project.path), "already holds"),
        ):
            with pytest.raises(rollmesh.InputError, match=message):
                use()
        assert [each.tolist() for each in policy.score(drawn)] == [each.logprobs for each in drawn]
        policy.save(project.path / "saved")
    assert (project.path / "saved/adapter/adapter_config.json").is_file()
    with pytest.raises(rollmesh.InputError, match="closed"):
        policy.sample(["a"])


def test_a_program_that_never_closes_its_policy_still_ends(project):
    code = f"import rollmesh; p = rollmesh.Policy('model', **{SETTINGS}); p.sample(['a'])"
    subprocess.run([sys.executable, "-c", code], cwd=project.path, check=True, timeout=120)
