# g erf(a x + s) + b. It does not rescale its input, so it relies on model.embedding_scale
_target_: skipnorm.model.norms.Derf
slope: 0.5 # the start of a
