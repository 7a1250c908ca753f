data: SequentialXor
model:
  hidden_size: 32
  learning_rate: 1e-2
trainer:
  max_steps: 1500
