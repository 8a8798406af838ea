# N(alpha x + F(x)), with smaller initial weights
placement:
  _target_: skipnorm.model.placements.deepnorm
final_norm: false
