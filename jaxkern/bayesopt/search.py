"""The search loop, and one step of it."""

import dataclasses
import numbers
import warnings
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from jaxkern.bayesopt.acquisitions import ACQUISITIONS
from jaxkern.bayesopt.proposal import propose, shifted, sobol_digits
from jaxkern.bayesopt.surrogate import learn, standardise
from jaxkern.errors import ConvergenceWarning, is_traced
from jaxkern.host import branch, namespace
from jaxkern.inputs import as_count, as_numbers, require, require_key, unmasked
from jaxkern.progress import progress_bar


@dataclasses.dataclass(frozen=True, eq=False)
class SearchResult:
    """What `minimize` found, in NumPy float64 whatever JAX's precision.

    Attributes:
        x: The best point evaluated, of shape `(d,)`. NaN if no evaluation was finite.
        fun: Its value. With `noisy=True`, the point and its value go by the model's mean.
        X: Every point evaluated, in order, of shape `(n, d)`.
        y: What the objective returned for each, failures included.
    """

    x: Float[np.ndarray, " d"]
    fun: float
    X: Float[np.ndarray, "n d"] = dataclasses.field(repr=False)
    y: Float[np.ndarray, " n"] = dataclasses.field(repr=False)


def _floats(array: Any) -> Any:
    return array.astype(float) if is_traced(array) else np.array(array, float)


def _as_bounds(bounds: Any) -> Any:
    bounds = _floats(as_numbers(bounds, "bounds"))
    if bounds.ndim not in (1, 2) or bounds.shape[-1] != 2 or bounds.size == 0:
        raise ValueError(
            f"bounds has shape {bounds.shape}, but must have shape (d, 2): a row of a lower and "
            "an upper limit for each variable."
        )
    bounds = bounds.reshape(-1, 2)
    rule = "below the upper limit beside it; hold a fixed variable inside the objective"
    require(bounds, lambda b: (b[:, 0] < b[:, 1])[:, None], "bounds", rule)
    return bounds


def _as_history(X: Any, y: Any, bounds: Any) -> tuple[Any, Any]:
    d = len(bounds)
    if (X is None) != (y is None):
        raise ValueError("Only one of X and y is given, but earlier evaluations need both.")
    X = _floats(as_numbers([] if X is None else X, "X"))
    try:
        if is_traced(y):
            y = _floats(jnp.asarray(y))
        else:
            y = np.asarray([] if y is None else unmasked(y))
            y = y.astype(float, casting="unsafe" if y.dtype == object else "same_kind")
    except (TypeError, ValueError) as error:
        raise ValueError(f"y must hold real numbers, with NaN for a failure: {error}") from error
    X = X.reshape(-1, d) if X.size == 0 or X.ndim == 1 and d == 1 else X
    if X.shape[1:] != (d,) or y.shape not in ((len(X),), (len(X), 1)):
        raise ValueError(
            f"X has shape {X.shape}, y has shape {y.shape} and bounds has shape {bounds.shape}, "
            f"but X must have shape (n, {d}) and y shape (n,)."
        )
    if not is_traced(bounds):
        slack = 1e-6 * (bounds[:, 1] - bounds[:, 0])
        low, high = bounds[:, 0] - slack, bounds[:, 1] + slack
        rule = "within bounds: widen them, or drop the row"
        require(X, lambda X: (low <= X) & (high >= X), "X", rule)
    return X, y.reshape(-1)


def _check_options(key: Any, acquisition: Any, n_initial: Any, d: int) -> int:
    require_key(key)
    if not isinstance(acquisition, str) or acquisition not in ACQUISITIONS:
        raise ValueError(
            f"acquisition is {acquisition!r}, but must be one of {list(ACQUISITIONS)}."
        )
    return min(2 * d + 2, 20) if n_initial is None else as_count(n_initial, "n_initial")


def _as_value(value: Any) -> float:
    array = np.asarray(unmasked(value))
    if not isinstance(value, numbers.Real) and (
        array.size != 1 or not np.can_cast(array.dtype, float, "same_kind")
    ):
        raise ValueError(f"f returned {value!r}, but must return one real number, or NaN.")
    return float(array.item())


def _in_cube(X: Any, bounds: Any) -> Any:
    return (X - bounds[:, 0]) / (bounds[:, 1] - bounds[:, 0])


def _next_point(
    key: PRNGKeyArray, X: Any, y: Any, bounds: Any, acquisition: str, noisy: bool, n_initial: int
) -> Any:
    def spread_out() -> Any:
        return shifted(key, sobol_digits(len(bounds), len(y) + 1)[-1])

    def guided() -> Any:
        surrogate = learn(standardise(_in_cube(X, bounds), y)[0], np.bool_(noisy), rows=len(y))
        return propose(key, len(y), surrogate, rows=len(y), acquisition=acquisition)

    informed = len(y) >= n_initial and (abs(y) < np.inf).sum() >= 2
    point, (low, high) = _floats(branch(informed, guided, spread_out)), bounds.T
    xp = namespace(point, bounds)
    return xp.where(low < high, xp.clip(low * (1 - point) + high * point, low, high), np.nan)


def _result(history: list[tuple[np.ndarray, float]], d: int) -> SearchResult:
    X, y = np.array([x for x, _ in history]).reshape(-1, d), np.array([v for _, v in history])
    if not np.isfinite(y).any():
        return SearchResult(np.full(d, np.nan), np.nan, X, y)
    row = np.argmin(np.where(np.isfinite(y), y, np.inf))
    return SearchResult(X[row].copy(), float(y[row]), X, y)


def _denoised(result: SearchResult, bounds: np.ndarray) -> SearchResult:
    """The lowest of many noisy values is mostly luck, so go by the model's mean."""
    data, level, scale = standardise(_in_cube(result.X, bounds), result.y)
    surrogate = learn(data, np.True_, rows=len(data.y))
    fun = float(level + scale * float(surrogate.best_mean))
    return dataclasses.replace(result, x=result.X[int(surrogate.best_row)].copy(), fun=fun)


def suggest(
    key: PRNGKeyArray,
    X: Any,
    y: Any,
    bounds: Any,
    *,
    acquisition: str = "expected_improvement",
    noisy: bool = False,
    n_initial: int | None = None,
) -> Float[np.ndarray, " d"]:
    """The next point to evaluate in a search for the minimum, for experiments run elsewhere.

    Pass the same `key` at every step: the points are then those that `minimize` would choose.
    `X` and `y` hold the evaluations so far, and may be empty; NaN in `y` marks a failure. The
    other arguments are those of `minimize`. It works under `jit` and `vmap`.

    Example:
        ```python
        X, y = [[0.1], [0.4], [0.6], [0.9]], [0.8, 0.2, 0.1, 0.7]
        x = jk.bayesopt.suggest(jax.random.key(0), X, y, [[0.0, 1.0]])
        ```
    """
    bounds = _as_bounds(bounds)
    n_initial = _check_options(key, acquisition, n_initial, len(bounds))
    return _next_point(key, *_as_history(X, y, bounds), bounds, acquisition, bool(noisy), n_initial)


def minimize(
    key: PRNGKeyArray,
    f: Callable[[np.ndarray], Any],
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
) -> SearchResult:
    """Minimise a costly function inside a box, guided by a Gaussian process of its values.

    An exception, `KeyboardInterrupt` included, reaches the caller as it is, and carries every
    finished evaluation as a `SearchResult` in its attribute `partial_result`.

    Args:
        key: A random key.
        f: Any Python function of a NumPy array of shape `(d,)` that returns a number. NaN or an
            infinity marks a failure, which is recorded and steered away from.
        bounds: The lower and upper limit of each variable, of shape `(d, 2)`.
        n_evaluations: The number of evaluations in all, those in `X` included.
        X: Points evaluated earlier, of shape `(n, d)`. With the same key, the search goes on as
            if it had never stopped.
        y: Their values.
        acquisition: `"expected_improvement"` (in logarithms), `"confidence_bound"` (the mean less
            two standard deviations) or `"thompson"` (the minimum of one posterior draw).
        noisy: Expect noise in the values, and judge the best point by the model's mean.
        n_initial: How many evaluations precede the first model, at points of a Sobol sequence.
            The default is 2d + 2, and at most 20.
        callback: Called with the result so far after each evaluation, for instance to save it.
        progress: Force the progress bar on or off. By default a long search shows it in a
            terminal or a notebook.

    Example:
        ```python
        result = jk.bayesopt.minimize(jax.random.key(0), lambda x: (x[0] - 1) ** 2, [[-3, 3]], 10)
        result.x, result.fun
        ```
    """
    if is_traced(key, bounds, X, y):
        raise ValueError("minimize calls a Python function, so it cannot be traced; suggest can.")
    for name, value in (("f", f), ("callback", print if callback is None else callback)):
        if not callable(value):
            raise ValueError(f"{name} is {value!r}, but must be a function of one argument.")
    bounds = _as_bounds(bounds)
    n_initial = _check_options(key, acquisition, n_initial, len(bounds))
    history = list(zip(*_as_history(X, y, bounds), strict=True))
    if as_count(n_evaluations, "n_evaluations") < len(history):
        raise ValueError(
            f"n_evaluations is {n_evaluations}, but it counts the {len(history)} rows of X too. "
            f"For that many more, give {n_evaluations + len(history)}."
        )
    try:
        result = _result(history, len(bounds))
        with progress_bar("minimize", n_evaluations - len(history), progress) as bar:
            while len(history) < n_evaluations:
                x = _next_point(
                    key, result.X, result.y, bounds, acquisition, bool(noisy), n_initial
                )
                history.append((x, _as_value(f(x.copy()))))
                result = _result(history, len(bounds))
                if callback is not None:
                    callback(_result(history, len(bounds)))
                bar.set_postfix_str(f"best {result.fun:.6g}", refresh=False)
                bar.update()
        if np.isnan(result.fun):
            message = "f was not finite at any point tried, so x and fun are NaN."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return _denoised(result, bounds) if noisy and np.isfinite(result.fun) else result
    except BaseException as error:
        vars(error)["partial_result"] = _result(history, len(bounds))
        error.add_note(
            f"The {len(history)} finished evaluations are in this exception's .partial_result "
            "(at a prompt, sys.last_value.partial_result). Give minimize its X and y to resume."
        )
        raise
