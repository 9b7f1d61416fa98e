"""Half the mean squared difference of two observations, by their distance."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from matplotlib.axes import Axes
from scipy.spatial.distance import pdist, squareform

from jaxkern.covariance.matrices import dense
from jaxkern.gp.inference.vecchia.graphs import sites_of
from jaxkern.gp.regression import GP
from jaxkern.gp.verbs import check_problem
from jaxkern.host import to_host
from jaxkern.inputs import as_count
from jaxkern.numerics.execution.programs import program
from jaxkern.parameters import cast
from jaxkern.plot.axes import new_unless, observations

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
    residual, H = y - model._mean_at(X, y.shape), model._design(X)
    if H is not None:
        Q = jnp.linalg.qr(H)[0]
        residual -= Q @ (Q.T @ residual)
    K = dense(model.kernel, X)
    total = jnp.diagonal(K) + model._noise(X, None)
    return sites_of(model.kernel, X), residual, (total[:, None] + total) / 2 - K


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
    X, y = (each.rows for each in observations(None, (X, y), None, None))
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
