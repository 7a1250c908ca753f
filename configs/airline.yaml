# Monthly airline passengers, one month ahead. Give --data.path. The last tenth is the figure to
# report, so the settings were chosen on the tenth before it.
data:
  class_path: Table
  init_args:
    target: Passengers
    time: Month
    horizon: 1
    window: 13 # the same month a year ago, and the one before it
model:
  hidden_size: 64
  recurrent_init: orthogonal # which carries last year's value to the end of the window
trainer:
  max_steps: 500
