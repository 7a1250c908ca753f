data: CopyMemory
model:
  hidden_size: 128
  nonlinearity: identity # a rotation keeps what it is given; tanh would wear it down
  recurrent_init: orthogonal
  learning_rate: 1e-3 # an error in the weights is raised to the 110th power
trainer:
  max_steps: 4000
