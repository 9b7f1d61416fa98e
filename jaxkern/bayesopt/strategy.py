"""A search's settings, and the points that they choose after a history. It keeps no state."""

import dataclasses
from typing import Any, Self

import numpy as np
from jaxtyping import Float, PRNGKeyArray

from jaxkern.bayesopt.acquisitions import ACQUISITIONS
from jaxkern.bayesopt.history import History
from jaxkern.bayesopt.proposal import guided, spread_out
from jaxkern.bayesopt.spaces import Space, floats
from jaxkern.bayesopt.targets import evaluations, padded_size
from jaxkern.host import branch, namespace
from jaxkern.inputs import as_count, require_key


@dataclasses.dataclass(frozen=True)
class Strategy:
    """The checked arguments that `suggest` and `minimize` share."""

    key: PRNGKeyArray
    space: Space
    acquisition: str
    noisy: bool
    n_initial: int
    batch_size: int

    @classmethod
    def checked(
        cls, key: Any, space: Space, acquisition: Any, noisy: Any, n_initial: Any, batch_size: Any
    ) -> Self:
        """The strategy of a user's arguments."""
        require_key(key)
        if not isinstance(acquisition, str) or acquisition not in ACQUISITIONS:
            raise ValueError(
                f"acquisition is {acquisition!r}, but must be one of {list(ACQUISITIONS)}."
            )
        default = min(2 * len(space.cube.variables) + 2, 20)
        n_initial = default if n_initial is None else as_count(n_initial, "n_initial")
        batch_size = 1 if batch_size is None else as_count(batch_size, "batch_size")
        return cls(key, space, acquisition, bool(noisy), n_initial, batch_size)

    @np.errstate(all="ignore")
    def points(self, history: History, pending: Any, count: int) -> Float[np.ndarray, "count d"]:
        """The first `count` points of the next batch."""
        X, n = namespace(history.X, pending).vstack([history.X, pending]), len(history.y)
        size, new = padded_size(len(X) + self.batch_size), range(len(X), len(X) + count)
        U = self.space.to_cube(X)
        U = namespace(U).vstack([U, np.full((size - len(U), U.shape[1]), 0.5)])
        static = {"rows": size, "cube": self.space.cube, "n": n, "new": new}

        def by_model() -> Any:
            data, noisy = evaluations(history, size), np.bool_(self.noisy)
            return guided(self.key, U, data, noisy, acquisition=self.acquisition, **static)

        informed = n >= self.n_initial and history.succeeded.sum() >= 2
        places = branch(informed, by_model, lambda: spread_out(self.key, U, **static))
        return self.space.from_cube(floats(places))

    def rest_of_batch(self, history: History) -> Float[np.ndarray, "m d"]:
        """The points up to the next multiple of the batch size.

        If the last rows are the start of a batch that was broken off, these are its remainder.
        """
        n, none = len(history.y), history.X[:0]
        end = n - n % self.batch_size + self.batch_size

        def begins_a_batch(start: int, count: int) -> bool:
            chosen = self.points(history.first(start), none, count)
            ours, theirs = map(self.space.to_cube, (chosen, history.X[start : start + count]))
            return np.allclose(ours, theirs, rtol=0, atol=1e-6)

        # One point is enough to rule out most starts.
        starts = (s for s in range(end - self.batch_size, n) if begins_a_batch(s, 1))
        start = next((s for s in starts if begins_a_batch(s, n - s)), n)
        return self.points(history.first(start), none, end - start)[n - start :]
