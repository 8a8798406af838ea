# A GRU cell joins x and u
_target_: skipnorm.model.residuals.GRUGate
bias: 2.0 # larger starts closer to the identity
