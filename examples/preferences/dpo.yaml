model: ../../runs/sft/model
algorithm: dpo
output: ../../runs/dpo
epochs: 1
data: {train: train.jsonl, eval: test.jsonl}
batch: {rows: 16}
loss: {beta: 0.5}
optimizer: {lr: 5e-6, schedule: linear}
checkpoint: {every: 0}
