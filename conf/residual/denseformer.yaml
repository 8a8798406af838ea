# After each block, a weighted sum of all block outputs
_target_: skipnorm.model.residuals.DenseFormer
