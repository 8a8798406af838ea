"""How depth is crossed (`residual=`)."""

from skipnorm.model.residuals.gates import GRUGate, Highway
from skipnorm.model.residuals.hyper import HyperConnections, ManifoldHyperConnections
from skipnorm.model.residuals.interface import Residual, Site, Stream
from skipnorm.model.residuals.lookback import Dense, DenseFormer, DepthAttention
from skipnorm.model.residuals.skips import Add, LayerScale, NoResidual, Projected, ReZero

__all__ = [
    "Add",
    "Dense",
    "DenseFormer",
    "DepthAttention",
    "GRUGate",
    "Highway",
    "HyperConnections",
    "LayerScale",
    "ManifoldHyperConnections",
    "NoResidual",
    "Projected",
    "ReZero",
    "Residual",
    "Site",
    "Stream",
]
