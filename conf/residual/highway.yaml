# t u + (1 - t) x
_target_: skipnorm.model.residuals.Highway
bias: -2.0 # the start of the gate's offset
