"""Pictures along one input column, and those by which to judge a model or a search."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from jaxtyping import PRNGKeyArray
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxkern.core.inputs import as_array
from jaxkern.covariance import matrices
from jaxkern.gp.reading import Arrays, read_data
from jaxkern.gp.verbs import leave_one_out, predict, sample
from jaxkern.kernels.base import Kernel
from jaxkern.plot.axes import Table, knowing, new_unless, observations, one_output, table
from jaxkern.runtime.float64 import follows_data


def _in_order(source: Any, X: Any) -> Table:
    found = table(source, X, "X", 1)
    return found._replace(rows=np.sort(found.rows, axis=0))


def _with_data(ax: Axes | None, source: Any, X: Table, data: Any, output: int | None) -> Axes:
    if data is None:
        return new_unless(ax)
    (inputs, y), ax = observations(source, data, 1, output), new_unless(ax)
    x = X.along(0, inputs.rows[:, 0])
    ax.plot(x, y.along(0), ".", color="black", markersize=4, zorder=1.5, label="data")
    ax.set_xlabel(inputs.columns[0].name or ax.get_xlabel(), parse_math=False)
    y.label(ax.yaxis, 0)
    return ax


@follows_data
def band(
    gp_or_posterior: Any,
    /,
    X: Any,
    *,
    data: tuple[Any, Any] | None = None,
    level: float = 0.95,
    noisy: bool = False,
    output: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The mean and a central interval along one input column.

    Args:
        gp_or_posterior: A posterior, or a model for its prior.
        X: Where to draw them, in any order.
        data: A pair `(X, y)` to show as points. Gaps in y may be NaN.
        level: The probability of the interval.
        noisy: Show the interval of an observation rather than of f.
        output: Which of several outputs to show.
        ax: The axes to draw on.
    """
    gp_or_posterior = knowing(gp_or_posterior, X)
    X = _in_order(gp_or_posterior, X)
    prediction = predict(gp_or_posterior, X.rows, noisy=noisy)
    mean, lower, upper = (
        one_output(values, output, "The prediction")
        for values in (prediction.mean, *prediction.interval(level))
    )
    ax = _with_data(ax, gp_or_posterior, X, data, output)
    colour = ax.plot(X.along(0), mean, label="mean")[0].get_color()
    label = f"{100 * level:g}% interval"
    ax.fill_between(X.along(0), lower, upper, color=colour, alpha=0.25, linewidth=0, label=label)
    X.label(ax.xaxis, 0)
    ax.legend()
    return ax


@follows_data
def draws(
    key: PRNGKeyArray,
    /,
    gp_or_posterior: Any,
    X: Any,
    num_samples: int = 5,
    *,
    data: tuple[Any, Any] | None = None,
    output: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Joint draws of f along one input column, from a posterior or a model's prior."""
    gp_or_posterior = knowing(gp_or_posterior, X)
    X = _in_order(gp_or_posterior, X)
    found = np.asarray(sample(key, gp_or_posterior, X.rows, num_samples))
    paths = np.stack([one_output(path, output, "A draw") for path in found], axis=1)
    ax = _with_data(ax, gp_or_posterior, X, data, output)
    ax.plot(X.along(0), paths, linewidth=1)
    X.label(ax.xaxis, 0)
    return ax


# Pictures by which to judge a model or a search.


_LEVELS = np.linspace(0.05, 0.95, 19)


@follows_data
def gram(kernel: Kernel, X: Any, *, ax: Axes | None = None) -> Axes:
    """The Gram matrix of the rows of `X`, in their order, with a colour bar."""
    K = np.asarray(matrices.gram(kernel, X))
    ax = new_unless(ax)
    ax.figure.colorbar(ax.imshow(K), ax=ax, label="k(xᵢ, xⱼ)")
    ax.set(xlabel="j", ylabel="i")
    return ax


@follows_data
def losses(result: Any, /, *, ax: Axes | None = None) -> Axes:
    """The loss of a result of `fit`, step by step."""
    ax = new_unless(ax)
    ax.plot(np.asarray(result.losses)[: int(result.steps)])
    ax.set(xlabel="step", ylabel="loss")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


@follows_data
def search(result: Any, /, *, ax: Axes | None = None) -> Axes:
    """Each value that `bayesopt.minimize` saw, and the best feasible one so far."""
    y = np.asarray(result.y, float)
    y, count = np.where(np.isfinite(y), y, np.nan), np.arange(1, len(y) + 1)
    ax = new_unless(ax)
    ax.plot(count, y, ".", color="black", label="value")
    best = np.fmin.accumulate(np.where(result.feasible, y, np.nan))
    ax.step(count, best, where="post", label="best so far")
    ax.set(xlabel="evaluation", ylabel="objective")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend()
    return ax


@follows_data
def diagnostics(
    gp: Any,
    /,
    X: Any,
    y: Any,
    *,
    y_variance: Any = None,
    where: Any = None,
    output: int | None = None,
    ax: Any = None,
) -> tuple[Axes, Axes]:
    """Leave-one-out residuals against their predictions, and the coverage of their intervals.

    Under a sound model the residuals have unit spread and no pattern, and the coverage follows
    the diagonal. Intervals of labels and counts hold at least their level, so they lie above it.
    The arguments are those of `leave_one_out`; `output` chooses one of several, and `ax` is a pair.
    """
    prediction = leave_one_out(gp, X, y, y_variance=y_variance, where=where)
    _, y, _, where = read_data(gp, Arrays(X, y, y_variance, where))[1]
    kept = (
        np.ones(len(prediction.mean), bool)
        if where is None
        else np.asarray(as_array(where, "where"), bool)
    )
    kept = kept if kept.ndim == 1 else one_output(kept, output, "where")

    def chosen(values: Any) -> np.ndarray:
        return one_output(values, output, "The prediction")[kept].astype(float)

    y, mean, std = map(chosen, (as_array(y, "y"), prediction.mean, prediction.std))
    ends = [map(chosen, prediction.interval(level)) for level in _LEVELS]
    coverage = [np.mean((lower <= y) & (y <= upper)) for lower, upper in ends]
    left, right = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")[1] if ax is None else ax
    left.plot(mean, (y - mean) / std, ".", color="black", markersize=4)
    left.axhspan(-1.96, 1.96, alpha=0.15, linewidth=0)
    left.set(xlabel="leave-one-out prediction", ylabel="standardised residual")
    right.plot(_LEVELS, coverage, ".-", color="black")
    spread = 1.96 * np.sqrt(_LEVELS * (1 - _LEVELS) / len(y))
    right.fill_between(_LEVELS, _LEVELS - spread, _LEVELS + spread, alpha=0.15, linewidth=0)
    right.set(
        xlabel="level of the interval", ylabel="share of rows inside", xlim=(0, 1), ylim=(0, 1)
    )
    return left, right
