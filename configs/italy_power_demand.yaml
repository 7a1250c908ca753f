# ItalyPowerDemand, with a row for each hour. Give --data.path and --data.test_path. The 7 held-out
# days cannot rank settings, so these come from three-fold cross-validation in the training file.
data:
  class_path: Table
  init_args:
    sequence: day
    target: season
model:
  hidden_size: 64
  recurrent_init: orthogonal
  noise_std: 0.4 # with a short run, against learning 60 days by heart
  learning_rate: 2e-3
trainer:
  max_steps: 300
