# @package _global_
# Every residual scheme at 12 blocks. Run it with -m.
defaults:
  - short
  - override /hydra/launcher: joblib
  - _self_

name: shortcuts
data:
  max_length: 64

hydra:
  sweeper:
    params:
      residual: mhc,hyper,attention,dense,gated,denseformer,highway,projected,layerscale,rezero,add,none
      seed: 0,1,2
