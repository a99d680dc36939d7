"""Trains with TRL's SFTTrainer or DPOTrainer, and prints its losses and its seconds as JSON."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import transformers
import trl
from datasets import Dataset

from compare_offline import LEARNING_RATE, MAX_TOKENS, ROWS
from workload import MODEL, TRL_PRECISIONS, TRL_SETTINGS

# TRL's `assistant_only_loss` needs {% generation %} tags in the chat template, so add them.
_TURN = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
_MARKED_TURN = (
    "{{'<|im_start|>' + message['role'] + '\n'}}{% if message['role'] == 'assistant' %}"
    "{% generation %}{{message['content'] + '<|im_end|>'}}{% endgeneration %}"
    "{% else %}{{message['content'] + '<|im_end|>'}}{% endif %}{{'\n'}}"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithm", choices=("sft", "dpo"))
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--precision", choices=TRL_PRECISIONS, required=True)
    parser.add_argument("--micro-batch", type=int, required=True, help="rows per backward pass")
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    rows = [json.loads(line) for line in args.data.read_text().splitlines()]
    if args.algorithm == "sft":
        tokenizer.chat_template = tokenizer.chat_template.replace(_TURN, _MARKED_TURN)
        trainer, config, own = trl.SFTTrainer, trl.SFTConfig, {"assistant_only_loss": True}
    else:
        # Pass plain text. Given messages, TRL would also train on the newline after the EOS token.
        for row in rows:
            row["prompt"] = tokenizer.apply_chat_template(
                row["prompt"], tokenize=False, add_generation_prompt=True
            )
            row |= {key: row[key][0]["content"] for key in ("chosen", "rejected")}
        trainer, config, own = trl.DPOTrainer, trl.DPOConfig, {"beta": 0.1}
    with tempfile.TemporaryDirectory() as output:
        settings = config(
            output_dir=output,
            max_steps=args.steps,
            max_length=MAX_TOKENS,
            per_device_train_batch_size=args.micro_batch,
            gradient_accumulation_steps=ROWS // args.micro_batch,
            train_sampling_strategy="sequential",
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            logging_steps=1,
            **TRL_SETTINGS,
            **TRL_PRECISIONS[args.precision],
            **own,
        )
        run = trainer(
            model=MODEL,
            args=settings,
            train_dataset=Dataset.from_list(rows),
            processing_class=tokenizer,
        )
        start = time.perf_counter()
        run.train()
        seconds = time.perf_counter() - start
    losses = [entry["loss"] for entry in run.state.log_history if "loss" in entry]
    print(json.dumps({"seconds": seconds, "losses": losses}))


if __name__ == "__main__":
    main()
