"""Runs a benchmark's step with TRL's GRPOTrainer, and prints each step's figures as JSON."""

import functools
import importlib
import json
import tempfile
import time
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl.generation import vllm_generation

import workload


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._start = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self._start)


def adapt_to_cpu_vllm(precision: str) -> None:
    # TRL has no setting for vLLM's dtype.
    dtype = "float32" if precision == "float32" else "bfloat16"
    vllm_generation.LLM = functools.partial(vllm_generation.LLM, dtype=dtype)
    # vLLM's CPU build packs its weights once and cannot load new ones, so skip the weight sync.
    # That can only make TRL look faster.
    vllm_generation.VLLMGeneration.sync_weights = lambda self: self.llm.reset_prefix_cache()


def make_lora_config(targets: str) -> LoraConfig:
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    return LoraConfig(
        r=workload.LORA_RANK,
        lora_alpha=workload.LORA_ALPHA,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=experts if targets == "experts" else None,
        task_type="CAUSAL_LM",
    )


def main() -> None:
    parser = workload.make_parser(__doc__)
    parser.add_argument("--precision", choices=workload.TRL_PRECISIONS, required=True)
    parser.add_argument("--micro-batch", type=int, required=True, help="samples per backward pass")
    parser.add_argument("--cache", help="transformers' cache_implementation")
    parser.add_argument("--vllm", action="store_true", help="generate with it, in this process")
    parser.add_argument("--switched", action="store_true", help="import from rollmesh.trl")
    args = parser.parse_args()
    library = importlib.import_module("rollmesh.trl" if args.switched else "trl")

    if args.vllm:
        adapt_to_cpu_vllm(args.precision)

    step = workload.choose_step(args.gsm8k, args.model)
    samples = len(step.prompts) * workload.SAMPLES
    new_tokens = []

    def reward(completion_ids: list[list[int]], **_: object) -> list[float]:
        new_tokens.append(sum(map(len, completion_ids)))
        return workload.reward(completion_ids)

    least = (
        {} if step.may_end else {"min_tokens" if args.vllm else "min_new_tokens": step.new_tokens}
    )
    timer = StepTimer()
    with tempfile.TemporaryDirectory() as output:
        config = library.GRPOConfig(
            output_dir=output,
            max_steps=args.steps,
            per_device_train_batch_size=args.micro_batch,
            gradient_accumulation_steps=samples // args.micro_batch,
            num_generations=workload.SAMPLES,
            max_completion_length=step.new_tokens,
            generation_kwargs=least,
            use_vllm=args.vllm,
            vllm_mode="colocate",
            cache_implementation=args.cache,
            pad_to_multiple_of=None,
            beta=0.0,
            **workload.TRL_SETTINGS,
            **workload.TRL_PRECISIONS[args.precision],
        )
        library.GRPOTrainer(
            model=step.model,
            reward_funcs=reward,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": step.prompts}),
            callbacks=[timer],
            peft_config=make_lora_config(args.lora) if args.lora else None,
        ).train()
    print(json.dumps({"step_seconds": timer.seconds, "new_tokens": new_tokens}))


if __name__ == "__main__":
    main()
