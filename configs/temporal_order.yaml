# Set the length with --data.length.
data: TemporalOrder
model:
  hidden_size: 64
  # Together these pass the markers' gradient back undiminished. The defaults fail at 100 steps.
  nonlinearity: relu
  recurrent_init: identity
  learning_rate: 1e-3 # an error in the weights is raised to the power of the length
