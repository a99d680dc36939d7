# For `rollmesh eval`: how often a model's sampled answer is right.
model: ../../runs/dpo/model
data: {train: train.jsonl, eval: test.jsonl}
reward: task.py:score
sampling: {max_new_tokens: 12}
eval: {samples: 4}
