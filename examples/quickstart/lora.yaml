model: HuggingFaceTB/SmolLM2-135M-Instruct
output: ../../runs/lora
steps: 40
data:
  train: train.jsonl
  eval: test.jsonl
reward: task.py:score
batch: {rows: 6, samples: 8}
sampling: {max_new_tokens: 16, stop: "\n"}
eval: {samples: 2}
lora: {rank: 16, alpha: 32}
optimizer: {lr: 3e-4, warmup_steps: 3, schedule: linear}
checkpoint: {every: 0}
