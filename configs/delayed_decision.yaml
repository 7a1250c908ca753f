data: DelayedDecision
model:
  hidden_size: 64
  leak: 0.2 # a time constant of five steps
  noise_std: 0.1
  recurrent_init: orthogonal
trainer:
  max_steps: 1000
