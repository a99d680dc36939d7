model: ../../runs/warm_start/model
output: ../../runs/calculator
steps: 20
data: {train: train.jsonl, eval: test.jsonl}
tools: task.py:multiply
reward: task.py:score
batch: {rows: 4, samples: 8}
sampling: {max_new_tokens: 72, max_turns: 2}
eval: {samples: 2}
optimizer: {lr: 5e-6}
checkpoint: {every: 0}
