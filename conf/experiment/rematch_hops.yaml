# @package _global_
# A second try for schemes that lose the leaderboard on hops, in case their start was to blame.
defaults:
  - compare
  - override /task: hops
  - _self_

variants:
  # With no norm, the branches read the task's small embedding as it is.
  - model.embedding_scale=50 norm=layer,none
  # A gate takes an eighth of the stream at the start, in each of 16 sublayers. These take a fiftieth.
  - residual=gated residual.bias=4
  - residual=highway residual.bias=-4
  # ReZero's gains start at 0, and may grow too slowly for so short a run.
  - residual=rezero optim.residual_lr_scale=10
