model: ../../runs/dpo/model
output: ../../runs/grpo
steps: 10
data: {train: train.jsonl, eval: test.jsonl}
reward: task.py:score
batch: {rows: 4, samples: 8}
sampling: {max_new_tokens: 12}
eval: {samples: 4}
optimizer: {lr: 5e-6}
checkpoint: {every: 0}
