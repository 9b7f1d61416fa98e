"""The passes over all the rows that the search for q is made of."""

import functools
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxkern.covariance.nystrom import block_size
from jaxkern.inference.sites.base import Latents, Seen, following
from jaxkern.inference.sites.bound import (
    Basis,
    Gaussians,
    Projection,
    each_times,
    expected,
    features,
    first_sites,
    gathered,
    slopes,
    times_each,
    with_prior,
)
from jaxkern.optimise.anderson import Point, ascend
from jaxkern.runtime.status import Report
from jaxkern.runtime.tiles import stream, to_tiles

_KEPT = 2**22  # entries of A, up to which it is stored and not computed again in each pass


class _Tile(NamedTuple):
    features: Any  # or the `Projection`, where that is stored
    mean: Float[Array, "b k"]
    centre: Float[Array, "b k"]
    y: Seen
    H: Float[Array, "b q"] | None
    weight: Float[Array, " b"]


class Found(NamedTuple):
    """q, with the mean and variance of Au, and the variance of g, in each tile's rows."""

    q: Gaussians
    mean: Float[Array, "t b k"]
    variance: Float[Array, "t b k"]
    rest: Float[Array, "t b kernels"]


class Tiled(eqx.Module):
    """The bound's rows. Sites have the shape `(2, tiles, b, k)`: all of a, and then all of λ."""

    basis: Basis | None
    likelihood: Any
    tiles: _Tile
    mesh: Mesh | None = eqx.field(static=True)
    prior: Float[Array, " m"]  # the precision of each entry of u: one, or zero in a `Trend`

    @classmethod
    def of(cls, latents: Latents, basis: Basis, mesh: Mesh | None) -> tuple[Self, Array]:
        """The rows in tiles, and the sites to start from."""
        (n, k), m = latents.mean.shape, len(basis.whiteners[0])
        size = block_size() if n <= 2 * m else max(256, block_size() // k)
        centre, precision = first_sites(latents)
        rows = features(latents.kernels, latents.X), latents.mean, centre, latents.y, latents.H
        weight, precision = to_tiles((latents.weight, precision), size, mesh)
        tiles = _Tile._make((*to_tiles(rows, size, mesh, "edge"), weight))
        terms = 0 if latents.H is None else latents.H.shape[1]
        prior = jnp.asarray(np.arange(m) < m - terms, centre.dtype)
        tiled = cls(basis, latents.likelihood, tiles, mesh, prior)
        if n * m <= max(_KEPT, m * m):
            stored = tiled._stream(lambda _, projection, *__: (None, projection), None, None)[1]
            tiled = cls(None, latents.likelihood, tiles._replace(features=stored), mesh, prior)
        return tiled, jnp.stack([jnp.zeros_like(precision), precision])

    def _stream(self, fn: Any, shared: Any, own: Any) -> tuple[Any, Any]:
        """`stream` of `fn(shared, projection, tile, own)`."""

        def one(both: Any, rows: Any) -> Any:
            (basis, shared), (tile, own) = both, rows
            projection = tile.features if basis is None else basis.project(tile.features, tile.H)
            return fn(shared, projection, tile, own)

        return stream(one, (self.basis, shared), (self.tiles, own), self.mesh)

    def gaussians(self, sites: Array) -> Gaussians:
        """The q of these sites."""

        def one(_: None, projection: Projection, tile: _Tile, sites: Any) -> Any:
            a, precision = sites
            return gathered(
                projection.At, a + precision * (tile.centre - tile.mean), precision
            ), None

        inner, shift = self._stream(one, None, tuple(sites))[0]
        return Gaussians.of(with_prior(inner, self.prior), shift)

    def bound(self, q: Gaussians) -> Float[Array, ""]:
        """The bound at any q."""

        def one(shared: Any, projection: Projection, tile: _Tile, _: None) -> Any:
            likelihood, q = shared
            mean, variance = q.marginals(projection.At)
            moments = tile.mean + mean, projection.rest.T + variance
            return jnp.sum(expected(likelihood, tile.y, tile.weight, *moments)), None

        return self._stream(one, (self.likelihood, q), None)[0] - q.divergence(self.prior)

    def marginals(self, q: Gaussians) -> Found:
        """What q says of each row."""

        def one(q: Gaussians, projection: Projection, *_: Any) -> Any:
            return None, (*q.marginals(projection.At), projection.rest.T)

        return Found(q, *self._stream(one, q, None)[1])

    def with_mean_moved(self, found: Found, change: Float[Array, "k m"]) -> tuple[Any, Any]:
        """Σ E log p(y | f) after a change in the mean of u, in O(nm) time.

        Returns:
            Its gradient in that mean, its value, and the size of its terms. Then for each row the
            mean of Au, the slope in that, and the ideal precision.
        """
        # Where A is not stored, U is applied to the vectors instead.
        Ut = None if self.basis is None else jnp.stack(self.basis.whiteners)

        def one(shared: Any, rows: Any) -> Any:
            (basis, likelihood, change), (tile, mean, variance, rest) = shared, rows
            At = tile.features.At if basis is None else basis.cross(tile.features, tile.H)
            mean += times_each(change, At).T
            terms, slope, ideal = slopes(
                likelihood, tile.y, tile.weight, tile.mean + mean, rest + variance
            )
            return (each_times(At, slope.T), terms.sum(), jnp.abs(terms).sum()), (
                mean,
                slope,
                ideal,
            )

        shared = self.basis, self.likelihood, change if Ut is None else times_each(change, Ut)
        (pull, *sums), rows = stream(
            one, shared, (self.tiles, found.mean, found.variance, found.rest), self.mesh
        )
        return (pull if Ut is None else each_times(Ut, pull), *sums), rows

    def step(self, sites: Array) -> tuple[Array, Found]:
        """The natural gradient, which leads to the sites' ideal values, and what the sites give."""
        found = self.marginals(self.gaussians(sites))
        _, slope, ideal = self.with_mean_moved(found, jnp.zeros_like(found.q.values))[1]
        return jnp.stack([slope + ideal * self.offsets(found), ideal]) - sites, found

    def offsets(self, found: Found) -> Float[Array, "t b k"]:
        """The mean of each site's t."""
        return self.tiles.mean - self.tiles.centre + found.mean


# The sites of the best q, by natural gradients (Khan and Lin, 2017), and their derivatives.
#
# Where f is wide, the bound has long curved valleys along which the mean and the variance move
# together. So each step in the precisions, which costs O(nm²), is followed by a search for the best
# mean, whose steps cost O(nm). What is left of the problem is then well conditioned.


_MEAN_STEPS = 40


class _Reached(NamedTuple):
    """A point's q, and the slope of each row's term in its mean."""

    found: Found
    slope: Float[Array, "t b k"]


def _best_mean(tiled: Tiled, found: Found, noise: Array, tol: Array) -> Point:
    """The search for the mean, with the variances held, in the coordinates that q whitens."""
    (values, R), eps = found.q, jnp.finfo(tol.dtype).eps

    def evaluate(w: Float[Array, "k m"], _: Point) -> Point:
        change = times_each(w, R)
        moved, (pull, fit, size), rows = values + change, *tiled.with_mean_moved(found, change)
        gradient = each_times(R, pull - tiled.prior * moved)
        penalty, length = jnp.sum(tiled.prior * moved**2) / 2, jnp.linalg.norm(gradient)
        return Point(
            x=w,
            gradient=gradient,
            dual=w,
            value=fit - penalty,
            roundoff=30 * eps * (size + penalty) + noise,
            residual=length,
            floor=jnp.minimum(100 * noise, 0.1),
            reach=jnp.minimum(1, 2 * (size + penalty + 1) / length**2),  # no step gains more
            extra=(moved, *rows),
        )

    start = Point.at(jnp.zeros_like(values), (values, *[found.mean] * 3))
    return ascend(evaluate, start, tol, _MEAN_STEPS)[0]


def _evaluate(tiled: Tiled, tol: float, precision: Array, last: Point) -> Point:
    """The point with these precisions and its best mean, which is sought from the last one's."""
    before = last.extra
    sites = jnp.stack([before.slope + precision * tiled.offsets(before.found), precision])
    found, eps = tiled.marginals(tiled.gaussians(sites)), jnp.finfo(precision.dtype).eps
    # Rounding is multiplied by the condition of q's precision, and by f's size in its own widths.
    pivots, f = jnp.diagonal(found.q.R, axis1=1, axis2=2), tiled.tiles.mean + found.mean
    noise = eps * (10 + jnp.max(pivots**-2) + jnp.sum(jnp.abs(precision) * f**2) ** 0.5)
    enough = jnp.maximum(0.01 * jnp.minimum(last.residual, 1), tol / 4)
    inner = _best_mean(tiled, found, noise, enough)
    values, mean, slope, ideal = inner.extra
    spread = Gaussians(0 * values, found.q.R).divergence(tiled.prior)
    found = found._replace(q=Gaussians(values, found.q.R), mean=mean)
    largest = jnp.max(jnp.abs(ideal - precision) * found.variance)
    return Point(
        x=precision,
        gradient=ideal - precision,
        dual=-found.variance / 2,
        value=inner.value - spread,
        roundoff=inner.roundoff + 30 * eps * (spread + values.size) + 10 * noise,
        residual=jnp.maximum(largest, inner.residual),
        floor=jnp.minimum(1000 * noise, 0.1),
        reach=jnp.minimum(1, 1e4 / largest),
        extra=_Reached(found, slope),
    )


def optimum(
    problem: tuple[Tiled, Array], *, tol: float, max_steps: int
) -> tuple[Array, Found, Report]:
    """The best sites from a start, what they give, and how the search went."""
    tiled, (a, precision) = jax.lax.stop_gradient(problem)
    shapes = jax.eval_shape(lambda: tiled.marginals(tiled.gaussians(problem[1])))
    blank = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)
    start = Point.at(precision, _Reached(blank, a - precision * tiled.offsets(blank)))
    point, report = ascend(functools.partial(_evaluate, tiled, tol), start, tol, max_steps)
    found, slope = point.extra
    sites = jnp.stack([slope + point.x * tiled.offsets(found), point.x])
    sites, found = following(problem[0], sites, found, report.converged)
    return sites, found, report
