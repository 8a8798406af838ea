"""The network, in plain torch. Norms, placements and residuals are independent, and meet in the encoder."""
