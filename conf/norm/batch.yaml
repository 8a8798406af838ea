# Centre and scale each feature, over the batch's tokens
_target_: skipnorm.model.norms.BatchNorm
eps: 1.0e-5
momentum: 0.1
