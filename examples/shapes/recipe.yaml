model: HuggingFaceTB/SmolVLM-256M-Instruct
output: ../../runs/shapes
steps: 24
data: {train: train.jsonl, eval: test.jsonl}
images:
  processor: {do_image_splitting: false}   # one tile of 64 tokens, in place of 17 tiles
reward: task.py:score
batch: {rows: 6, samples: 8}
sampling: {max_new_tokens: 4}
eval: {samples: 8}
optimizer: {lr: 1e-5}
checkpoint: {every: 0}
