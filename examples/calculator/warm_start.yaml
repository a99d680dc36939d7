model: HuggingFaceTB/SmolLM2-135M-Instruct
algorithm: sft
output: ../../runs/warm_start
epochs: 1
data: {train: demonstrations.jsonl}
batch: {rows: 8}
optimizer: {lr: 1e-4, schedule: linear}
checkpoint: {every: 0}
