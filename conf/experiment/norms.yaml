# @package _global_
# LayerNorm, RMSNorm and batch norm, on the same reviews in large and tiny batches. Run it with -m.
defaults:
  - short
  - override /hydra/launcher: joblib
  - _self_

name: norms
model:
  depth: 4
data:
  train_size: 4800
trainer:
  max_steps: null
  max_epochs: 1
  val_check_interval: 1.0

hydra:
  sweeper:
    params:
      data.batch_size: 2,32
      norm: layer,rms,batch
      seed: 0,1,2
