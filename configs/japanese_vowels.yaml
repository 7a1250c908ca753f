# JapaneseVowels. Make the archives with experiments.japanese_vowels, then give --data.path and
# --data.test_path. The 27 held-out sequences cannot rank settings, so these come from three-fold
# cross-validation within the training file.
data:
  class_path: Arrays
  init_args:
    batch_size: 16 # there are only 243 sequences to train on
model:
  hidden_size: 128
  bidirectional: true
  dropout: 0.2
  weight_decay: 0.1
trainer:
  max_steps: 1000
