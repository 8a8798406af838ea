# P x + u
_target_: skipnorm.model.residuals.Projected
