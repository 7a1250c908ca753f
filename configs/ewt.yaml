# UD English EWT, UPOS. Give --data.path, --data.val_path and --data.test_path. Use last.ckpt: the
# accuracy goes on rising after the loss has been at its lowest.
data:
  class_path: Conllu
  init_args:
    spelling: true
    word_dropout: 8 # so that it learns to tag unknown words from their context
model:
  hidden_size: 192
  embedding_size: 128
  num_layers: 2
  learning_rate: 4e-3
  weight_decay: 0.04
trainer:
  max_steps: 8000
  val_check_interval: 1000
