"""Rewards from models, against transformers."""

import pytest
import torch
import transformers

import other_families
import rollmesh
import tiny
from rollmesh.config.recipe_file import load_recipe
from rollmesh.distributed.classifier import ClassifierSource, open_classifier
from rollmesh.planning.clusters import ClusterSpec
from rollmesh.planning.job import Job
from rollmesh.rewards.models import open_reward_models

# The reward model's tokenizer gives the characters other ids than the policy's does.
ALPHABET = tiny.ALPHABET[::-1]


def save_judge(project, model, **tokenizer):
    model.save_pretrained(project.path / "judge")
    tokenizer = tiny.make_tokenizer(alphabet=ALPHABET, **tokenizer)
    tokenizer.save_pretrained(project.path / "judge")
    return tokenizer


def make_bert(labels):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=tiny.VOCABULARY,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        initializer_range=0.5,
        max_position_embeddings=40,
        id2label=dict(enumerate(labels)),
    )
    return transformers.BertForSequenceClassification(config).eval()


def logits_of(model, ids):
    return model(torch.tensor([ids])).logits[0].tolist()


@pytest.mark.parametrize(
    ("family", "is_chat"), [("mistral", False), ("mistral", True), ("gemma3", False)]
)
def test_a_reward_model_of_a_supported_family_matches_transformers(project, train, family, is_chat):
    judge = tiny.make_classifier(tiny.make_model(family))
    tokenizer = save_judge(project, judge)
    project.set_rows([{"prompt": "hi"}, {"prompt": "1 2"}])
    run = train(f"reward.model={project.path / 'judge'}", f"data.chat={is_chat}")
    for sample in run.samples:
        prompt, completion = ("hi", "1 2")[sample["row"]], sample["completion"]
        text = (
            f"user:{prompt}\nassistant:{completion}\n" if is_chat else f"{prompt}{completion}</s>"
        )
        assert sample["reward"] == pytest.approx(
            logits_of(judge, tokenizer(text).input_ids)[0], abs=1e-4
        )


def test_a_reward_model_with_longrope_scores_short_texts_as_transformers_does(project, train):
    judge = tiny.make_classifier(tiny.make_model("phi3", pad_token_id=tiny.PAD))
    tokenizer = save_judge(project, judge, template=None)
    project.set_rows([{"prompt": "hi"}])
    for sample in train(f"reward.model={project.path / 'judge'}", "batch.rows=1").samples:
        expected = logits_of(judge, tokenizer(f"hi{sample['completion']}").input_ids)[0]
        assert sample["reward"] == pytest.approx(expected, abs=1e-4)


def test_any_other_classifier_can_be_combined_with_a_reward_function(project, train, capfd):
    judge = make_bert(["bad", "good", "odd"])
    tokenizer = save_judge(project, judge, template=None)
    model = f"{{model: {project.path / 'judge'}, label: good, weight: 2}}"
    run = train(f"reward=[{project.path / 'reward.py'}:score, {model}]", "batch.rows=5")
    for sample in run.samples:
        ids = tokenizer(sample["prompt"].removeprefix("<s>") + sample["completion"]).input_ids
        expected = sum(sample["completion_ids"]) % 7 + 2 * logits_of(judge, ids[:40])[1]
        assert sample["reward"] == pytest.approx(expected, abs=1e-4)
    assert {"reward/score", "reward/judge"} <= run.metrics[0].keys()
    assert "reads only the first 40 tokens" in capfd.readouterr().err


def test_an_unusable_reward_model_is_refused(project):
    judge = f"reward.model={project.path / 'judge'}"
    assert "does not load" in project.refusal(judge)
    assert "is no sequence classifier" in project.refusal(f"reward.model={project.path / 'model'}")
    save_judge(project, make_bert(["bad", "good", "odd"]))
    assert "the labels bad, good, odd" in project.refusal(judge)
    assert "the labels bad, good, odd" in project.refusal(judge, "reward.label=nice")
    save_judge(project, tiny.make_classifier(project.model))
    assert "writes no text" in project.refusal(f"model={project.path / 'judge'}")


def classify_on_a_worker(folder, ids):
    return open_classifier(ClassifierSource(str(folder)).to_text(), torch.device("cpu"))([ids])[0]


def test_a_classifiers_config_chooses_no_kernel(project):
    judge, ids = make_bert(["good"]), [5, 6, 7]
    save_judge(project, judge)
    project.edit_json("../judge/config.json", attn_implementation="some_kernel")
    recipe = load_recipe(project.recipe, [f"reward.model={project.path / 'judge'}"])
    assert open_reward_models(Job(recipe, ClusterSpec("1x1xH100")), recipe)
    assert classify_on_a_worker(project.path / "judge", ids) == pytest.approx(
        logits_of(judge, ids), abs=1e-4
    )


def test_a_classifier_caps_its_attention_as_it_does_in_training(project):
    sizes = {"attn_logit_softcapping": 0.05, "initializer_range": 0.5, "num_labels": 1}
    config = other_families.make_config("gemma2", attn_implementation="eager", **sizes)
    judge, ids = transformers.Gemma2ForSequenceClassification(config).eval(), [5, 6, 7, 8]
    save_judge(project, judge)
    assert classify_on_a_worker(project.path / "judge", ids) == pytest.approx(
        logits_of(judge, ids), abs=1e-4
    )


CUSTOM_CLASSIFIER = """
import transformers


class OwnConfig(transformers.BertConfig):
    model_type = "own"


class OwnForSequenceClassification(transformers.{family}ForSequenceClassification):
    config_class = {config}

    def forward(self, **arguments):
        output = super().forward(**arguments)
        output.logits = output.logits + 100
        return output
"""


@pytest.mark.usefixtures("private_modules")
@pytest.mark.parametrize(("family", "model_type"), [("Bert", "own"), ("Llama", "llama")])
def test_a_classifiers_own_code_runs_only_with_trust(project, family, model_type):
    judge = make_bert(["good"]) if family == "Bert" else tiny.make_classifier(project.model)
    save_judge(project, judge, template=None)
    config = "OwnConfig" if model_type == "own" else "transformers.LlamaConfig"
    code = CUSTOM_CLASSIFIER.format(family=family, config=config)
    (project.path / "judge/own.py").write_text(code)
    auto_map = {"AutoModelForSequenceClassification": "own.OwnForSequenceClassification"}
    if model_type == "own":
        auto_map["AutoConfig"] = "own.OwnConfig"
    project.edit_json("../judge/config.json", model_type=model_type, auto_map=auto_map)
    settings = [f"reward.model={project.path / 'judge'}", "batch.rows=1"]
    recipe = load_recipe(project.recipe, settings)
    with pytest.raises(rollmesh.InputError, match=r"judge: .* set `trust_remote_code: true`"):
        open_reward_models(Job(recipe, ClusterSpec("1x1xH100")), recipe)
    if family == "Llama":
        assert project.train(*settings, "trust_remote_code=true").metrics[0]["reward"] > 50
    else:
        recipe = load_recipe(project.recipe, [*settings, "trust_remote_code=true"])
        assert open_reward_models(Job(recipe, ClusterSpec("1x1xH100")), recipe)
