# UD English EWT, UPOS. Give --data.path, --data.val_path and --data.test_path.
data:
  class_path: Conllu
  init_args:
    spelling: true
    word_dropout: 8 # so that it learns to tag unknown words from their context
model:
  hidden_size: 192
  embedding_size: 128
  num_layers: 2
  dropout: 0.25
  adversarial: 0.05
  learning_rate: 2.5e-3
  weight_decay: 0.06
trainer:
  max_steps: 12000
  val_check_interval: 1000
