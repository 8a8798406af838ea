# A projection of all earlier outputs
_target_: skipnorm.model.residuals.Dense
