"""Loading and saving a model folder, and refusing one that cannot be used."""

import pytest
import safetensors.torch
import torch

from rollmesh.models import tensor_files


@pytest.mark.quick
@pytest.mark.parametrize("family", ["llama3", "gpt2"])
def test_sharded_weights_load_and_save(project, family, monkeypatch):
    project.set_model(family)
    (project.path / "model/model.safetensors").unlink()
    project.model.save_pretrained(project.path / "model", max_shard_size="20KB")
    monkeypatch.setattr(tensor_files, "_SHARD_BYTES", 30_000)
    run = project.train("optimizer.lr=0")
    assert len(list((run.path / "model").glob("model-*.safetensors"))) > 2
    torch.testing.assert_close(run.model().state_dict(), project.model.state_dict(), rtol=0, atol=0)


def test_save_dtype_rounds_the_saved_weights(project):
    saved = project.train("optimizer.lr=0", "save_dtype=bfloat16").model()
    assert saved.dtype == torch.bfloat16
    # Rounding is stochastic, to either neighbour.
    torch.testing.assert_close(
        saved.float().state_dict(), project.model.state_dict(), rtol=2**-7, atol=0
    )


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("llama", {"model_type": "falcon"}, "model_type is falcon"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ("llama", {"hidden_act": "relu"}, "hidden_act is relu"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (
            "qwen2",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}},
            "dynamic",
        ),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("llama", {"num_hidden_layers": 3}, "lack model.layers.2"),
        ("llama", {"num_hidden_layers": 1}, "hold model.layers.1"),
        ("llama", {"intermediate_size": 50}, "has shape [52, 40]"),
        ("llama3", {"tie_word_embeddings": True}, "lm_head.weight differs"),
    ],
)
def test_an_unsupported_or_inconsistent_model_is_refused_by_name(project, family, change, named):
    project.set_model(family)
    project.edit_json("config.json", **change)
    assert named in project.refusal("model_impl=native")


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
