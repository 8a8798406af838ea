# x + lambda u, with a vector lambda
_target_: skipnorm.model.residuals.LayerScale
start: null # null: 0.1, 1e-5 or 1e-6, by depth
