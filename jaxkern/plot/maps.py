"""Pictures over two input columns."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from matplotlib.axes import Axes
from scipy.spatial.distance import pdist, squareform

from jaxkern.core.arrays import to_host
from jaxkern.core.columns import NUMBERS, Column
from jaxkern.core.frames import Schema
from jaxkern.core.inputs import as_count
from jaxkern.core.parameters import cast, modules_in
from jaxkern.covariance.matrices import dense
from jaxkern.function import KernelFunction, evaluate
from jaxkern.gp.model import design, known_mean
from jaxkern.gp.regression import GP
from jaxkern.gp.verbs import check_problem
from jaxkern.inference.vecchia.scales import sites_of
from jaxkern.kernels.wrappers import Geographic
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
from jaxkern.runtime.programs import program

_UNLIKE = 4  # the ratio of spans past which two columns are not taken for a map's


def _position(column: Any, columns: Sequence[Column], name: str) -> int:
    names = [each.name for each in columns]
    if column in names:
        return names.index(column)
    if column not in range(len(names)):
        raise ValueError(
            f"{name} has {column!r}, but the {len(names)} columns are counted from 0"
            f"{f', or named {names}' if all(names) else ''}."
        )
    return int(column)


def _grid(source: Any, bounds: Any, held: Mapping[Any, Any], side: int) -> tuple[Table, list[int]]:
    """A grid's rows, with the held columns in their places, and which two columns vary."""
    known = getattr(source, "_schema", Schema()).columns or [Column(None)] * (2 + len(held))
    fixed = {_position(column, known, "held"): value for column, value in held.items()}
    free = [j for j in range(len(known)) if j not in fixed]
    if len(free) != 2:
        raise ValueError(
            f"There are {len(known)} columns and {len(fixed)} are held, but a surface shows two. "
            "Give held={column: value} for the others, or your own grid as rows=."
        )
    mend = f"bounds is {bounds!r}, but must be [[low, high], [low, high]]."
    if np.shape(np.asarray(bounds, object)) != (2, 2):
        raise ValueError(mend)
    corners = [fixed | dict(zip(free, ends, strict=True)) for ends in zip(*bounds, strict=True)]
    ends = table(source, [[row[j] for j in sorted(row)] for row in corners], "bounds")
    low, high = ends.rows.astype(float)
    if np.any(low[free] >= high[free]):
        raise ValueError(mend)
    rows = np.tile(low, (side * side, 1))
    rows[:, free] = np.stack(np.meshgrid(*np.linspace(low, high, side).T[free]), -1).reshape(-1, 2)
    return ends._replace(rows=rows), free


def _at_rows(ax: Axes, X: Table, shown: list[int], heights: np.ndarray) -> Any:
    """Cells, with holes where rows are missing; or if the rows lie on no grid, triangles."""
    (xs, i), (ys, j) = (np.unique(X.rows[:, c], return_inverse=True) for c in shown)
    if len(xs) * len(ys) > 10 * len(heights):
        return ax.tripcolor(xs[i], ys[j], heights, shading="gouraud")
    cells = np.full((len(ys), len(xs)), np.nan)
    cells[j, i] = heights
    return ax.pcolormesh(X.along(shown[0], xs), X.along(shown[1], ys), cells, shading="nearest")


def _aspect(source: Any, X: Table, shown: list[int]) -> Any:
    """Equal axes for what may be a map: two columns of numbers with spans of a like size."""
    if any(isinstance(part, Geographic) for part in modules_in(source)):
        latitude = np.mean(X.rows[:, shown[1]])  # a degree of longitude shrinks towards the poles
        if abs(latitude) < 85 and all(X.columns[j].kind == NUMBERS for j in shown):
            return 1 / np.cos(np.radians(latitude))
    spans = np.ptp(X.rows[:, shown], axis=0)
    if any(X.columns[j].kind != NUMBERS for j in shown) or spans.max() > _UNLIKE * spans.min():
        return "auto"
    return 1


@follows_data
def surface(
    source: Any,
    /,
    bounds: Any = None,
    *,
    data: tuple[Any, Any] | None = None,
    statistic: str = "mean",
    noisy: bool = False,
    scale: str = "f",
    above: float | None = None,
    given: Any = None,
    resolution: int = 80,
    held: Mapping[Any, Any] | None = None,
    rows: Any = None,
    columns: Sequence[Any] = (0, 1),
    output: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Colours over two input columns, with a colour bar. Columns of like spans get equal axes.

    Args:
        source: A posterior, a model or a `KernelFunction`.
        bounds: The lower and upper limit of each column shown, of shape `(2, 2)`.
        data: A pair `(X, y)` to show as points, coloured by y on the scale of a mean.
        statistic: `"mean"` or, for a posterior or a model, `"std"`.
        noisy: Describe an observation rather than f: for a classifier, the probability.
        scale: `"y"` describes the mean of y given f, such as a prevalence or a rate, as in `band`.
        above: Show the probability of exceeding this threshold, in place of the mean.
        given: With `noisy=True` or `scale="y"`, one number for each key, or a value for each of
            `rows`.
        resolution: With `bounds`, the number of grid points along each side.
        held: With `bounds`, the value of each further column, by its name or number.
        rows: In place of `bounds`, the rows of a grid of your own, with all their columns.
        columns: With `rows`, the two to show, by name or number.
        output: Which of several outputs to show.
        ax: The axes to draw on.
    """
    is_function = isinstance(source, KernelFunction)
    if statistic not in (("mean",) if is_function else ("mean", "std")):
        raise ValueError(f"statistic is {statistic!r}, but must be 'mean', or 'std' for a GP.")
    if is_function and (scale != "f" or above is not None or given is not None):
        raise ValueError("A KernelFunction has only values. scale, above and given need a GP.")
    if above is not None and statistic != "mean":
        raise ValueError("above= shows a probability, so it takes no other statistic.")
    if (bounds is None) == (rows is None):
        raise ValueError("surface takes either bounds, or the rows of a grid as rows=.")
    side = as_count(resolution, "resolution", 2)
    if rows is None:
        X, shown = _grid(source, bounds, held or {}, side)
    else:
        source = to_predict(source, rows)
        X = table(source, rows, "rows")
        shown = [_position(column, X.columns, "columns") for column in columns]
    if is_function:
        heights = one_output(evaluate(source, X.rows), output, "The prediction")
    else:
        found = Shown.of(source, X.rows, noisy, scale, given, output)
        heights = found.statistic(statistic) if above is None else found.above(above)
    points = None if data is None else observations(source, data, X.rows.shape[1], output)
    ax = new_unless(ax)
    if rows is None:
        grid = (a.reshape(side, side) for a in (*map(X.along, shown), heights))
        colours = ax.contourf(*grid, levels=20 if above is None else np.linspace(0, 1, 21))
    else:
        colours = _at_rows(ax, X, shown, heights)
    if above is not None:
        statistic = chance_label(above)
        colours.set_clim(0, 1)
    ax.figure.colorbar(colours, ax=ax, label=statistic)
    if points is not None:
        sites, seen = points
        fill: Any = {"c": seen.along(0), "norm": colours.norm}
        fill = fill if statistic == "mean" else {"c": "black"}
        x, y = (X.along(j, sites.rows[:, j]) for j in shown)
        ax.scatter(x, y, s=18, edgecolors="white", linewidths=0.6, **fill)
    for axis, j in zip((ax.xaxis, ax.yaxis), shown, strict=True):
        X.label(axis, j)
    ax.set_aspect(_aspect(source, X, shown))
    return ax


# Half the mean squared difference of two observations, by their distance.


_ROWS = 2500  # past which the pairs of a random subset serve


def _binned(distances: np.ndarray, values: np.ndarray, edges: np.ndarray) -> list[np.ndarray]:
    """The mean distance and value in each bin that has a pair."""
    counts, *sums = (
        np.histogram(distances, edges, weights=w)[0] for w in (None, distances, values)
    )
    return [total[counts > 0] / counts[counts > 0] for total in sums]


@program
def _under(model: GP, X: Array, y: Array) -> tuple[Array, Array, Array]:
    """The kernel's sites, y less the mean or a fitted trend, and each pair's semivariance."""
    model = cast(model, y.dtype)
    residual, H = y - known_mean(model, X, y.shape), design(model, X)
    if H is not None:
        Q = jnp.linalg.qr(H)[0]
        residual -= Q @ (Q.T @ residual)
    K = dense(model.kernel, X)
    total = jnp.diagonal(K) + model._noise(X, None)
    return sites_of(model.kernel, X), residual, (total[:, None] + total) / 2 - K


@follows_data
def variogram(
    X: Any,
    y: Any,
    model: Any = None,
    *,
    bins: int = 15,
    cutoff: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The data's semivariance by distance, beside a model's for the same pairs of rows.

    Args:
        X: The sites. Past 2,500 rows, a random subset of them serves.
        y: One value for each.
        model: A `GP`. Its mean, or a least-squares fit of its `Trend`, is taken out of y, and
            distances are in the columns that its kernel reads.
        bins: How many bins of equal width to average the pairs in.
        cutoff: The longest distance. By default, a third of the diagonal of the sites' box.
        ax: The axes to draw on.
    """
    if not (model is None or isinstance(model, GP)):
        raise ValueError(f"model is a {type(model).__name__}, but must be a GP, or None.")
    model = knowing(model, X)
    X, y = (each.rows for each in observations(model, (X, y), None, None))
    rows = np.random.default_rng(0).permutation(len(X))[:_ROWS]
    sites, y, expected = X[rows], y[rows], None
    if model is not None:
        model, data = check_problem(model, sites, y, None, None)
        sites, y, expected = to_host(_under(model, data.X, data.y))
    cutoff = np.linalg.norm(np.ptp(sites, axis=0)) / 3 if cutoff is None else cutoff
    if not 0 < cutoff < np.inf:
        raise ValueError(f"cutoff is {cutoff}, but must be a positive distance between sites.")
    distances, edges = pdist(sites), np.linspace(0, cutoff, as_count(bins, "bins") + 1)
    ax = new_unless(ax)
    ax.plot(
        *_binned(distances, pdist(y, "sqeuclidean") / 2, edges), "o", color="black", label="data"
    )
    if expected is not None:
        fine = np.linspace(0, cutoff, 4 * bins + 1)
        ax.plot(*_binned(distances, squareform(expected, checks=False), fine), label="model")
        ax.legend()
    ax.set(xlabel="distance", ylabel="semivariance", xlim=(0, cutoff), ylim=(0, None))
    return ax
