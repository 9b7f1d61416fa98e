"""What a search has found."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxkern.bayesopt.history import History
from jaxkern.bayesopt.proposal import learnt_from
from jaxkern.bayesopt.spaces import Space
from jaxkern.bayesopt.surrogate import evaluations, moments, padded_size, usable


@dataclasses.dataclass(frozen=True, eq=False)
class SearchResult:
    """What `minimize` found. Its arrays are NumPy's, in float64 whatever JAX's precision.

    Attributes:
        x: The best feasible point evaluated: an array of shape `(d,)`, or a dict. Its entries are
            NaN if there is none.
        fun: Its value. With `noisy=True`, the point and its value go by the model's mean.
        X: Every point evaluated, in order: an array of shape `(n, d)`, or a list of dicts.
        y: What the objective returned for each, failures included.
        constraints: The constraints measured at each, of shape `(n, n_constraints)`.
    """

    x: Any
    fun: float
    X: Any = dataclasses.field(repr=False)
    y: Float[np.ndarray, " n"] = dataclasses.field(repr=False)
    constraints: Any = dataclasses.field(default=None, repr=False)

    @property
    def feasible(self) -> Bool[np.ndarray, " n"]:
        """Whether each evaluation gave a finite value, and met every constraint."""
        holds = True if self.constraints is None else np.all(self.constraints >= 0, axis=1)
        return np.isfinite(self.y) & holds


def lowest(history: History) -> tuple[int | None, float]:
    """The row and the value of the best feasible evaluation."""
    if not history.feasible.any():
        return None, np.nan
    row = int(np.argmin(np.where(history.feasible, history.y, np.inf)))
    return row, float(history.y[row])


@np.errstate(all="ignore")
def _lowest_mean(space: Space, history: History) -> tuple[int | None, float]:
    """The lowest of many noisy values is mostly luck, so go by the model's mean."""
    n, size = len(history.y), padded_size(len(history.y))
    if not (data := evaluations(history, size)).feasible.any():
        return lowest(history)
    U = space.to_cube(history.X)[np.arange(size) % n]
    learnt = learnt_from(U, data, np.True_, rows=size, cube=space.cube, n=n)
    row, (level, scale) = int(learnt.best_row), moments(history.y, usable(history))
    return row, float(level + scale * float(learnt.means[0, row]))


def result_of(space: Space, history: History, *, noisy: bool = False) -> SearchResult:
    """The history as a user gets it, with its best point."""
    row, fun = _lowest_mean(space, history) if noisy else lowest(history)
    best = np.full((1, history.X.shape[1]), np.nan) if row is None else history.X[[row]]
    X, y, constraints = space.written(history.X), history.y.copy(), history.constraints.copy()
    return SearchResult(space.written(best)[0], fun, X, y, constraints)
