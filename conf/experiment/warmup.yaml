# @package _global_
# Which placements need a warm-up, and at which rates, beside frozen blocks. Run it with -m.
defaults:
  - short_lm
  - _self_

name: warmup

hydra:
  sweeper:
    params:
      model: "prenorm,postnorm,deepnorm,{frozen:true}"
      optim.lr: 0.003,0.01,0.03
      optim.warmup_steps: 0,100
      seed: 0,1,2
