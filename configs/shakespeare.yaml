# Tiny Shakespeare, characters. Give --data.path.
model:
  hidden_size: 384
trainer:
  max_steps: 5000
