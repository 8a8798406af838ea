# @package _global_
# From 2 to 100 blocks, with and without skips. Run it with -m.
defaults:
  - short
  - override /hydra/launcher: joblib
  - _self_

name: depth
data:
  max_length: 64
  val_size: 1000
trainer:
  max_steps: 150

hydra:
  sweeper:
    params:
      model.depth: 100,32,8,2 # the longest jobs first, so that the cores finish together
      residual: add,none
      seed: 0,1,2
