"""The inference methods, one to a file or folder, and the classes that a new one extends."""

from jaxkern.gp.inference.base import Conditioned, Evidence, Inference, Whitened

__all__ = ["Conditioned", "Evidence", "Inference", "Whitened"]
