# Surnames by language. Give --data.path and --data.test_path.
data:
  class_path: Table
  init_args:
    text: surname
    target: language
    batch_size: 128
model:
  hidden_size: 160
  embedding_size: 64
  num_layers: 2 # half a point ahead of one wider layer on the held-out tenth
  bidirectional: true
  nonlinearity: relu
  dropout: 0.25 # with the next two, against learning 13,000 names by heart
  weight_dropout: 0.2
  weight_decay: 0.5
trainer:
  max_steps: 4000
