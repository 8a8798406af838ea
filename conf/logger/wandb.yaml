# Needs the wandb extra.
kind: wandb
project: skipnorm
offline: false
