# Set the length with --data.length.
data: TemporalOrder
model:
  hidden_size: 64
  recurrent_init: orthogonal # so that the markers' gradient survives the way back
  learning_rate: 1e-3
trainer:
  max_steps: 4000
