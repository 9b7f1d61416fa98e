"""Pictures. Each function draws on `ax`, or on a new figure, and returns the axes."""

from jaxkern.plot.checks import diagnostics, gram, losses, search
from jaxkern.plot.curves import band, draws
from jaxkern.plot.maps import surface
from jaxkern.plot.variograms import variogram

__all__ = ["band", "diagnostics", "draws", "gram", "losses", "search", "surface", "variogram"]
