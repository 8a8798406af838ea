# x + F(N(x) / sqrt(l)) in block l
placement:
  _target_: skipnorm.model.placements.lnscaling
final_norm: true
