# Centre and scale each token
_target_: skipnorm.model.norms.LayerNorm
eps: 1.0e-5
