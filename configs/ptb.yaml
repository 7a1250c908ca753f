# Penn Treebank, words. Give --data.path, --data.val_path and --data.test_path.
data:
  class_path: Text
  init_args:
    unit: words
    window: 35
model:
  hidden_size: 400
  weight_decay: 0.1
trainer:
  max_epochs: 9
  gradient_clip_val: 0.25
