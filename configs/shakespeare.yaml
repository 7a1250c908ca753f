# Tiny Shakespeare, characters. Give --data.path.
model:
  weight_decay: 0.1 # sixteen passes over the text begin to overfit
trainer:
  max_steps: 8000
