# Hyper-connections with doubly stochastic mixing
_target_: skipnorm.model.residuals.ManifoldHyperConnections
streams: 4
rounds: 20 # of Sinkhorn normalisation
