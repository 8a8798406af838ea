# Hyper-connections: parallel streams, mixed per token
_target_: skipnorm.model.residuals.HyperConnections
streams: 4
