"""Bayesian optimisation: the minimum of a costly function, from few evaluations."""

from jaxkern.bayesopt.search import SearchResult, minimize, suggest
from jaxkern.bayesopt.variables import Choice, Integer, Real

__all__ = ["Choice", "Integer", "Real", "SearchResult", "minimize", "suggest"]
