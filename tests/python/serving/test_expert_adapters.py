"""Served adapters of routed experts, against PEFT."""

import copy
from concurrent.futures import ThreadPoolExecutor

import peft
import torch

from served_llm import ENDLESS, IDS, PROMPT, adapters, assert_greedy
from servers import serving


def test_concurrent_requests_get_their_own_adapters_of_the_experts(project):
    project.set_model("mixtral")
    torch.manual_seed(0)
    models = {"m": project.model}
    for name, weights in {"some": None, "all": ["gate_up_proj", "down_proj"]}.items():
        config = peft.LoraConfig(
            r=4, target_modules=["q_proj"], target_parameters=weights, init_lora_weights=False
        )
        models[name] = peft.get_peft_model(copy.deepcopy(project.model), config)
        models[name].save_pretrained(project.path / name)
    names = list(models) * 2
    with (
        serving(project.path / "model", *adapters(project.path)) as server,
        ThreadPoolExecutor(len(names)) as pool,
    ):
        settings = {"temperature": 0, "logprobs": 0, "max_tokens": 70}
        results = pool.map(
            lambda name: server.complete(PROMPT, ENDLESS, model=name, **settings), names
        )
        for name, result in zip(names, results, strict=True):
            assert_greedy(models[name], IDS, result.choices[0])
