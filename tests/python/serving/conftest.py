"""A tiny language model with two LoRA adapters, and servers for it and for the thinker."""

import copy

import peft
import pytest
import torch
import transformers

import tiny
from served_llm import POSITIONS, adapters
from servers import serving


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("served")
    model = tiny.make_model("llama3", max_position_embeddings=POSITIONS, num_hidden_layers=3)
    model.save_pretrained(path / "model")
    tiny.make_tokenizer().save_pretrained(path / "model")
    torch.manual_seed(0)
    for name, modules in {"some": ["q_proj", "v_proj"], "all": "all-linear"}.items():
        config = peft.LoraConfig(
            r=4,
            lora_alpha=6,
            target_modules=modules,
            init_lora_weights=False,
            use_rslora=name == "all",
        )
        peft.get_peft_model(copy.deepcopy(model), config).save_pretrained(path / name)
    return path


@pytest.fixture(scope="session")
def model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "model")


@pytest.fixture(scope="session")
def whole(folder):
    """A server whose one replica does both prefill and decode."""
    with serving(folder / "model", *adapters(folder), "--max-body-mib=1") as server:
        yield server


@pytest.fixture(scope="session")
def thinking(thinker):
    """A server of the model that reasons, calls `add` and then answers."""
    with serving(thinker) as server:
        yield server
