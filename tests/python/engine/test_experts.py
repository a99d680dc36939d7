"""Mixtures of experts: their routes, checkpoint formats, adapters and metrics."""

import copy
import json
import re

import peft
import pytest
import safetensors.torch
import torch

import rollmesh
import tiny
import truth
from hosted import our_logits
from projects import PLAIN_STEP

LORA = "lora={rank: 3, alpha: 5}"
IDS = tiny.encode(tiny.ALPHABET)
MIXED = (
    "placement={train: {workers: [0, 1, 2, 3, 4, 5], dp: 2, tp: 3, shard_weights: true}, "
    "generate: {workers: [4, 5, 6, 7], tp: 2, pp: 2}}"
)


def read_shapes(folder):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    return {name: tensor.shape for name, tensor in tensors.items()}


def assert_logits_of(model, logits):
    assert truth.relative_error(logits, model(torch.tensor([IDS])).logits[0]) < 1e-5


def with_adapter(model, run):
    return peft.PeftModel.from_pretrained(copy.deepcopy(model), run.path / "adapter").eval()


@pytest.mark.parametrize(
    "settings",
    [
        {"norm_topk_prob": False, "mlp_only_layers": [], "hidden_act": "gelu_pytorch_tanh"},
        {"decoder_sparse_step": 2, "num_hidden_layers": 4, "num_experts_per_tok": 1},
        {"use_sliding_window": True, "sliding_window": 4, "attention_bias": True},
    ],
)
def test_qwen3_moes_options_give_the_logits_of_transformers(project, settings):
    project.set_model("qwen3_moe", settings)
    assert_logits_of(project.model, our_logits(project.path / "model", ids=IDS))


@pytest.mark.parametrize("is_original", [True, False], ids=["original names", "module names"])
@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_either_checkpoint_format_trains_in_a_mixed_layout_and_is_kept(
    project, workers, family, is_original
):
    project.set_model(family)
    source = project.path / "model"
    project.model.save_pretrained(source, save_original_format=is_original)
    assert any("gate_up_proj" in name for name in read_shapes(source)) != is_original
    run = project.train(PLAIN_STEP, MIXED, on=workers)
    assert run.metrics[0]["logprob_gap"] == 0
    assert read_shapes(run.path / "model") == read_shapes(source)
    truth.replay(run, project.model, torch.optim.SGD(project.model.parameters()), max_norm=1e9)


@pytest.mark.parametrize(
    ("family", "is_original"), [("qwen3_moe", True), ("qwen3_moe", False), ("granitemoe", True)]
)
def test_adapters_of_experts_merge_and_serve_as_in_peft(project, workers, family, is_original):
    project.set_model(family)
    source = project.path / "model"
    project.model.save_pretrained(source, save_original_format=is_original)
    run = project.train(LORA, "steps=2", "optimizer.lr=0.05", MIXED, on=workers)
    assert [step["logprob_gap"] for step in run.metrics] == [0, 0]
    adapted = with_adapter(project.model, run)
    assert_logits_of(adapted, our_logits(source, ids=IDS, adapter=run.path / "adapter"))
    assert read_shapes(run.path / "model") == read_shapes(source)
    merged, start = run.model().state_dict(), project.model.state_dict()
    torch.testing.assert_close(merged, adapted.merge_and_unload().state_dict())
    changed = {name.rpartition(".")[2] for name in start if not merged[name].equal(start[name])}
    assert changed == {"weight", "gate_up_proj", "down_proj"}


def test_a_lora_run_resumes_from_pefts_layout(project):
    project.set_model("mixtral")
    settings = (LORA, "optimizer.lr=0.05", "checkpoint.every=1")
    unbroken, first = project.train(*settings, "steps=2"), project.train(*settings)
    rollmesh.train(project.recipe, [*settings, "steps=2", "device=cpu", f"output={first.path}"])
    assert torch.equal(first.change(project.model), unbroken.change(project.model))


def test_the_experts_can_be_left_out_of_an_adapter(project):
    project.set_model("qwen3_moe")
    run = project.train(LORA, "lora.experts=false", "optimizer.lr=0.05")
    merged, start = run.model().state_dict(), project.model.state_dict()
    changed = {name for name in start if not merged[name].equal(start[name])}
    assert changed == {name for name in start if name.endswith("_proj.weight")}
    assert_logits_of(with_adapter(project.model, run), our_logits(run.path / "model", ids=IDS))


def save_peft_adapter(project, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, init_lora_weights=False, **settings)
    model = peft.get_peft_model(copy.deepcopy(project.model), config).eval()
    model.save_pretrained(project.path / "adapter")
    return model


@pytest.mark.parametrize(
    "targets",
    [["gate_up_proj"], ["0.mlp.experts.down_proj", "0.mlp.experts.gate_up_proj", "down_proj"]],
)
def test_pefts_adapter_of_some_expert_weights_computes_what_peft_does(project, targets):
    project.set_model("mixtral")
    model = save_peft_adapter(project, target_modules=[], target_parameters=targets)
    logits = our_logits(project.path / "model", ids=IDS, adapter=project.path / "adapter")
    assert_logits_of(model, logits)


@pytest.mark.parametrize(
    ("family", "targets", "use_rslora"),
    [("qwen3_moe", "gate_proj up_proj down_proj", False), ("mixtral", "w1 w2 w3", True)],
)
def test_pefts_usual_adapter_has_twice_the_rank_on_fused_experts(
    project, family, targets, use_rslora
):
    project.set_model(family)
    model = save_peft_adapter(
        project, target_modules=["q_proj", *targets.split()], use_rslora=use_rslora
    )
    assert list(model.peft_config["default"].rank_pattern.values()) == [4]
    assert_logits_of(model, our_logits(project.path / "model", project.path / "adapter", ids=IDS))


def test_an_adapter_of_the_router_or_of_another_rank_is_refused(project):
    project.set_model("mixtral")
    model, adapter = project.path / "model", project.path / "adapter"
    save_peft_adapter(project, target_modules=["q_proj"], target_parameters=["gate.weight"])
    with pytest.raises(rollmesh.InputError, match=r"mlp\.gate\.lora_A\.weight, which is no"):
        our_logits(model, ids=IDS, adapter=adapter)
    save_peft_adapter(project, target_modules=[], target_parameters=["down_proj"])
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"r": 3}))
    with pytest.raises(rollmesh.InputError, match=r"experts\.lora_A\.weight has shape"):
        our_logits(model, ids=IDS, adapter=adapter)


def test_a_missing_expert_and_too_many_choices_are_refused_by_name(project):
    project.set_model("mixtral")
    path, name = project.path / "model/model.safetensors", "1.block_sparse_moe.experts.3.w3.weight"
    tensors = safetensors.torch.load_file(path)
    del tensors[f"model.layers.{name}"]
    safetensors.torch.save_file(tensors, path)
    assert re.search(f"lack .*{name}", project.refusal())
    project.edit_json("config.json", num_experts_per_tok=9)
    assert "num_experts_per_tok is 9" in project.refusal()


def test_the_load_metrics_count_each_trained_token_once(project, workers):
    experts = 24
    project.set_model("mixtral", {"num_local_experts": experts})
    rows = [{"prompt": "ab", "completion": "cde"}, {"prompt": "f", "completion": "g h"}]
    project.set_rows(rows)
    settings = ("algorithm=sft", "reward=null", "batch.rows=2", PLAIN_STEP)
    run = project.train(*settings)
    # A row's last token, the end token, is never an input.
    texts = [[tiny.BOS, *tiny.encode(row["prompt"] + row["completion"])] for row in rows]
    assert run.metrics[0]["trained_tokens"] == sum(map(len, texts))
    logits = [project.model(torch.tensor([ids]), output_router_logits=True) for ids in texts]
    counts = torch.stack(
        [
            torch.cat(layer).topk(2).indices.flatten().bincount(minlength=experts).double()
            for layer in zip(*(each.router_logits for each in logits), strict=True)
        ]
    )
    layout = "placement.train={dp: 2, tp: 2, pp: 2, recompute: true}"
    for metrics in (run.metrics[0], project.train(*settings, layout, on=workers).metrics[0]):
        assert metrics["expert_imbalance"] == pytest.approx(
            (counts.amax(1) / counts.mean(1)).mean()
        )
        assert metrics["unused_experts"] == pytest.approx((counts == 0).double().mean())
