"""The picture by which to judge a model's predictions."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from jaxkern.core.arrays import to_host
from jaxkern.core.errors import ConvergenceWarning, JitterWarning
from jaxkern.core.inputs import as_count
from jaxkern.core.parameters import trainable
from jaxkern.core.paths import leaf_paths
from jaxkern.fitting.fit import fit
from jaxkern.fitting.infer import infer, sizes
from jaxkern.gp.mixture import Mixture
from jaxkern.gp.model import Data, Model
from jaxkern.gp.reading import Arrays, read_data
from jaxkern.gp.verbs import checked_problem, condition, leave_one_out, predict, require_model
from jaxkern.plot.axes import one_output
from jaxkern.runtime.float64 import follows_data

_LEVELS = np.linspace(0.05, 0.95, 19)
# With so many targets for each fitted number, a fit hides about 4% of the squared errors.
_PLENTY = 50


def _typed(model: Model) -> list[str]:
    """The paths of the values that have three digits at most, which no search would end at."""

    def is_short(leaf: Any) -> bool:
        return all(math.isclose(v, float(f"{v:.3g}"), rel_tol=1e-7) for v in np.ravel(leaf))

    parts = zip(leaf_paths(model), jax.tree.leaves(model), trainable(model), strict=True)
    return [path for path, leaf, moves in parts if moves and is_short(leaf)]


def _folds(
    model: Model, data: Data, kept: np.ndarray, count: int, learn: Callable[..., Any]
) -> Iterator[tuple[Any, np.ndarray]]:
    """Each fold's rows, and a prediction of all the rows from a model that has not seen those."""
    X, y, y_variance, _, given = data.filled()
    where = np.ones(y.shape if model._shape == y.shape[1:] else len(y), bool)
    where = where if data.where is None else data.where
    fold = np.full(len(y), -1)
    fold[np.random.default_rng(0).permutation(np.flatnonzero(kept))] = np.arange(kept.sum()) % count
    for j in range(fold.max() + 1):
        rows = {"y_variance": y_variance, "where": (where.T & (fold != j)).T, "given": given}
        with warnings.catch_warnings():  # how well a fold's fit did is what the picture shows
            warnings.simplefilter("ignore", ConvergenceWarning)
            warnings.simplefilter("ignore", JitterWarning)
            posterior = learn(model, X, y, **rows)
        yield predict(posterior, X, noisy=True, y_variance=y_variance, given=given), fold == j


@follows_data
def diagnostics(
    gp: Any,
    /,
    X: Any,
    y: Any,
    *,
    y_variance: Any = None,
    where: Any = None,
    given: Any = None,
    output: int | None = None,
    folds: int = 10,
    ax: Any = None,
    **options: Any,
) -> tuple[Axes, Axes]:
    """Held-out residuals against their predictions, and the coverage of their intervals.

    Under a sound model the residuals have unit spread and no pattern, and the coverage follows
    the diagonal. Intervals of labels and counts hold at least their level, so they lie above it.

    Hyperparameters that have seen a row predict it too well, so they are learnt again without each
    fold of rows. With over 50 rows for each of them that no longer matters, so they are held, and
    `leave_one_out` serves where the method has it.

    Args:
        gp: The result of `infer`, to judge that; or a model, to judge `fit` and `condition`.
        X: The inputs. They, `y`, `y_variance`, `where` and `given` are those of the fit.
        output: Which of several outputs to show.
        folds: How many times to learn the hyperparameters.
        ax: A pair of axes to draw on.
        options: The further keywords of the fit, such as `frozen`, `bounds` and `log_prior`. By
            default, values of up to three digits count as yours, and are held.
    """
    folds, integrates = as_count(folds, "folds", 2), isinstance(gp, Mixture)
    require_model(model := gp.model if integrates else gp)
    model, arrays, _ = read_data(model, Arrays(X, y, y_variance, where, given))
    data = to_host(checked_problem(model, arrays)[1])

    def chosen(values: Any) -> np.ndarray:
        is_shared = np.ndim(values) == 1 and data.y.ndim > 1
        return values if is_shared else one_output(values, output, "The prediction")

    kept = np.ones(len(data.y), bool) if data.where is None else chosen(data.where)
    # A censored row holds only a bound.
    kept = kept & (data.given.get("censored", 0) == 0) & (data.given.get("weight", 1) > 0)
    n, k = sizes(model, data, options.setdefault("frozen", _typed(model)))

    def learn(model: Model, X: Any, y: Any, **rows: Any) -> Any:
        if n > _PLENTY * k:
            return condition(model, X, y, **rows)
        if integrates:
            return infer(model, X, y, **rows, **options)
        return condition(fit(model, X, y, **rows, **options).model, X, y, **rows)

    parts: Any = _folds(model, data, kept, folds, learn)
    if n > _PLENTY * k:
        with contextlib.suppress(ValueError):  # not every method has a closed form for it
            whole = leave_one_out(model, X, y, y_variance=y_variance, where=where, given=given)
            parts = [(whole, kept)]
    y, (mean, std) = chosen(data.y), np.full((2, len(kept)), np.nan)
    inside = np.zeros(len(_LEVELS))
    for prediction, rows in parts:
        mean[rows], std[rows] = chosen(prediction.mean)[rows], chosen(prediction.std)[rows]
        ends = (map(chosen, prediction.interval(level)) for level in _LEVELS)
        inside += [np.sum(((lower <= y) & (y <= upper))[rows]) for lower, upper in ends]
    left, right = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")[1] if ax is None else ax
    left.plot(mean[kept], ((y - mean) / std)[kept], ".", color="black", markersize=4)
    left.axhspan(-1.96, 1.96, alpha=0.15, linewidth=0)
    left.set(xlabel="held-out prediction", ylabel="standardised residual")
    right.plot(_LEVELS, inside / kept.sum(), ".-", color="black")
    spread = 1.96 * np.sqrt(_LEVELS * (1 - _LEVELS) / kept.sum())
    right.fill_between(_LEVELS, _LEVELS - spread, _LEVELS + spread, alpha=0.15, linewidth=0)
    right.set(
        xlabel="level of the interval", ylabel="share of rows inside", xlim=(0, 1), ylim=(0, 1)
    )
    return left, right
