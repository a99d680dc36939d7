"""Runs examples/distill's step with TRL's DistillationTrainer, and prints its figures as JSON."""

import argparse
import json
import tempfile
from pathlib import Path

from datasets import Dataset
from trl import DistillationConfig, DistillationTrainer

from compare_distillation import COMPLETIONS, RECIPE
from step_trl import StepTimer
from workload import TRL_PRECISIONS, TRL_SETTINGS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON Lines with one step's prompts")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--tokens", type=int, required=True, help="the most in a completion")
    parser.add_argument("--precision", choices=TRL_PRECISIONS, required=True)
    parser.add_argument("--micro-batch", type=int, required=True, help="samples per backward pass")
    args = parser.parse_args()

    rows = [json.loads(line) for line in args.data.read_text().splitlines()]
    precision, timer = TRL_PRECISIONS[args.precision], StepTimer()
    with tempfile.TemporaryDirectory() as output:
        config = DistillationConfig(
            output_dir=output,
            max_steps=args.steps,
            beta=1.0,  # the reverse KL
            per_device_train_batch_size=args.micro_batch,
            gradient_accumulation_steps=COMPLETIONS // args.micro_batch,
            max_completion_length=args.tokens,
            learning_rate=float(RECIPE["optimizer"]["lr"]),
            teacher_model_init_kwargs=dict(precision["model_init_kwargs"]),
            pad_to_multiple_of=None,
            logging_steps=1,
            **TRL_SETTINGS,
            **precision,
        )
        trainer = DistillationTrainer(
            model=RECIPE["model"],
            teacher_model=RECIPE["teacher"],
            args=config,
            # TRL samples one completion for each row, so the rows are repeated.
            train_dataset=Dataset.from_list(rows * (COMPLETIONS // len(rows))),
            callbacks=[timer],
        )
        trainer.train()
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    report = {
        "step_seconds": timer.seconds,
        "new_tokens": [round(step["completions/mean_length"] * COMPLETIONS) for step in steps],
        "loss": [step["loss"] for step in steps],
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
