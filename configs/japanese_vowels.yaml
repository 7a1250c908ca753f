# JapaneseVowels. Make the archives with experiments.japanese_vowels, then give --data.path and
# --data.test_path.
data:
  class_path: Arrays
  init_args:
    batch_size: 16 # there are only 243 sequences to train on
model:
  hidden_size: 128
  bidirectional: true
  leak: 0.2 # the final states then average over the utterance
  noise_std: 0.5
  dropout: 0.2
  weight_decay: 0.1
trainer:
  max_steps: 1500
