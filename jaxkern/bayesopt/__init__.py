"""Bayesian optimisation: the minimum of a costly function, from few evaluations."""

from jaxkern.bayesopt.search import SearchResult, minimize, suggest

__all__ = ["SearchResult", "minimize", "suggest"]
