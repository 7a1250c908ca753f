# UD English EWT, UPOS. Give --data.path, --data.val_path and --data.test_path.
data: Conllu
model:
  hidden_size: 192
  embedding_size: 96
  num_layers: 2
  bidirectional: true
  dropout: 0.3
  learning_rate: 3e-3
  weight_decay: 0.1
trainer:
  max_epochs: 12
