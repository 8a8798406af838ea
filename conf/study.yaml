# @package _global_
# What the studies share: short reviews, words alone, subsets for scoring, and small jobs that run one to a core.
model:
  depth: 12
  ngrams: 1
data:
  max_length: 96
  val_size: 1000
  test_size: 1000
optim:
  warmup_steps: 30
trainer:
  max_steps: 200
  val_check_interval: 100
