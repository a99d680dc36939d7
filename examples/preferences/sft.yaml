model: HuggingFaceTB/SmolLM2-135M-Instruct
algorithm: sft
output: ../../runs/sft
epochs: 1
data: {train: train.jsonl, eval: test.jsonl}
batch: {rows: 16}
optimizer: {lr: 3e-5, schedule: linear}
checkpoint: {every: 0}
