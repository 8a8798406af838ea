# @package _global_
# The same deep encoder with and without residuals, on generated reviews. Run it with -m.
defaults:
  - override /data: synthetic

model:
  depth: 16

hydra:
  sweeper:
    params:
      residual: add,none
