# N(x + F(x))
placement:
  _target_: skipnorm.model.placements.postnorm
final_norm: false
