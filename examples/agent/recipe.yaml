model: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template: template.jinja
output: ../../runs/agent
steps: 30
data: {train: train.jsonl, eval: test.jsonl}
agent: {function: agent.py:run, max_context: 256}
batch: {rows: 4, samples: 8}
sampling: {max_new_tokens: 64}
eval: {samples: 2}
optimizer: {lr: 1e-5}
checkpoint: {every: 0}
