# @package _global_
# The highest accuracy here with no pretraining: a small transformer, mixed with a linear model on n-grams.
name: best
model:
  depth: 2
  linear_share: 0.75
data:
  vocabulary: 50000
  max_length: 1024
trainer:
  val_check_interval: 1.0
