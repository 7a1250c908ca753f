data: Reber
model:
  hidden_size: 16
  learning_rate: 1e-2
trainer:
  max_steps: 1000
