# @package _global_
# From 2 to 100 blocks, with and without skips, beside 8 frozen blocks. Run it with -m.
defaults:
  - short_lm
  - _self_

name: depth

hydra:
  sweeper:
    params: # the longest jobs first, so that the cores finish together
      model: "{depth:100},{depth:32},{depth:8},{depth:2},{depth:8,frozen:true}"
      residual: add,none
      seed: 0,1,2
