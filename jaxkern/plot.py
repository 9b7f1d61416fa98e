"""Pictures. Each function draws on `ax`, or on a new figure, and returns the axes."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from jaxtyping import PRNGKeyArray
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxkern.covariance import matrices
from jaxkern.function import KernelFunction, evaluate
from jaxkern.gp.verbs import predict, sample
from jaxkern.inputs import as_count, as_numbers, as_rows, unmasked
from jaxkern.kernels.base import Kernel

__all__ = ["band", "draws", "gram", "losses", "search", "surface"]


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _columns(X: Any, name: str, count: int) -> np.ndarray:
    X = np.asarray(as_rows(X, name))
    if X.shape[1] != count:
        raise ValueError(
            f"{name} has shape {X.shape}, but this picture needs {count} column(s). band and "
            "draws show one input, surface shows two, and each shows one output: give band output=."
        )
    return X


def _chosen(values: Any, output: int | None) -> Any:
    if output is None:
        return values
    values = np.asarray(values).reshape(len(values), -1)
    if as_count(output, "output", 0) >= values.shape[1]:
        raise ValueError(f"output is {output}, but there are {values.shape[1]}, counted from 0.")
    return values[:, output]


def _data(data: tuple[Any, Any], count: int) -> tuple[np.ndarray, np.ndarray]:
    X, y = _columns(data[0], "The data's X", count), _columns(data[1], "The data's y", 1)[:, 0]
    if len(X) != len(y):
        raise ValueError(f"The data's X has shape {X.shape} and y {y.shape}; rows must agree.")
    return X, y


def _scatter(ax: Axes, data: tuple[Any, Any] | None) -> None:
    if data is not None:
        X, y = _data(data, 1)
        ax.plot(X[:, 0], y, ".", color="black", markersize=4, zorder=1.5, label="data")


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
        data: A pair `(X, y)` to show as points.
        level: The probability of the interval.
        noisy: Show the interval of an observation rather than of f.
        output: Which of several outputs to show. Its gaps in the data may be NaN.
        ax: The axes to draw on.
    """
    x = np.sort(_columns(X, "X", 1)[:, 0])
    prediction = predict(gp_or_posterior, x, noisy=noisy)
    mean, lower, upper = (
        _columns(_chosen(values, output), "The prediction", 1)[:, 0]
        for values in (prediction.mean, *prediction.interval(level))
    )
    ax = _axes(ax)
    if data is not None and output is not None:
        y = np.asarray(unmasked(data[1]), float)
        y = _chosen(y, output) if y.ndim == 2 else y
        data = _columns(data[0], "The data's X", 1)[~np.isnan(y)], y[~np.isnan(y)]
    _scatter(ax, data)
    colour = ax.plot(x, mean, label="mean")[0].get_color()
    label = f"{100 * level:g}% interval"
    ax.fill_between(x, lower, upper, color=colour, alpha=0.25, linewidth=0, label=label)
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
    ax: Axes | None = None,
) -> Axes:
    """Joint draws of f along one input column, from a posterior or a model's prior."""
    x = np.sort(_columns(X, "X", 1)[:, 0])
    paths = [
        _columns(path, "A draw", 1)
        for path in np.asarray(sample(key, gp_or_posterior, x, num_samples))
    ]
    ax = _axes(ax)
    _scatter(ax, data)
    ax.plot(x, np.hstack(paths), linewidth=1)
    return ax


def gram(kernel: Kernel, X: Any, *, ax: Axes | None = None) -> Axes:
    """The Gram matrix of the rows of `X`, in their order, with a colour bar."""
    K = np.asarray(matrices.gram(kernel, X))
    ax = _axes(ax)
    ax.figure.colorbar(ax.imshow(K), ax=ax, label="k(xᵢ, xⱼ)")
    ax.set(xlabel="j", ylabel="i")
    return ax


def losses(result: Any, /, *, ax: Axes | None = None) -> Axes:
    """The loss of a result of `fit`, step by step."""
    ax = _axes(ax)
    ax.plot(np.asarray(result.losses)[: int(result.steps)])
    ax.set(xlabel="step", ylabel="loss")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def search(result: Any, /, *, ax: Axes | None = None) -> Axes:
    """Each value that `bayesopt.minimize` saw, and the best so far."""
    y = np.asarray(result.y, float)
    y, count = np.where(np.isfinite(y), y, np.nan), np.arange(1, len(y) + 1)
    ax = _axes(ax)
    ax.plot(count, y, ".", color="black", label="value")
    ax.step(count, np.fmin.accumulate(y), where="post", label="best so far")
    ax.set(xlabel="evaluation", ylabel="objective")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend()
    return ax


def surface(
    source: Any,
    /,
    bounds: Any,
    *,
    data: tuple[Any, Any] | None = None,
    statistic: str = "mean",
    noisy: bool = False,
    resolution: int = 80,
    ax: Axes | None = None,
) -> Axes:
    """Filled contours over two input columns, with a colour bar.

    Args:
        source: A posterior, a model or a `KernelFunction`.
        bounds: The lower and upper limit of each column, of shape `(2, 2)`.
        data: A pair `(X, y)` to show as points, coloured by y on the scale of a mean.
        statistic: `"mean"` or, for a posterior or a model, `"std"`.
        noisy: Describe an observation rather than f: for a classifier, the probability.
        resolution: The number of grid points along each side.
        ax: The axes to draw on.
    """
    bounds = np.asarray(as_numbers(bounds, "bounds"))
    if bounds.shape != (2, 2) or np.any(bounds[:, 0] >= bounds[:, 1]):
        raise ValueError(f"bounds is {bounds.tolist()}, but must be [[low, high], [low, high]].")
    is_function = isinstance(source, KernelFunction)
    if statistic not in (("mean",) if is_function else ("mean", "std")):
        raise ValueError(f"statistic is {statistic!r}, but must be 'mean', or 'std' for a GP.")
    grid = np.meshgrid(
        *np.linspace(bounds[:, 0], bounds[:, 1], as_count(resolution, "resolution", 2)).T
    )
    X = np.stack(grid, axis=-1).reshape(-1, 2)
    values = (
        evaluate(source, X) if is_function else getattr(predict(source, X, noisy=noisy), statistic)
    )
    heights = _columns(values, "The prediction", 1).reshape(grid[0].shape)
    ax = _axes(ax)
    contours = ax.contourf(*grid, heights, levels=20)
    ax.figure.colorbar(contours, ax=ax, label=statistic)
    if data is not None:
        X, y = _data(data, 2)
        colours: Any = {"c": y, "norm": contours.norm} if statistic == "mean" else {"c": "black"}
        ax.scatter(X[:, 0], X[:, 1], s=18, edgecolors="white", linewidths=0.6, **colours)
    return ax
