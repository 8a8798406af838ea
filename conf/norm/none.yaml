# No norm in any slot
_target_: skipnorm.model.norms.NoNorm
