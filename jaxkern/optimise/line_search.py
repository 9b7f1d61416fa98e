"""Line searches: by halving for Newton's steps, and for the weak Wolfe conditions for L-BFGS."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxkern.core.arrays import namespace
from jaxkern.runtime.loops import FALSE, branch, int32, repeat_while, select

MAX_TRIALS = 15


class Attempt(NamedTuple):
    """What a share t of a step led to, and whether to try that same share in another way."""

    t: Float[Array, ""]
    accepted: Bool[Array, ""]
    found: Any
    again: Bool[Array, ""] = FALSE


def backtrack(attempt: Callable[[Array, Attempt], Attempt], blank: Any, shortest: Any) -> Attempt:
    """Halve t from 1 until `attempt(t, last)` is accepted. `blank` is shaped like what it finds."""
    return repeat_while(
        lambda last: ~last.accepted & (last.again | (last.t > shortest)),
        lambda last: attempt(select(last.again, last.t, last.t / 2), last),
        Attempt(shortest.dtype.type(2), FALSE, blank),
    )


class Trial(NamedTuple):
    """A point, with the loss and its gradient there."""

    x: Float[Array, " k"]
    value: Float[Array, ""]
    gradient: Float[Array, " k"]

    @property
    def finite(self) -> Bool[Array, ""]:
        """Whether the value and the gradient are."""
        xp = namespace(self.value)
        return xp.isfinite(self.value + (0 * self.gradient) @ self.gradient)


class Line(NamedTuple):
    """A search from `origin`, whose next `length` lies between `low` and `high`.

    Where values are too inexact to compare, it goes by the slope alone (Hager and Zhang, 2005).
    """

    origin: Trial
    direction: Float[Array, " k"]
    slope: Float[Array, ""]  # at the origin
    longest: Float[Array, ""]
    length: Float[Array, ""]
    low: Float[Array, ""]
    high: Float[Array, ""]
    trials: Int[Array, ""]

    @classmethod
    def along(cls, origin: Trial, direction: Array, reach: Array) -> Self:
        """A new search, in which no coordinate may move further than its `reach`."""
        xp, zero = namespace(direction), direction.dtype.type(0)
        longest = (reach / abs(direction)).min(initial=np.inf)
        slope, length = (origin.gradient * direction).sum(), xp.minimum(longest, 1)
        return cls(origin, direction, slope, longest, length, zero, zero + np.inf, int32(0))

    @property
    def point(self) -> Float[Array, " k"]:
        """Where to evaluate next."""
        return self.origin.x + self.length * self.direction

    def judge(self, trial: Trial, roundoff: Array) -> tuple[Bool[Array, ""], Self]:
        """Whether to accept the trial at `point`, and how the search goes on if not.

        Values that differ by less than `roundoff` cannot be told apart.
        """
        slope = (trial.gradient * self.direction).sum()
        fell = trial.value <= self.origin.value + 1e-4 * self.length * self.slope
        seems_to = (trial.value <= self.origin.value + roundoff) & (slope <= -0.8 * self.slope)
        lower = trial.finite & (fell | seems_to)
        far_enough = (slope >= 0.9 * self.slope) | (self.length >= self.longest)
        accepted = lower & (far_enough | (self.trials + 1 >= MAX_TRIALS))
        return accepted, branch(accepted, lambda: self, lambda: self._narrowed(trial, lower))

    def _narrowed(self, trial: Trial, too_short: Array) -> Self:
        """Grow the step until it is bracketed. Then bisect, or at first go to a parabola's foot."""
        xp, number = namespace(trial.value), self.direction.dtype.type
        low, high = select(too_short, (self.length, self.high), (self.low, self.length))
        drop = self.slope * self.length
        foot = xp.fmin(xp.fmax(0.5 * drop / (drop + self.origin.value - trial.value), 0.1), 0.5)
        share = select(low > 0, 0.5, select(trial.finite, foot, number(0.25)))
        longer = xp.minimum(4 * self.length, self.longest)
        length = select(high == np.inf, longer, low + share * (high - low))
        return self._replace(length=length, low=low, high=high, trials=self.trials + 1)
