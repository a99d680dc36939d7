"""A server that splits the experts over its workers gives the tokens of transformers."""

import copy
from concurrent.futures import ThreadPoolExecutor

import peft
import torch

from served_llm import ENDLESS, IDS, assert_greedy
from servers import serving


def test_requests_and_adapters_pass_between_replicas_that_differ_in_ep(project):
    project.set_model("mixtral", {"num_local_experts": 5})
    models = {"m": project.model}
    torch.manual_seed(0)
    for name in ("one", "two"):
        config = peft.LoraConfig(
            r=2,
            init_lora_weights=False,
            target_modules=["q_proj"],
            target_parameters=["gate_up_proj", "down_proj"],
        )
        models[name] = peft.get_peft_model(copy.deepcopy(project.model), config).eval()
        models[name].save_pretrained(project.path / name)
    flags = [f"--lora={name}={project.path / name}" for name in ("one", "two")]
    with serving(
        project.path / "model", *flags, "--ep=2", "--stages=prefill=1:ep=3,decode=1:pp=2"
    ) as server:

        def complete(index):
            name, prompt = list(models)[index % 3], IDS[: 5 + 3 * index]
            settings = {"temperature": 0, "logprobs": 0, "max_tokens": 40 - 4 * index}
            return (
                models[name],
                prompt,
                server.complete(prompt, ENDLESS, model=name, **settings).choices[0],
            )

        # The first request runs alone, so the other workers have only their experts to run.
        assert_greedy(*complete(0))
        with ThreadPoolExecutor(7) as pool:
            for answer in pool.map(complete, range(1, 8)):
                assert_greedy(*answer)
        with server.complete(IDS, ENDLESS, stream=True, max_tokens=80) as cancelled:
            next(cancelled)
        server.await_rest()

        # Losing one worker takes its whole replica, and the replacement serves the same tokens.
        server.workers()[-1].kill()
        assert_greedy(*complete(1))
        assert server.metric("lost_replicas_total") == 1
