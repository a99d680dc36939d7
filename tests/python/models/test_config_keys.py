"""A config key that changes what transformers or PEFT computes is honoured or refused."""

import copy
import dataclasses
import json
import re
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

import rollmesh
import tiny
import truth
from hosted import our_logits
from rollmesh.models import config_keys
from rollmesh.models.pretrained import Pretrained

MODEL_TYPES = sorted(
    {model_type for model_type, _ in (tiny.FAMILIES | tiny.VARIANTS | tiny.HYBRIDS).values()}
)
IDS = tiny.encode(tiny.ALPHABET)
# Matches `config.key`, `getattr(config, "key")` and `hasattr(config, "key")` in source code.
READ = re.compile(
    r'(?:get|has)attr\(\s*(?:self\.|layer_)?config,\s*"(\w+)"|\bconfig\.(\w+)\b(?!\()'
)


def assert_as_in(model, logits):
    assert truth.relative_error(logits, model(torch.tensor([IDS])).logits[0]) < 1e-4


def assert_as_in_transformers(folder):
    assert_as_in(transformers.AutoModelForCausalLM.from_pretrained(folder), our_logits(folder))


def refusal(*arguments):
    with pytest.raises(rollmesh.InputError) as caught:
        our_logits(*arguments)
    return str(caught.value)


def save_adapter(project, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 2, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(copy.deepcopy(project.model), config).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn(weight.shape)
    model.save_pretrained(project.path / "adapter")
    return model


def edit_adapter(project, **changes):
    path = project.path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_every_key_of_pefts_config_is_classified_exactly_once():
    for field in dataclasses.fields(peft.LoraConfig):
        assert sum(field.name in table for table in config_keys.ADAPTER_KEYS) == 1, field.name


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_key_that_transformers_declares_or_reads_is_classified_exactly_once(model_type):
    root = Path(transformers.__file__).parent
    module = transformers.CONFIG_MAPPING[model_type].__module__.split(".")[-2]
    files = [f"models/{module}/modeling_{module}.py", "masking_utils.py", "cache_utils.py"]
    read = {"".join(key) for name in files for key in READ.findall((root / name).read_text())}
    kind = transformers.CONFIG_MAPPING[model_type]
    declared = {field.name for field in dataclasses.fields(kind)} | kind.attribute_map.keys()
    # The same source file may hold a multimodal model, which has a config class of its own.
    outer = transformers.CONFIG_MAPPING[module]
    read -= {field.name for field in dataclasses.fields(outer)} - declared
    read -= outer.attribute_map.keys() - declared
    for tower in {f"{module}_vision", f"{module}_audio"} & set(transformers.CONFIG_MAPPING):
        tower_fields = dataclasses.fields(transformers.CONFIG_MAPPING[tower])
        read -= {field.name for field in tower_fields} - declared
    assert {"per_layer_config", "is_causal", "vocab_size"} <= read
    tables = config_keys.list_model_keys(model_type)
    unlisted = {key for key in read | declared if sum(key in table for table in tables) != 1}
    assert {key for key in unlisted if not key.startswith("_")} == set()


def test_a_key_that_a_newer_transformers_declares_is_refused_unless_it_has_its_default(
    project, monkeypatch
):
    class Newer(transformers.LlamaConfig):
        scales_logits: bool = True

    monkeypatch.setitem(transformers.CONFIG_MAPPING._extra_content, "llama", Newer)
    project.edit_json("config.json", scales_logits=True)
    Pretrained(str(project.path / "model"))
    project.edit_json("config.json", scales_logits=False)
    assert "`scales_logits` is false" in refusal(project.path / "model")


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("mistral", "per_layer_config", {"1": {"sliding_window": None}}),
        ("mistral", "attention_chunk_size", 4),
        ("gpt2", "sliding_window", 4),
        ("llama", "sliding_window", 4),
        ("llama", "layer_types", ["full_attention", "sliding_attention"]),
        ("qwen3", "kv_sharing_modes", ["own", "reuse"]),
        ("gemma3", "final_logit_softcapping", -30.0),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "use_bidirectional_attention", True),
        ("llama", "text_config", {"hidden_size": 8}),
        ("llama", "configuration_files", ["config.4.0.0.json"]),
        ("llama", "is_encoder_decoder", True),
        ("llama", "is_causal", False),
        ("llama", "auto_map", {"AutoModelForCausalLM": "modeling.Model"}),
        ("llama", "transformers_weights", "../other/model.safetensors"),
        ("llama", "transformers_weights", "missing.safetensors"),
        ("llama", "transformers_weights", "adapter_model.bin"),
    ],
)
def test_an_unsupported_model_config_key_is_refused_by_name(project, family, key, value):
    project.set_model(family)
    project.edit_json("config.json", **{key: value})
    assert key in refusal(project.path / "model")


def test_harmless_keys_are_ignored_and_a_top_level_rope_key_is_honoured(project):
    project.set_model("llama3")
    stray = {
        "unsloth_fixed": True,
        "transformers.js_config": {"kv_cache_dtype": {"q4f16": "float16"}},
        "is_llama_config": True,
        "sliding_window": None,
        "layer_types": ["full_attention"] * 2,
        "per_layer_config": None,
        "attention_dropout": 0.5,
        "do_sample": True,
    }
    project.edit_json("config.json", **stray, original_max_position_embeddings=8)
    assert_as_in_transformers(project.path / "model")


def test_the_weights_are_those_that_transformers_would_read(project):
    folder = project.path / "model"
    single = (folder / "model.safetensors").read_bytes()
    project.model.model.norm.weight.data *= 2
    project.model.save_pretrained(folder, max_shard_size="20KB")
    (folder / "model.safetensors").write_bytes(single)
    assert_as_in_transformers(folder)
    first = our_logits(folder)
    project.edit_json("config.json", transformers_weights="model.safetensors.index.json")
    assert_as_in_transformers(folder)
    assert not our_logits(folder).allclose(first)
    # The saved model has no index file, so its config must not name one.
    assert_as_in(project.train("optimizer.lr=0").model(), our_logits(folder))

    one, two, *_ = sorted(folder.glob("model-*"))
    both = safetensors.torch.load(one.read_bytes()) | safetensors.torch.load(two.read_bytes())
    safetensors.torch.save_file(both, two)
    assert f"{two.name} is damaged ({one.name} holds" in refusal(folder)


def test_a_folder_with_a_model_and_an_adapter_is_refused(project):
    save_adapter(project).save_pretrained(project.path / "model")
    assert "adapter_config.json beside its model" in refusal(project.path / "model")


@pytest.mark.quick
@pytest.mark.parametrize(
    "settings",
    [
        {"init_lora_weights": "gaussian", "use_rslora": True, "lora_dropout": 0.5},
        {"init_lora_weights": "orthogonal", "exclude_modules": ["k_proj"]},
        {"init_lora_weights": "mica", "target_modules": r".*\.1\..*_proj"},
        {"target_modules": ["q_proj"], "layers_to_transform": 1, "layers_pattern": "layers"},
        {"trainable_token_indices": {"lm_head": [9, 4], "embed_tokens": [5]}},
        {"rank_pattern": {"q_proj": 5, r"1\.mlp\..*": 1}, "alpha_pattern": {"o_proj": 3}},
    ],
)
def test_an_adapter_computes_what_peft_does(project, settings):
    project.set_model("qwen2")
    model = save_adapter(project, **settings)
    edit_adapter(project, unsloth_training_method="lora", merge_weights=False)
    assert_as_in(model, our_logits(project.path / "model", project.path / "adapter"))


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_2", "olora"])
def test_an_adapter_that_changed_its_base_is_refused(project, start):
    save_adapter(project, init_lora_weights=start)
    message = refusal(project.path / "model", project.path / "adapter")
    assert f"`init_lora_weights` is {start}" in message


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"rank_pattern": {"q_proj": 3}}, "`rank_pattern` imply"),
        ({"rank_pattern": {"q_proj": 0}}, "rank_pattern"),
        ({"kasa_config": {"beta": 0.1}}, "kasa_config"),
        ({"from_a_newer_peft": 2}, "from_a_newer_peft"),
        ({"init_lora_weights": "loftq"}, "init_lora_weights"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"peft_type": "ADALORA"}, "peft_type"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"target_modules": "("}, "no pattern"),
        ({"target_modules": ["q_proj"]}, "has base_model.model.model.layers.0.mlp.down_proj"),
        ({"trainable_token_indices": [3]}, "lacks base_model.model.model.embed_tokens"),
        ({"trainable_token_indices": [3, 3]}, "an id twice"),
        ({"trainable_token_indices": {"lm_head": [3]}}, "tied"),
    ],
)
def test_an_unsupported_adapter_config_key_is_refused_by_name(project, change, named):
    save_adapter(project)
    edit_adapter(project, **change)
    assert named in refusal(project.path / "model", project.path / "adapter")


def test_an_adapter_with_other_tokens_than_its_base_is_refused(project):
    save_adapter(project)
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<tool>"], special_tokens=True)
    tokenizer.save_pretrained(project.path / "adapter")
    assert "its tokenizer has <tool>" in refusal(project.path / "model", project.path / "adapter")
