"""Pictures along one input column, and those by which to judge a model or a search."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from jaxtyping import PRNGKeyArray
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxkern.covariance import matrices
from jaxkern.gp.tools import component
from jaxkern.gp.verbs import predict, sample
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.reading import columns_read
from jaxkern.plot.axes import (
    Table,
    knowing,
    new_unless,
    observations,
    one_output,
    table,
    to_predict,
)
from jaxkern.plot.shown import Shown, chance_label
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
    scale: str = "f",
    above: float | None = None,
    given: Any = None,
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
        scale: `"y"` shows the mean of y given f, such as a prevalence or a rate, and its interval.
            That is for one trial and one unit of exposure, unless `given` says otherwise.
        above: Show instead the probability of exceeding this threshold.
        given: With `noisy=True` or `scale="y"`, the data that come with the rows of `X`.
        output: Which of several outputs to show.
        ax: The axes to draw on.
    """
    gp_or_posterior = to_predict(gp_or_posterior, X)
    X = table(gp_or_posterior, X, "X", 1)
    shown = Shown.of(gp_or_posterior, X.rows, noisy, scale, given, output)
    order = np.argsort(X.rows[:, 0], kind="stable")
    X = X._replace(rows=X.rows[order])
    if above is None:
        mean, lower, upper = (values[order] for values in shown.band(level))
        ax = _with_data(ax, gp_or_posterior, X, data, output)
        _draw_band(ax, X.along(0), mean, lower, upper, level)
    elif data is None:
        chance, ax = shown.above(above)[order], new_unless(ax)
        ax.plot(X.along(0), chance, label=chance_label(above))
        ax.set(ylim=(-0.02, 1.02), ylabel="probability")
    else:
        raise ValueError("above= shows a probability, so data= has no place on its axis.")
    X.label(ax.xaxis, 0)
    ax.legend()
    return ax


def _draw_band(ax: Axes, x: Any, mean: Any, lower: Any, upper: Any, level: float) -> None:
    colour, label = ax.plot(x, mean, label="mean")[0].get_color(), f"{100 * level:g}% interval"
    ax.fill_between(x, lower, upper, color=colour, alpha=0.25, linewidth=0, label=label)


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


_LABELS = 20  # past which a category's levels are sorted by their effect, and not named


def _draw_component(ax: Axes, part: Any, X: Table, level: float, output: int | None) -> None:
    read = columns_read(part.model.kernel, len(X.columns))
    rows = X.rows[np.unique(X.rows[:, read], axis=0, return_index=True)[1]]
    column = X.columns[j := read[0]] if len(read) == 1 else None
    if is_curve := column is not None and not (column.categories or column.is_group):
        seen, rows = rows[:, j], np.tile(rows[0].astype(float), (200, 1))
        rows[:, j] = np.linspace(seen[0], seen[-1], len(rows))
    found = np.array(Shown(predict(part, rows), output).band(level))
    if is_curve:
        _draw_band(ax, X.along(j, rows[:, j]), *found, level)  # type: ignore[call-arg]
        rug: Any = {"color": "black", "alpha": 0.5, "transform": ax.get_xaxis_transform()}
        ax.plot(X.along(j, seen), np.full(len(seen), 0.015), "|", **rug)
        X.label(ax.xaxis, j)
        return
    names, places = ", ".join(X.columns[j].name or f"x[{j}]" for j in read), range(len(rows))
    if column is not None and len(rows) <= _LABELS:
        codes = rows[:, j].astype(int)
        labels = [column.categories[c] if column.categories else str(c) for c in codes]
        ax.set_xticks(places, labels, rotation=90 * (len("".join(labels)) > 30), parse_math=False)
    else:
        found = found[:, np.argsort(found[0])]
        names = f"{names}, in order of effect" if read else "constant"
        ax.set_xticks([])
    colour = ax.plot(places, found[0], ".")[0].get_color()
    ax.vlines(places, found[1], found[2], color=colour, alpha=0.4)
    ax.set_xlabel(names, parse_math=False)


@follows_data
def components(
    posterior: Any,
    /,
    X: Any,
    *,
    level: float = 0.95,
    output: int | None = None,
    ax: Sequence[Axes] | None = None,
) -> tuple[Axes, ...]:
    """Each part of a sum of kernels, centred as by `component`, with a central interval.

    A part that reads one column of numbers or dates is a curve over its range. Any other has a
    point for each of its different rows, such as each group.

    Args:
        posterior: The result of `condition` or `infer`, for a kernel k₀ + k₁ + ….
        X: The training inputs, or other rows that span what is to be shown.
        level: The probability of the intervals.
        output: Which of several outputs to show.
        ax: The axes to draw on, one for each part.
    """
    parts = [component(posterior, 0, centered=True)]  # which refuses anything but a sum
    count, X = len(posterior.model.kernel.kernels), table(posterior, X, "X")
    parts += [component(posterior, i, centered=True) for i in range(1, count)]
    if ax is None:
        down, across = -(-count // 3), min(count, 3)
        figure = plt.figure(figsize=(3.8 * across, 3.2 * down), layout="constrained")
        ax = [figure.add_subplot(down, across, 1)]
        ax += [figure.add_subplot(down, across, i + 1, sharey=ax[0]) for i in range(1, count)]
    if len(axes := tuple(np.ravel(np.array(ax, object)))) != count:
        raise ValueError(f"ax has {len(axes)} axes, but the kernel is a sum of {count} parts.")
    for i, (own, part) in enumerate(zip(axes, parts, strict=True)):
        _draw_component(own, part, X, level, output)
        own.axhline(0, color="grey", linewidth=0.5, zorder=0)
        own.set_ylabel(f"component {i}")
    return axes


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
