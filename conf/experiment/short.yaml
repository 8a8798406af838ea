# @package _global_
# 12 blocks on short reviews, with words alone: enough to tell in seconds whether a choice learns.
name: short
model:
  depth: 12
  ngrams: 1
data:
  max_length: 96
  test_size: 1000
optim:
  warmup_steps: 30
trainer:
  max_steps: 200
  val_check_interval: 200
