"""The picture by which to judge a model's predictions."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from jaxkern.core.inputs import as_array
from jaxkern.gp.reading import Arrays, read_data
from jaxkern.gp.verbs import leave_one_out
from jaxkern.plot.axes import one_output
from jaxkern.runtime.float64 import follows_data

_LEVELS = np.linspace(0.05, 0.95, 19)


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
