# @package _global_
# The same deep encoder with and without residuals, for 2 epochs at the same rate. Run it with -m.
defaults:
  - short
  - override /hydra/launcher: joblib
  - _self_

name: residuals
model:
  depth: 16
data:
  train_size: 8000
  val_size: 1000
  test_size: 5000
trainer:
  max_steps: null
  max_epochs: 2
  val_check_interval: 50

hydra:
  sweeper:
    params:
      residual: add,none
      seed: 0,1,2
