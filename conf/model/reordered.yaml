# x + N(F(x))
placement:
  _target_: skipnorm.model.placements.reordered
final_norm: true
