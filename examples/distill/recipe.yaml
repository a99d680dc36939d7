model: HuggingFaceTB/SmolLM2-135M-Instruct
teacher: HuggingFaceTB/SmolLM2-360M-Instruct
algorithm: distill
output: ../../runs/distill
steps: 30
data: {train: train.jsonl, eval: test.jsonl}
batch: {rows: 4, samples: 4}
sampling: {max_new_tokens: 32}
eval: {every: 10, samples: 4}
optimizer: {lr: 5e-5, schedule: linear}
checkpoint: {every: 0}
