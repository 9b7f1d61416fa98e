"""Inference in linear time on one column."""

from jaxkern.gp.inference.state_space.blockwise import Swept
from jaxkern.gp.inference.state_space.method import StateSpace
from jaxkern.gp.inference.state_space.stepwise import Smoothed

__all__ = ["Smoothed", "StateSpace", "Swept"]
