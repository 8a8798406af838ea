# @package _global_
# Tune each variant's rate, run fresh seeds at the best, and give a verdict: experiment=compare residual=add,gated
defaults:
  - override /task: lm
  - override /hydra/launcher: joblib
  - override /hydra/sweeper: compare
  - _self_

variants: [] # in place of a grid: changes from the baseline, such as ["norm=rms", "model=postnorm norm=rms"]

trainer:
  max_steps: 1000 # 15 to 45 seconds on one core
  val_check_interval: 1.0 # after each epoch and at the last step, so that the time goes into training

hydra:
  mode: MULTIRUN # -m may be left out
