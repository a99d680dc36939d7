"""Every family against transformers."""

import json

import pytest
import safetensors.torch
import torch
import transformers

import tiny
import truth
from rollmesh._engine import core
from rollmesh.distributed.launch import open_thread_worker
from rollmesh.models import pretrained, tensor_files

KERNELS = core.available_kernels(torch.device("cpu"))
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
BACK_ENDS = [*(("cpu", name) for name in KERNELS), pytest.param("cuda", "auto", marks=NEEDS_GPU)]


def our_logits(model, ids, device="cpu", kernels="auto", bfloat16=False):
    source = pretrained.Pretrained(str(model))
    with open_thread_worker() as workers:
        core.open_devices(core.WorkerGroup(workers.pool), device, kernels)
        hosted = core.HostedModel(
            workers.pool, "policy", source.model, core.Placement(), bfloat16, trainable=False
        )
        with source.open_weights() as weights:
            hosted.load(weights, 0)
        return hosted.logits(ids).float().cpu()


@torch.no_grad()
def their_logits(model, ids):
    return model(torch.tensor([ids])).logits[0]


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(("device", "kernels"), BACK_ENDS)
def test_logits(project, family, device, kernels):
    project.set_model(family)
    ids = tiny.encode(tiny.ALPHABET * 3)
    expected = their_logits(project.model, ids)
    for bfloat16, tolerance in ((False, 1e-5), (True, 5e-2)):
        logits = our_logits(project.path / "model", ids, device, kernels, bfloat16)
        assert truth.relative_error(logits, expected) < tolerance


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(("device", "kernels"), BACK_ENDS)
def test_grpo_gradient(project, family, device, kernels):
    project.set_model(family)
    # One step of plain SGD, so large that the weights' own rounding is lost in it.
    rate = 1024
    run = project.train(
        f"optimizer={{name: sgd, lr: {rate}, max_grad_norm: 0}}",
        f"device={device}",
        f"kernels={kernels}",
    )
    maths = truth.Maths()
    loss = maths.policy_loss(project.model, maths.prepare(run.samples, lambda _: project.model))
    loss.backward()

    trained = dict(run.model().named_parameters())
    norm = torch.cat([p.grad.flatten() for p in project.model.parameters()]).norm().item()
    for name, start in project.model.named_parameters():
        error = ((start - trained[name]) / rate - start.grad).norm()
        # The second term is for a key's bias, whose true gradient is zero.
        assert error < 1e-4 * start.grad.norm() + 1e-7 * norm, name
    assert run.metrics[0]["grad_norm"] == pytest.approx(norm, rel=1e-5)
    assert run.metrics[0]["loss"] == pytest.approx(loss.item(), abs=1e-5)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_logits_of_a_real_checkpoint(name):
    text = "The mill by the river ground 12 sacks of wheat on Monday and 30 on Tuesday. " * 8
    ids = transformers.AutoTokenizer.from_pretrained(name)(text).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert truth.relative_error(our_logits(name, ids), their_logits(model, ids)) < 1e-4


@pytest.mark.parametrize("family", ["llama3", "gpt2"])
def test_sharded_weights_load_and_save(project, family, monkeypatch):
    project.set_model(family)
    (project.path / "model/model.safetensors").unlink()
    project.model.save_pretrained(project.path / "model", max_shard_size="20KB")
    monkeypatch.setattr(tensor_files, "_SHARD_BYTES", 30_000)
    run = project.train("optimizer.lr=0")
    assert len(list((run.path / "model").glob("model-*.safetensors"))) > 2
    torch.testing.assert_close(run.model().state_dict(), project.model.state_dict(), rtol=0, atol=0)


def test_save_dtype(project):
    saved = project.train("optimizer.lr=0", "save_dtype=bfloat16").model()
    assert saved.dtype == torch.bfloat16
    # Rounding is stochastic, to either neighbour.
    torch.testing.assert_close(
        saved.float().state_dict(), project.model.state_dict(), rtol=2**-7, atol=0
    )


def test_an_older_config_gives_the_same_logits(project):
    project.set_model("llama3")
    path = project.path / "model/config.json"
    config = json.loads(path.read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    path.write_text(json.dumps(config))
    ids = tiny.encode(tiny.ALPHABET)
    assert (
        truth.relative_error(our_logits(path.parent, ids), their_logits(project.model, ids)) < 1e-5
    )


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("llama", {"model_type": "mixtral"}, "model_type is mixtral"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ("llama", {"hidden_act": "relu"}, "hidden_act is relu"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (
            "qwen2",
            {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}},
            "yarn",
        ),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("llama", {"num_hidden_layers": 3}, "lack model.layers.2"),
        ("llama", {"num_hidden_layers": 1}, "hold model.layers.1"),
        ("llama", {"intermediate_size": 50}, "has shape [52, 40]"),
        ("llama3", {"tie_word_embeddings": True}, "lm_head.weight differs"),
    ],
)
def test_what_we_do_not_compute_is_refused_by_name(project, family, change, named):
    project.set_model(family)
    project.edit_json("config.json", **change)
    assert named in project.refusal()


def test_unusable_weights_are_refused(project):
    path = project.path / "model/model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    safetensors.torch.save_file({name: t.to(torch.int8) for name, t in tensors.items()}, path)
    assert "stored as I8" in project.refusal()
    path.write_bytes(path.read_bytes()[:-100])
    assert "model.safetensors is damaged" in project.refusal()
    path.rename(path.with_name("pytorch_model.bin"))
    assert "Pickled weights are not read" in project.refusal()


def test_a_missing_model_or_tokenizer_is_refused(project):
    assert "no such folder" in project.refusal(f"model={project.path / 'nothing'}")
    assert "no config.json" in project.refusal(f"model={project.path}")
    for path in (project.path / "model").glob("tokenizer*"):
        path.unlink()
    assert "tokenizer" in project.refusal()
