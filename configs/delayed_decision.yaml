data: DelayedDecision
model:
  hidden_size: 64
  leak: 0.2 # a time constant of five steps
  noise_std: 0.1
trainer:
  max_steps: 1000
