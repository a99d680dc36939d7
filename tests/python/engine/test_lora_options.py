"""The keys of `lora`, and runs that continue an adapter, against PEFT."""

import pytest
import safetensors.torch
import torch

import rollmesh
import truth
from peft_adapters import assert_same_logits, load_adapter, read_config, save_adapter

STEPS = ("steps=2", "loss.kl=0.2", "optimizer={name: sgd, lr: 1}")
SFT = ("algorithm=sft", "reward=null", "optimizer={name: sgd, lr: 1, max_grad_norm: 0}")
ROWS = [{"prompt": "ab" * size, "completion": "cde" * size} for size in range(1, 5)]
TP2_PP2 = "placement.train={dp: 2, tp: 2, pp: 2, recompute: true}"
TRANSFORMERS = "model_impl=transformers"
TABLES = "also_train: [embed_tokens, lm_head]"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(autouse=True)
def in_project(project, monkeypatch):
    monkeypatch.chdir(project.path)


def read_weights(folder):
    return safetensors.torch.load_file(folder / "adapter_model.safetensors")


def replay(run, model):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    truth.replay(run, model, torch.optim.SGD(trained), kl=0.2)


@pytest.mark.parametrize(
    ("family", "lora", "setting", "adapted", "whole"),
    [
        ("qwen2", r"targets: [v_proj, '.*\.1\.mlp\.up_proj'], rslora: true", TP2_PP2, 3, 0),
        ("qwen2", "also_train: [lm_head, layers.0, norm]", TP2_PP2, 7, 14),
        ("llama", f"targets: q_proj, {TABLES}", TP2_PP2, 2, 2),
        ("llama", f"targets: q_proj, {TABLES}, untie: true", "placement.train.dp=1", 2, 2),
        ("gpt2", "targets: attn.c_proj, also_train: [wte, c_fc]", TP2_PP2, 3, 7),
        ("qwen3_moe", "targets: [0.mlp.experts.up_proj, down_proj]", "placement.train.tp=2", 4, 0),
        ("qwen3", "targets: k_proj, also_train: [lm_head, q_norm]", TRANSFORMERS, 2, 3),
    ],
)
def test_chosen_modules_train_as_in_peft(project, workers, family, lora, setting, adapted, whole):
    project.set_model(family)
    project.set_rows(ROWS)
    section = f"lora={{rank: 3, alpha: 5, {lora}}}"
    is_native = setting != TRANSFORMERS
    start = project.train(section, *SFT, "optimizer.lr=0", *[setting] * (not is_native)).path
    run = project.train(section, setting, *STEPS, on=workers if "tp" in setting else None)
    names = read_weights(run.path / "adapter")
    assert sum(".lora_A." in name for name in names) == adapted
    assert len(names) == 2 * adapted + whole
    replay(run, load_adapter(project.model, start / "adapter"))
    assert_same_logits(load_adapter(project.model, run.path / "adapter"), run.model())
    stays_tied = project.model.config.tie_word_embeddings and lora.endswith(TABLES)
    assert run.model().config.tie_word_embeddings == stays_tied


def test_a_convolution_that_trains_whole_is_saved_as_peft_reads_it(project):
    project.set_model("qwen3_next")
    project.set_rows(ROWS)
    run = project.train(*SFT, "lora={targets: o_proj, also_train: conv1d}")
    assert_same_logits(load_adapter(project.model, run.path / "adapter"), run.model())


def test_a_run_continues_pefts_adapter_and_resumes(project, workers):
    start = save_adapter(project, use_rslora=True, modules_to_save=["norm", "lm_head"])
    settings = ("model=adapter", "lora={}", *STEPS)
    run = project.train(*settings, on=workers)
    replay(run, start)
    config = read_config(run.path / "adapter")
    assert config["base_model_name_or_path"] == str(project.path / "model")
    checkpoint = run.path / "checkpoints/step-00000002"
    assert_same_logits(load_adapter(project.model, checkpoint), start)
    assert (checkpoint / "tokenizer.json").is_file()

    # The recipe that the run wrote must leave the rank to the adapter too.
    stopped = project.train(*settings, "steps=1").path
    rollmesh.train(stopped / "recipe.yaml", ["steps=2"])
    torch.testing.assert_close(read_weights(stopped / "adapter"), read_weights(checkpoint))
    project.edit_json("config.json", rms_norm_eps=0.1)
    with pytest.raises(rollmesh.InputError, match=r"have changed \(base/config.json\)"):
        project.train(*settings, f"output={stopped}")


def test_dropout_is_the_same_in_any_placement_and_in_autograd(project, workers):
    # Each row has masks of its own, even where its prompt begins like another.
    project.set_rows([row | {"prompt": "repeat " + row["prompt"]} for row in ROWS])
    # A fused layer drops its input as its first module would alone.
    save_adapter(project, target_modules=["q_proj", "o_proj", "down_proj"], lora_dropout=0.3)

    def train(*settings, on=None):
        run = project.train(*SFT, "model=adapter", "lora={}", "steps=2", *settings, on=on)
        return read_weights(run.path / "adapter")

    expected = train()
    split = train(TP2_PP2, "placement.train.micro_batch_tokens=30", on=workers)
    for weights in (split, train(TRANSFORMERS, "placement.train.recompute=true")):
        torch.testing.assert_close(weights, expected, atol=1e-4, rtol=1e-4)
    plain = train("lora.dropout=0")
    with pytest.raises(AssertionError):
        torch.testing.assert_close(plain, expected, atol=1e-2, rtol=1e-2)


def test_dropout_drops_its_share_and_spares_sampled_completions(project):
    project.set_model("llama", {"intermediate_size": 2000, "num_hidden_layers": 1})
    save_adapter(project, target_modules=["down_proj"], lora_dropout=0.7)
    online = project.train("model=adapter", "lora={}")
    assert online.metrics[0]["logprob_gap"] == 0

    project.set_rows([{"prompt": "a", "completion": "b"}])
    run = project.train(*SFT, "model=adapter", "lora={}", "batch.rows=1")
    before, after = (read_weights(path / "adapter") for path in (project.path, run.path))
    (a,) = (name for name in before if ".lora_A." in name)
    # A column of A stays as it is only if both tokens with a loss have dropped that input.
    unchanged = (before[a] == after[a]).all(0).float().mean()
    assert unchanged == pytest.approx(0.7**2, abs=0.04)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["lora.targets=qproj"], "has qproj, which matches no layer.*layers.N.self_attn.q_proj"),
        (["lora.targets=lm_head"], "has lm_head, which matches no layer"),
        (["lora.also_train=weight"], "has weight, which matches no module.*model.norm"),
        (["lora.also_train=layers"], "names every module"),
        (["lora.also_train=k_proj"], "must name all of them or none"),
        (["model=adapter", "lora.rank=16"], "`lora.rank` is 16, but .* has 2"),
        (["model=adapter", "lora.targets=q_proj"], "`lora.targets` .*N.mlp.down_proj"),
        (["model=adapter", "lora.also_train=norm"], r"`lora.also_train` .* has \[\]"),
    ],
)
def test_wrong_keys_are_refused(project, settings, expected):
    project.set_rows(ROWS)
    save_adapter(project)
    with pytest.raises(rollmesh.InputError, match=expected):
        project.train(*SFT, *settings)
