"""Pictures. Each function draws on `ax`, or on a new figure, and returns the axes."""

from jaxkern.plot.curves import band, components, draws, gram, losses, search
from jaxkern.plot.diagnostics import diagnostics
from jaxkern.plot.maps import surface, variogram

__all__ = [
    "band",
    "components",
    "diagnostics",
    "draws",
    "gram",
    "losses",
    "search",
    "surface",
    "variogram",
]
