# u: no skip at all
_target_: skipnorm.model.residuals.NoResidual
