# @package _global_
# The leaderboard's best-known residual schemes alone, each at its own best rate. Run it with task=lm or task=hops.
defaults:
  - compare
  - _self_

variants:
  - model.frozen=true # the control
  - residual=none,rezero,layerscale,projected,highway,gated,dense,denseformer,attention,hyper,mhc
