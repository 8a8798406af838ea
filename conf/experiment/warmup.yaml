# @package _global_
# Which placements need a warm-up, and at which rates. Run it with -m.
defaults:
  - short
  - override /hydra/launcher: joblib
  - _self_

name: warmup
data:
  max_length: 64
  val_size: 1000
trainer:
  max_steps: 150

hydra:
  sweeper:
    params:
      model: prenorm,postnorm,deepnorm
      optim.lr: 0.001,0.003,0.01
      optim.warmup_steps: 0,60
      seed: 0,1,2
