# @package _global_
# A second try for schemes that lose the leaderboard on lm, in case their start or their rate was to blame.
defaults:
  - compare
  - _self_

variants:
  # Updates of unit size may drown a small embedding, and DyT and Derf expect a unit one.
  - model.embedding_scale=50 # the control
  - model.embedding_scale=50 model=reordered,sandwich,subln
  - model.embedding_scale=50 norm=dyt,derf
  # Weights on the skip multiply over the depth, so they may need smaller steps than the branches do.
  - optim.residual_lr_scale=0.1 residual=projected,embedding,denseformer,hyper
