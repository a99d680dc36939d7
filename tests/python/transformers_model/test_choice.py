"""Which implementation computes a model, and which ways of running it the probes allow."""

import json

import pytest
import torch

import other_families
import rollmesh
import truth
from rollmesh.config.recipe_file import load_recipe
from rollmesh.models.transformers_pretrained import open_pretrained
from rollmesh.planning.clusters import ClusterSpec
from rollmesh.planning.job import Job, ResumedChoices
from rollmesh.trainer.dry_run import run_plan
from rollmesh.transformers_model.description import OWN_CLASSIFIER

pytestmark = pytest.mark.usefixtures("private_modules")

CUSTOM_CODE = """
import functools, os, pathlib, torch, transformers
from .mixing import mix

pathlib.Path({marks!r}, str(os.getpid())).touch()


class OwnConfig(transformers.LlamaConfig):
    model_type = "own"


class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_hook(lambda _, __, hidden: mix(hidden))

    @functools.wraps(transformers.LlamaForCausalLM.forward)
    def forward(self, *arguments, **keywords):
        output = super().forward(*arguments, **keywords)
        output.logits = {logits}
        return output
"""
# No cache of the model's holds this running mean, so it would leak between packed sequences.
RUNNING_MEAN = "x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None]"

# As in DeepSeek's and Kimi's own code, evaluation mode takes a path that records no gradients.
EXPERTS_CODE = """

class Experts(torch.nn.Module):
    def __init__(self, expert):
        super().__init__()
        self.expert = expert

    def forward(self, x):
        assert not self.training
        return self.{method}(x)

    @torch.no_grad()
    def {method}(self, x):
        return self.expert(x)


class OwnModel(OwnModel):
    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].mlp = Experts(self.model.layers[0].mlp)
"""


def write_custom_model(project, mix="x", logits="output.logits"):
    folder, marks = project.path / "model", project.path / "marks"
    marks.mkdir()
    (folder / "own.py").write_text(CUSTOM_CODE.format(marks=str(marks), logits=logits))
    (folder / "mixing.py").write_text(f"import torch\n\ndef mix(x):\n    return {mix}\n")
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    project.edit_json(
        "config.json", model_type="own", architectures=["OwnModel"], auto_map=auto_map
    )
    return marks


def describe(folder, family, **settings):
    other_families.make_config(family, **settings).save_pretrained(folder)
    return open_pretrained(str(folder), model_impl="transformers").description


@pytest.mark.parametrize(
    ("family", "settings", "way"),
    [
        ("starcoder2", {"sliding_window": 100}, [100] * 4),
        ("minicpm3", {}, [0] * 4),  # its keys are larger than its values
        ("gemma2", {}, "padded"),  # it caps attention's scores
        # No probe is as long as a chunk. The temperature of attention follows the cache's length.
        ("llama4_text", {"attention_chunk_size": 64, "attn_temperature_tuning": False}, "padded"),
        ("llama4_text", {"attention_chunk_size": 64}, "equal"),
        ("mpt", {}, "padded"),  # it has ALiBi
        ("bamba", {}, "padded"),  # it is a hybrid
        ("roberta", {}, "equal"),  # it numbers positions in its own way
        ("rwkv", {}, "none"),  # its decoding step is wrong for a batch
    ],
)
def test_the_probes_choose_the_fastest_way_that_is_right(tmp_path, family, settings, way):
    found = describe(tmp_path, family, **settings)
    assert way == (
        found.own_cache.batching if found.own_cache else [each.window for each in found.attention]
    )
    assert found.attention or found.own_cache.argument


@pytest.mark.parametrize(
    ("base", "saved_as"), [(32, "MiniCPM3ForSequenceClassification"), (8, OWN_CLASSIFIER)]
)
def test_a_classifier_class_must_score_the_heads_input(tmp_path, base, saved_as):
    # Only the language model divides its hidden states by hidden_size / dim_model_base.
    assert describe(tmp_path, "minicpm3", dim_model_base=base).classifier_class == saved_as


def test_a_large_model_is_probed_and_planned_without_its_weights(project):
    sizes = {"hidden_size": 8192, "intermediate_size": 22528, "vocab_size": 256000}
    found = describe(project.path / "model", "cohere", logit_scale=0.125, **sizes)
    assert found.attention
    assert found.logit_scale == pytest.approx(0.125)
    plan = run_plan(load_recipe(project.recipe, ["plan.prompt_tokens=64"]), "1x8xH100", None)
    assert {(call["tp"], call["pp"]) for call in plan["placement"].values()} == {(1, 1)}
    assert not plan["is_exact"]
    assert plan["peak_memory_gib"] > 8192 * 256000 * 8 / 2**30


@pytest.mark.parametrize("key", ["tp: 2", "pp: 2", "ep: 2", "shard_weights: true"])
def test_a_split_other_than_dp_is_refused_by_name(project, key):
    settings = ["model_impl=transformers", "plan.prompt_tokens=8", f"placement.train={{{key}}}"]
    with pytest.raises(rollmesh.InputError, match=key.partition(":")[0]):
        run_plan(load_recipe(project.recipe, settings), "1x2xH100", None)


def test_auto_takes_transformers_for_a_feature_that_is_not_native_and_says_so_once(project, capfd):
    project.set_model("llama", {"hidden_act": "relu"})
    assert "hidden_act is relu" in project.refusal("model_impl=native")
    run = project.train("optimizer={name: sgd, lr: 0.1}")
    said = capfd.readouterr().err
    assert said.count("transformers computes") == 1
    assert "because config.json: hidden_act is relu" in said
    truth.replay(run, project.model, torch.optim.SGD(project.model.parameters()))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"hidden_act": "nonsense"}, "hidden_act is nonsense"),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3"),
        ({"num_hidden_layers": 10**6}, "num_hidden_layers is 1000000"),
        ({"model_type": "nonsense"}, "nonsense"),
        ({"model_type": "bert", "architectures": None}, "depends on later tokens"),
    ],
)
def test_a_broken_config_still_gets_its_error(project, change, named):
    project.edit_json("config.json", **change)
    with pytest.raises(rollmesh.InputError, match=named):
        open_pretrained(str(project.path / "model"), model_impl="auto")


@pytest.mark.parametrize("model_type", ["own", "llama"])
def test_custom_code_is_not_run_without_trust(project, model_type):
    marks = write_custom_model(project)
    project.edit_json("config.json", model_type=model_type)
    assert "trust_remote_code" in project.refusal()
    assert not list(marks.iterdir())


def test_trusted_code_trains_without_leaking_state_and_is_saved(project):
    import transformers

    write_custom_model(project, RUNNING_MEAN, "3 * output.logits")
    run = project.train("trust_remote_code=true", "optimizer={name: sgd, lr: 0.1}")
    start, trained = (
        transformers.AutoModelForCausalLM.from_pretrained(path / "model", trust_remote_code=True)
        for path in (project.path, run.path)
    )
    run.model = lambda: trained
    truth.replay(run, start, torch.optim.SGD(start.parameters()))
    assert json.loads((run.path / "model/config.json").read_text())["architectures"] == ["OwnModel"]


def test_logits_that_the_head_cannot_compute_are_refused(project):
    write_custom_model(project, logits="output.logits.relu()")
    assert "changes its logits" in project.refusal("trust_remote_code=true")


def describe_custom_experts(project, method):
    write_custom_model(project)
    with (project.path / "model/own.py").open("a") as code:
        code.write(EXPERTS_CODE.format(method=method))
    name = str(project.path / "model")
    return open_pretrained(name, model_impl="auto", trust_remote_code=True).description


def test_experts_behind_moe_infer_get_gradients(project):
    roles = {
        each.engine_name: each.role
        for each in describe_custom_experts(project, "moe_infer").tensors
    }
    # Only a layer whose output needs a gradient gets this role.
    assert roles["model.layers.0.mlp.expert.up_proj.weight"] == "linear"


def test_weights_that_would_get_no_gradient_are_refused_by_name(project):
    with pytest.raises(rollmesh.InputError, match=r"0\.mlp\.expert\.gate_proj with gradients off"):
        describe_custom_experts(project, "other")


def test_layers_that_are_differentiated_only_in_their_last_repetition_train(tmp_path):
    assert any(each.role == "linear" for each in describe(tmp_path, "hrm_text").tensors)


def test_an_indexer_needs_no_gradient(tmp_path):
    assert any("indexer" in each.engine_name for each in describe(tmp_path, "deepseek_v32").tensors)


PHI3_CODE = {"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}}


def test_the_usual_auto_map_of_a_family_hides_no_other_cause(project):
    project.set_model("phi3")
    project.edit_json("config.json", hidden_act="relu", **PHI3_CODE)
    name = str(project.path / "model")
    assert (
        "because config.json: hidden_act is relu" in open_pretrained(name, model_impl="auto").notice
    )
    project.edit_json("config.json", hidden_act="silu", quantization_config={"quant_method": "awq"})
    for model_type in ("phi3", "llama"):
        project.edit_json("config.json", model_type=model_type)
        with pytest.raises(rollmesh.InputError, match="quant_method is awq"):
            open_pretrained(name, model_impl="auto")


def test_the_usual_auto_map_of_a_family_needs_trust_with_another_class(project):
    project.set_model("phi3")
    project.edit_json("config.json", architectures=["OwnModel"], **PHI3_CODE)
    with pytest.raises(rollmesh.InputError, match="trust_remote_code"):
        open_pretrained(str(project.path / "model"), model_impl="auto")


def test_trusted_code_that_has_no_language_model_is_not_said_to_lack_trust(project):
    project.edit_json("config.json", auto_map={"AutoModel": "own.OwnBody"})
    name, cause = str(project.path / "model"), "`auto_map` has no AutoModelForCausalLM"
    assert cause in open_pretrained(name, model_impl="auto", trust_remote_code=True).notice
    project.edit_json("config.json", model_type="own")
    with pytest.raises(rollmesh.InputError, match=cause):
        open_pretrained(name, model_impl="auto", trust_remote_code=True)


def test_a_resumed_run_says_why_it_keeps_transformers(project, capfd):
    Job(
        load_recipe(project.recipe, []),
        ClusterSpec("1x1xH100"),
        ResumedChoices(model_impl="transformers"),
    )
    assert "because the run began with it" in capfd.readouterr().err
