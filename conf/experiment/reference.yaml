# @package _global_
# The job that the speed figures refer to. It names every size, so that it does not move with the defaults.
defaults:
  - override /model: prenorm
  - override /norm: layer
  - override /residual: add

name: reference
model:
  depth: 6
  width: 128
  heads: 4
  ffn_ratio: 4
  activation: relu
  dropout: 0.1
  embedding_scale: 1.0
  ngrams: 1
  linear_share: 0.0
data:
  tokenizer: word
  vocabulary: 20000
  max_length: 256
  batch_size: 32
