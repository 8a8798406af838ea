# Scale each token
_target_: skipnorm.model.norms.RMSNorm
eps: 1.0e-6
