# Attention over the embedding and all earlier updates
_target_: skipnorm.model.residuals.DepthAttention
