"""Trajectory balance, an algorithm that Rollmesh does not have, on the quickstart's problems.

The optimal policy under a KL penalty has log(policy / reference) = reward / BETA + a constant for
each prompt. So the loss is the variance, within each group, of BETA * that log ratio - reward.
"""

import functools
import json
import random
from pathlib import Path

import torch
from task import score

import rollmesh

STEPS, ROWS, SAMPLES, BETA = 40, 6, 8, 0.05


def balance(
    log_probs: list[torch.Tensor], reference: list[torch.Tensor], rewards: torch.Tensor
) -> torch.Tensor:
    gains = torch.stack([(new - old).sum() for new, old in zip(log_probs, reference, strict=True)])
    return (BETA * gains.view(ROWS, SAMPLES) - rewards).var(dim=1).mean()


def main() -> None:
    lines = Path(__file__).with_name("train.jsonl").read_text().splitlines()
    rows, rng = [json.loads(line) for line in lines], random.Random(0)
    with rollmesh.Policy(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        reference=True,
        sampling={"max_new_tokens": 16, "stop": "\n"},
        optimizer={"lr": 1e-5, "warmup_steps": 3},
    ) as policy:
        for step in range(1, STEPS + 1):
            batch = rng.sample(rows, ROWS)
            groups = policy.sample([row["prompt"] for row in batch], SAMPLES)
            samples = [sample for group in groups for sample in group]
            answers = [row["answer"] for row in batch for _ in range(SAMPLES)]
            rewards = torch.tensor(score([sample.text for sample in samples], answers))
            reference = policy.score(samples, reference=True)
            loss = functools.partial(balance, reference=reference, rewards=rewards.view(ROWS, -1))
            metrics = policy.train(samples, loss)
            print(json.dumps({"step": step, "reward": rewards.mean().item(), **metrics}))
        policy.save("runs/own_algorithm")


if __name__ == "__main__":
    main()
