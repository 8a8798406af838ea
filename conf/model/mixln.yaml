# Post-norm in the first quarter of the blocks, then pre-norm
placement:
  _target_: skipnorm.model.placements.mixln
final_norm: true
