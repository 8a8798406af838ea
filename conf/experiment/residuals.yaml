# @package _global_
# The same deep encoder with and without residuals, for 2 epochs at the same rate. Run it with -m.
defaults:
  - /study@_global_
  - override /hydra/launcher: joblib

name: residuals
model:
  depth: 16
data:
  train_size: 6400
  test_size: 2000
trainer:
  max_steps: null
  max_epochs: 2
  val_check_interval: 50

hydra:
  sweeper:
    params:
      residual: add,none
      seed: 0,1,2
