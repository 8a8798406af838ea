# x + N(F(N(x)))
placement:
  _target_: skipnorm.model.placements.sandwich
final_norm: true
