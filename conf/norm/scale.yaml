# Give each token one learned length
_target_: skipnorm.model.norms.ScaleNorm
eps: 1.0e-5
