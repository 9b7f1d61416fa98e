"""The search loop, one step of it, and its result."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float, PRNGKeyArray

from jaxkern.bayesopt.proposal import ACQUISITIONS, guided, learnt_from, spread_out
from jaxkern.bayesopt.spaces import History, Space, as_history, as_space, floats
from jaxkern.bayesopt.surrogate import evaluations, moments, padded_size, usable
from jaxkern.core.arrays import is_traced, namespace, on_host
from jaxkern.core.errors import ConvergenceWarning
from jaxkern.core.inputs import as_count, require_key
from jaxkern.runtime.float64 import follows_data, in_callers_mode, in_float64
from jaxkern.runtime.loops import branch, progress_bar


@dataclasses.dataclass(frozen=True, eq=False)
class SearchResult:
    """What `minimize` found. Its arrays are NumPy's, in float64 whatever JAX's precision.

    Attributes:
        x: The best feasible point evaluated: an array of shape `(d,)`, or a dict. Its entries are
            NaN if there is none.
        fun: Its value. With `noisy=True`, the point and its value go by the model's mean, and the
            models of the constraints believe that it is feasible.
        X: Every point evaluated, in order: an array of shape `(n, d)`, or a list of dicts.
        y: What the objective returned for each, failures included.
        constraints: The constraints measured at each, of shape `(n, n_constraints)`. True is 1 and
            False is −1.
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
    """The lowest of many noisy values is mostly luck, so go by the models' means."""
    n, size = len(history.y), padded_size(len(history.y))
    if not history.feasible.any():
        return None, np.nan
    U, data = space.to_cube(history.X)[np.arange(size) % n], evaluations(history, size)
    learnt = learnt_from(U, data, np.True_, rows=size, cube=space.cube, n=n)
    if not learnt.feasible.any():
        return None, np.nan
    row, (level, scale) = int(learnt.best_row), moments(history.y, usable(history))
    return row, float(level + scale * float(learnt.means[0, row]))


def result_of(space: Space, history: History, *, noisy: bool = False) -> SearchResult:
    """The history as a user gets it, with its best point."""
    row, fun = _lowest_mean(space, history) if noisy else lowest(history)
    best = np.full((1, history.X.shape[1]), np.nan) if row is None else history.X[[row]]
    X, y, constraints = space.written(history.X), history.y.copy(), history.constraints.copy()
    return SearchResult(space.written(best)[0], fun, X, y, constraints)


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


@follows_data(rounds=False)
def suggest(
    key: PRNGKeyArray,
    X: Any,
    y: Any,
    bounds: Any,
    *,
    acquisition: str = "expected_improvement",
    noisy: bool = False,
    n_initial: int | None = None,
    batch_size: int | None = None,
    pending: Any = None,
    constraints: Any = None,
) -> Any:
    """The next point to evaluate in a search for the minimum, for experiments run elsewhere.

    Pass the same `key` at every step: the points are then those that `minimize` would choose.
    Where `bounds` is an array, it works under `jit` and `vmap`.

    Args:
        key: A random key.
        X: The points evaluated so far, as for `minimize`. It may be empty.
        y: Their values, with NaN for a failure.
        bounds: As for `minimize`.
        acquisition: As for `minimize`.
        noisy: As for `minimize`.
        n_initial: As for `minimize`.
        batch_size: For that many different points, to run side by side: an array of shape
            `(batch_size, d)`, or a list of dicts. None gives one point: of shape `(d,)`, or a dict.
        pending: Points that are still running, in the form of `X`. The new ones keep away.
        constraints: What was measured beside `y`, of shape `(n, c)`. A point is feasible where
            all are zero or more, or True.

    Example:
        ```python
        X, y = [[0.1], [0.4], [0.6], [0.9]], [0.8, 0.2, 0.1, 0.7]
        x = jk.bayesopt.suggest(jax.random.key(0), X, y, [[0.0, 1.0]])
        more = jk.bayesopt.suggest(jax.random.key(0), X, y, [[0.0, 1.0]], batch_size=2, pending=[x])
        ```
    """
    space = as_space(bounds, traced=not on_host(key, X, y, pending, constraints))
    strategy = Strategy.checked(key, space, acquisition, noisy, n_initial, batch_size)
    history = as_history(space, X, y, constraints)
    pending = space.read([] if pending is None else pending, "pending")
    points = space.written(strategy.points(history, pending, strategy.batch_size))
    return points[0] if batch_size is None else points


def minimize(
    key: PRNGKeyArray,
    f: Callable[[Any], Any],
    bounds: Any,
    n_evaluations: int,
    *,
    X: Any = None,
    y: Any = None,
    acquisition: str = "expected_improvement",
    noisy: bool = False,
    n_initial: int | None = None,
    callback: Callable[[SearchResult], Any] | None = None,
    progress: bool | None = None,
    batch_size: int | None = None,
    n_constraints: int = 0,
    constraints: Any = None,
) -> SearchResult:
    """Minimise a costly function, guided by a Gaussian process of its values.

    An exception, `KeyboardInterrupt` included, reaches the caller as it is, and carries every
    finished evaluation as a `SearchResult` in its attribute `partial_result`.

    Args:
        key: A random key.
        f: Any Python function of one point that returns a number. NaN or an infinity marks a
            failure, which is recorded and steered away from.
        bounds: The lower and upper limit of each variable, of shape `(d, 2)`; a point is then a
            NumPy array of shape `(d,)`. Or a dict of `Real`, `Integer` and `Choice`; a point is
            then a dict with the same keys.
        n_evaluations: The number of evaluations in all, those in `X` included.
        X: Points evaluated earlier: an array of shape `(n, d)`, or where `bounds` is a dict, a
            list of dicts or a frame. With the same key, the search goes on as if it had never
            stopped.
        y: Their values.
        acquisition: `"expected_improvement"` (in logarithms), `"confidence_bound"` (the mean less
            two standard deviations) or `"thompson"` (the minimum of one posterior draw).
        noisy: Expect noise in the values, and judge the best point by the model's mean. Without
            it, no point is repeated while another is left.
        n_initial: How many evaluations precede the first model, at points of a Sobol sequence.
            The default is 2d + 2, and at most 20.
        callback: Called with the result so far after each evaluation, for instance to save it.
        progress: Force the progress bar on or off. By default a long search shows it in a
            terminal or a notebook.
        batch_size: Choose this many points at a time, before the value of any is known. `f` still
            gets them one by one.
        n_constraints: With c of them, `f` returns a pair of its value and c numbers or booleans.
            A point is feasible where all those are zero or more, or True.
        constraints: Those measured at `X`, of shape `(n, c)`.

    Example:
        ```python
        result = jk.bayesopt.minimize(jax.random.key(0), lambda x: (x[0] - 1) ** 2, [[-3, 3]], 10)
        result.x, result.fun
        ```
    """
    if is_traced(key, bounds, X, y, constraints):
        raise ValueError("minimize calls a Python function, so it cannot be traced; suggest can.")
    for name, value in (("f", f), ("callback", print if callback is None else callback)):
        if not callable(value):
            raise ValueError(f"{name} is {value!r}, but must be a function of one argument.")
    space, c = as_space(bounds, traced=False), as_count(n_constraints, "n_constraints", 0)
    strategy = Strategy.checked(key, space, acquisition, noisy, n_initial, batch_size)
    history = as_history(space, X, y, constraints, c)
    if as_count(n_evaluations, "n_evaluations") < (n := len(history.y)):
        raise ValueError(
            f"n_evaluations is {n_evaluations}, but it counts the {n} rows of X too. "
            f"For that many more, give {n_evaluations + n}."
        )
    f, callback = in_callers_mode(f), None if callback is None else in_callers_mode(callback)
    try:
        with in_float64(), progress_bar("minimize", n_evaluations - n, progress) as bar:
            while remaining := n_evaluations - len(history.y):
                for x in strategy.rest_of_batch(history)[:remaining]:
                    history = history.plus(x, f(space.written(x[None])[0]))
                    if callback is not None:
                        callback(result_of(space, history))
                    bar.set_postfix_str(f"best {lowest(history)[1]:.6g}", refresh=False)
                    bar.update()
            result = result_of(space, history, noisy=strategy.noisy)
        if np.isnan(result.fun):
            fault = "feasible" if np.isfinite(history.y).any() else "finite"
            fault += ", but for noise," * bool(history.feasible.any())
            message = f"f was not {fault} at any point tried, so x and fun are NaN."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return result
    except BaseException as error:
        vars(error)["partial_result"] = result_of(space, history)
        error.add_note(
            f"The {len(history.y)} finished evaluations are in this exception's .partial_result "
            "(at a prompt, sys.last_value.partial_result). Give minimize its "
            f"{'X, y and constraints' if c else 'X and y'} to resume."
        )
        raise
