# @package _global_
# How the stream's size changes with depth, with and without norms. Run it with -m.
defaults:
  - short
  - override /hydra/launcher: joblib
  - _self_

name: drift
model:
  depth: 24
data:
  max_length: 64
  val_size: 1000
optim:
  lr: 0.003
trainer:
  max_steps: 150

hydra:
  sweeper:
    params:
      norm: layer,none
      model.final_norm: true,false
      model.init_gain: 1,2
      seed: 0,1,2
