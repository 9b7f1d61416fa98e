"""Pictures. Each function draws on `ax`, or on a new figure, and returns the axes."""

from jaxkern.plot.curves import band, diagnostics, draws, gram, losses, search
from jaxkern.plot.maps import surface, variogram

__all__ = ["band", "diagnostics", "draws", "gram", "losses", "search", "surface", "variogram"]
