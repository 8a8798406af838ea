# x + F(N(x))
placement:
  _target_: skipnorm.model.placements.prenorm
final_norm: true
