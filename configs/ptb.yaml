# Penn Treebank, words. Give --data.path, --data.val_path and --data.test_path.
data:
  class_path: Text
  init_args:
    unit: words
    window: 35
model:
  hidden_size: 400
  tie_weights: true # halves the parameters, of which a million words can fit only so many
  dropout: 0.35
  weight_dropout: 0.2
  learning_rate: 3e-3
  weight_decay: 0.2 # with both dropouts, against overfitting
trainer:
  max_epochs: 13
  gradient_clip_val: 0.25
