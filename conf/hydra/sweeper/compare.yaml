# Tunes each variant's rate, then runs fresh seeds at the best. experiment=compare selects it
_target_: hydra_plugins.skipnorm_sweeper.RoundsSweeper
max_batch_size: null
params: null # overrides to sweep over, as if they were typed
