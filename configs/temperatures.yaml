# Melbourne's daily minimum temperatures, one day ahead. Give --data.path. The last tenth is the
# figure to report, so the settings were chosen on the tenth before it.
data:
  class_path: Table
  init_args:
    target: Temp
    time: Date
    horizon: 1
model:
  hidden_size: 32 # 256 units learn the noise
trainer:
  max_steps: 800
