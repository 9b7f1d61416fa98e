"""Saving and loading."""

from jaxkern.io.files import load, save

__all__ = ["load", "save"]
