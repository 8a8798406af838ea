# x + a u, from a = 0. Published with norm=none
_target_: skipnorm.model.residuals.ReZero
