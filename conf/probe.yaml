# Later entries win, and the command line wins over all of them.
defaults:
  - base
  - _self_
  - model: prenorm # where the norm stands
  - norm: layer # which norm
  - residual: add # how depth is crossed
  - data: imdb
  - trainer: auto
  - logger: tensorboard
  - experiment: null
  - debug: null
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

# A small batch, because the probe holds every block's activations in float64.
data:
  batch_size: 8
  max_length: 64
model:
  dropout: 0.0 # its noise would hide how alike the tokens are

hydra:
  run:
    dir: ${run_folder:probes}
  help:
    header: Show signal and gradient by depth at initialisation, with no training.
