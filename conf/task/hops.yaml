# @package _global_
# k-hop induction on generated strings, which needs depth and no download
defaults:
  - override /data: none
  - override /scheduler: trapezoid

task:
  _target_: skipnorm.tasks.hops.Hops
  hops: 8 # each sequence asks for 1 to this many
  letters: 4

model:
  depth: 8
  width: 64
  heads: 2
  positions: rotary
  dropout: 0.0
  ngrams: 1
  embedding_scale: 4.0 # at 16 the embeddings' gradient rules the clipping, and some seeds learn only odd hops
data:
  max_length: 48 # the number of hops, then the letters
  batch_size: 16
optim:
  lr: 0.003
  embedding_lr: ${optim.lr}
  warmup_steps: 50
  weight_decay: 0.0
  beta2: 0.95
trainer:
  max_steps: 1500
  val_check_interval: 500
  log_every_n_steps: 50
diagnostics:
  profile_every: 250
