"""One GRPO step on a tiny model of every causal language model in transformers: `make sweep`."""

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import other_families
import rollmesh
import tiny

# These must be refused with a message that has the given words.
REFUSED = {
    "cpmant": "depends on later tokens",
    "dory": "more than a linear layer",
    "prophetnet": "not applied once to each token",
    "xlnet": "-1 positions",
}


@pytest.fixture(params=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
def family(request):
    return request.param


@pytest.fixture
def model(family, tmp_path):
    """Skips a family whose shrunken config transformers itself cannot run, save or load."""
    try:
        model = other_families.make_model(family)
        loaded = other_families.save(model, tmp_path / "tried")
        logits = loaded(torch.tensor([tiny.encode("the quick fox")]), use_cache=False).logits
        logits.sum().backward()
    except Exception as error:
        pytest.skip(f"{family}: {' '.join(str(error).split())[:100]}")
    return model


@pytest.mark.parametrize("check", ["check_grpo_step", "check_lora_step"])
def test_a_step_matches_autograd(family, model, tmp_path, check):
    if (family, check) == ("laguna", "check_lora_step"):
        pytest.skip("PEFT 0.22 cannot load even its own adapters of Laguna's shared experts")
    if family in REFUSED:
        with pytest.raises(rollmesh.InputError, match=REFUSED[family]):
            getattr(other_families, check)(model, tmp_path)
    else:
        getattr(other_families, check)(model, tmp_path)
