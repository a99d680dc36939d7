model: HuggingFaceTB/SmolLM2-135M
chat_template: HuggingFaceTB/SmolLM2-135M-Instruct
algorithm: sft
output: ../../runs/base
steps: 16
data: {train: train.jsonl}
batch: {rows: 4}
lora: {rank: 16, alpha: 32}
optimizer: {lr: 1e-3}
