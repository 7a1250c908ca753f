data: CopyMemory
model:
  nonlinearity: identity # a rotation keeps what it is given; tanh would wear it down
  learning_rate: 1e-3 # an error in the weights is raised to the 110th power
