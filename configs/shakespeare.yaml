# Tiny Shakespeare, characters. Give --data.path.
model:
  hidden_size: 384 # 256 units stop at 1.603
  learning_rate: 3e-3 # lower for the wider layer
  weight_decay: 0.05
trainer:
  max_steps: 8000
