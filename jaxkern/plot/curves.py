"""Pictures along one input column, and those by which to judge a model or a search."""

from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxkern.covariance import matrices
from jaxkern.gp.verbs import predict, sample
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
