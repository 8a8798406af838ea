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

resume: null # a run folder to go on with
trust: false # let a resumed run import classes from outside skipnorm

hydra:
  run:
    dir: ${run_folder:runs}
  help:
    header: Train a transformer encoder, then test its best checkpoint.
