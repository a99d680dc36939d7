model: openai-community/gpt2
algorithm: ppo
output: ../../runs/sentiment
steps: 24
data:
  train: train.jsonl
  eval: test.jsonl
reward: {model: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE}
batch: {rows: 32, samples: 1, updates: 2}
sampling: {max_new_tokens: 16}
eval: {samples: 2, pass_reward: 0}    # a pass is a positive review
optimizer: {lr: 2e-5}
checkpoint: {every: 0}
