model: HuggingFaceTB/SmolLM2-135M-Instruct
output: ../../runs/quickstart
steps: 40
data:
  train: train.jsonl
  eval: test.jsonl
reward: task.py:score
batch: {rows: 6, samples: 8}
sampling: {max_new_tokens: 16, stop: "\n"}
eval: {samples: 2}
optimizer: {lr: 1e-5, warmup_steps: 3, schedule: linear}
checkpoint: {every: 0}
