# UD English EWT, UPOS. Give --data.path, --data.val_path and --data.test_path.
data: Conllu
model:
  hidden_size: 192
  embedding_size: 128
  num_layers: 2
  bidirectional: true
  nonlinearity: relu # ahead of tanh on the development set
  dropout: 0.4 # with less of this and of decay, the validation loss rises from the seventh epoch
  weight_decay: 0.3
  learning_rate: 3e-3
trainer:
  max_epochs: 14
