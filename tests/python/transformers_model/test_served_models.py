"""Serving a model that transformers computes."""

import copy
from concurrent.futures import ThreadPoolExecutor

import peft

import other_families
import plain_lora
import tiny
from served_llm import ENDLESS, PROMPT, assert_greedy
from servers import serving


def test_concurrent_requests_to_a_hybrid_and_its_adapter_match_transformers(tmp_path):
    model = other_families.save(other_families.make_model("lfm2"), tmp_path / "model")
    plain_lora.save_random_adapter(model, tmp_path / "some", ["q_proj", "in_proj"], seed=0, rank=2)
    models = {
        "m": model,
        "some": peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path / "some"),
    }
    # The last two prompts continue from the state that the first has left in the prefix cache.
    requests = [("m", 43, 30), ("some", 9, 20), ("m", 3, 9), ("some", 20, 40), ("m", 17, 25)]
    with serving(tmp_path / "model", f"--lora=some={tmp_path / 'some'}") as server:

        def ask(request):
            name, length, tokens = request
            settings = {"model": name, "temperature": 0, "logprobs": 0, "max_tokens": tokens}
            return server.complete(PROMPT[:length], ENDLESS, **settings)

        with ThreadPoolExecutor(len(requests)) as pool:
            results = list(pool.map(ask, requests))
        requests += [("m", 43, 5), ("m", 40, 5)]
        results += map(ask, requests[-2:])
    for (name, length, _), result in zip(requests, results, strict=True):
        assert_greedy(models[name], [tiny.BOS, *tiny.encode(PROMPT[:length])], result.choices[0])
    assert results[-1].usage.prompt_tokens_details.cached_tokens > 0
    assert server.output.count("transformers computes") == 1
