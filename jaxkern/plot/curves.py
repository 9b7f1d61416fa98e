"""Pictures along one input column."""

from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray
from matplotlib.axes import Axes

from jaxkern.gp.verbs import predict, sample
from jaxkern.plot.axes import Table, new_unless, observations, one_output, table


def _in_order(source: Any, X: Any) -> Table:
    found = table(source, X, "X", 1)
    return found._replace(rows=np.sort(found.rows, axis=0))


def _with_data(ax: Axes | None, source: Any, X: Table, data: Any, output: int | None) -> Axes:
    found = None if data is None else observations(source, data, 1, output)
    ax = new_unless(ax)
    if found is not None:
        x, y = X.along(0, found[0].rows[:, 0]), found[1].along(0)
        ax.plot(x, y, ".", color="black", markersize=4, zorder=1.5, label="data")
        ax.set_xlabel(found[0].columns[0].name or ax.get_xlabel(), parse_math=False)
        found[1].label(ax.yaxis, 0)
    return ax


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
    X = _in_order(gp_or_posterior, X)
    found = np.asarray(sample(key, gp_or_posterior, X.rows, num_samples))
    paths = np.stack([one_output(path, output, "A draw") for path in found], axis=1)
    ax = _with_data(ax, gp_or_posterior, X, data, output)
    ax.plot(X.along(0), paths, linewidth=1)
    X.label(ax.xaxis, 0)
    return ax
