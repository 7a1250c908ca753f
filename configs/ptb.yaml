# Penn Treebank, words. Give --data.path, --data.val_path and --data.test_path.
data:
  class_path: Text
  init_args:
    unit: words
    window: 35
model:
  hidden_size: 400
  tie_weights: true # halves the parameters, of which a million words can fit only so many
  dropout: 0.3
  learning_rate: 7e-3
  weight_decay: 0.1
trainer:
  max_epochs: 11
  gradient_clip_val: 0.25
