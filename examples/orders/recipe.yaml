model: HuggingFaceTB/SmolLM2-135M-Instruct
output: ../../runs/orders
steps: 10
data: {train: train.jsonl, eval: test.jsonl}
reward: task.py:score
batch: {rows: 4, samples: 8}
sampling: {max_new_tokens: 8, stop: "\n"}
eval: {samples: 4}
optimizer: {lr: 1e-5}
