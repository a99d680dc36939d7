"""Times a GRPO step of Qwen2.5-0.5B's shape beside plain transformers. It needs no network.

The weights are random, which does not change the time. Both sides compute in bfloat16, with float32
master weights. It fails if one of the GPU's fast paths does not run.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
import transformers

import random_text
import workload
from rollmesh._engine import core
from rollmesh.config.recipe_file import load_recipe
from rollmesh.distributed.launch import open_thread_worker
from rollmesh.trainer.training_loop import run_training
from step_rollmesh import write_recipe

SHAPE = {
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
STEPS = 3


def time_rollmesh(model: str, prompts: list[list[int]], device: str) -> float:
    step = workload.Step(list(map(random_text.to_text, prompts)), workload.NEW_TOKENS)
    overrides = [f"model={model}", "dtype=bfloat16", f"device={device}"]
    with tempfile.TemporaryDirectory() as folder, open_thread_worker() as workers:
        recipe = load_recipe(write_recipe(Path(folder), STEPS, step), overrides)
        run_training(recipe, workers)
        for name, path in core.count_fast_paths(workers.pool)[0].items():
            if path.failure or not path.fast:
                raise SystemExit(path.failure or f"{name} never ran")
        lines = (recipe.output / "metrics.jsonl").read_text().splitlines()
    return min(json.loads(line)["step_seconds"] for line in lines)


def time_transformers(
    model: transformers.PreTrainedModel, prompts: list[list[int]], device: str
) -> float:
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, weight_decay=0, fused=True)
    width, new = max(map(len, prompts)), workload.NEW_TOKENS
    ids = torch.tensor(
        [[0] * (width - len(each)) + each for each in prompts], device=device
    ).repeat_interleave(workload.SAMPLES, 0)
    mask = torch.nn.functional.pad((ids > 0).long(), (0, new), value=1)
    advantages = torch.linspace(-1, 1, workload.SAMPLES, device=device).repeat(len(prompts))
    seconds = []
    for _ in range(STEPS):
        start = time.perf_counter()
        with torch.autocast(device, torch.bfloat16):
            whole = model.generate(
                ids,
                attention_mask=mask[:, :width],
                do_sample=True,
                top_k=0,
                min_new_tokens=new,
                max_new_tokens=new,
                pad_token_id=0,
            )
        with torch.autocast(device, torch.bfloat16):
            logits = model(whole, mask, logits_to_keep=new + 1, use_cache=False).logits[:, :-1]
        chosen = logits.float().log_softmax(-1).gather(-1, whole[:, width:, None])[..., 0]
        (-(chosen * advantages[:, None]).mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        next(model.parameters())[0, 0].item()  # waits for the device
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--vocabulary", type=int, default=151_936)
    parser.add_argument("--rows", type=int, default=32)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    lengths = (workload.PROMPT_TOKENS * arguments.rows)[: arguments.rows]
    prompts = random_text.sample_prompts(lengths)
    config = transformers.Qwen2Config(
        vocab_size=arguments.vocabulary, num_hidden_layers=arguments.layers, eos_token_id=0, **SHAPE
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    with tempfile.TemporaryDirectory() as name:
        model.save_pretrained(name)
        random_text.save_tokenizer(Path(name), arguments.vocabulary)
        ours = time_rollmesh(name, prompts, arguments.device)
    theirs = time_transformers(model, prompts, arguments.device)
    print(
        f"| Rollmesh, s | transformers, s | Speed |\n|---|---|---|\n| {ours:.2f} | {theirs:.2f} | "
        f"{theirs / ours:.2f}x |"
    )


if __name__ == "__main__":
    main()
