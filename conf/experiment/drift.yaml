# @package _global_
# How the stream's size changes over 24 blocks, with and without norms, beside frozen blocks. Run it with -m.
defaults:
  - short_lm
  - _self_

name: drift
model:
  depth: 24

hydra:
  sweeper:
    params:
      norm: layer,none
      model: "{final_norm:true},{final_norm:false},{frozen:true}"
      model.init_gain: 1,2
      seed: 0,1,2
