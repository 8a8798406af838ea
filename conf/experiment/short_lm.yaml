# @package _global_
# What the studies on language modelling share: short runs, one to a core.
defaults:
  - override /task: lm
  - override /hydra/launcher: joblib
  - _self_

trainer:
  max_steps: 500
