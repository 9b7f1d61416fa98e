"""The passes over all the rows that the search for q is made of."""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxkern.covariance.nystrom import block_size
from jaxkern.gp.inference.approximate.base import Latents
from jaxkern.gp.inference.approximate.bound import (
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
from jaxkern.numerics.execution.sharding import stream, to_tiles

_KEPT = 2**22  # entries of A, up to which it is stored and not computed again in each pass


class _Tile(NamedTuple):
    features: Any  # or the `Projection`, where that is stored
    mean: Float[Array, "b k"]
    centre: Float[Array, "b k"]
    y: Float[Array, " b"]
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

    @classmethod
    def of(cls, latents: Latents, basis: Basis, mesh: Mesh | None) -> tuple[Self, Array]:
        """The rows in tiles, and the sites to start from."""
        (n, k), m = latents.mean.shape, len(basis.whiteners[0])
        size = block_size() if n <= 2 * m else max(256, block_size() // k)
        centre, precision = first_sites(latents)
        rows = features(latents.kernels, latents.X), latents.mean, centre, latents.y
        weight, precision = to_tiles((latents.weight, precision), size, mesh)
        tiles = _Tile._make((*to_tiles(rows, size, mesh, "edge"), weight))
        tiled = cls(basis, latents.likelihood, tiles, mesh)
        if n * m <= max(_KEPT, m * m):
            stored = tiled._stream(lambda _, projection, *__: (None, projection), None, None)[1]
            tiled = cls(None, latents.likelihood, tiles._replace(features=stored), mesh)
        return tiled, jnp.stack([jnp.zeros_like(precision), precision])

    def _stream(self, fn: Any, shared: Any, own: Any) -> tuple[Any, Any]:
        """`stream` of `fn(shared, projection, tile, own)`."""

        def one(both: Any, rows: Any) -> Any:
            (basis, shared), (tile, own) = both, rows
            projection = tile.features if basis is None else basis.project(tile.features)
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
        return Gaussians.of(with_prior(inner), shift)

    def bound(self, q: Gaussians) -> Float[Array, ""]:
        """The bound at any q."""

        def one(shared: Any, projection: Projection, tile: _Tile, _: None) -> Any:
            likelihood, q = shared
            mean, variance = q.marginals(projection.At)
            moments = tile.mean + mean, projection.rest.T + variance
            return jnp.sum(expected(likelihood, tile.y, tile.weight, *moments)), None

        return self._stream(one, (self.likelihood, q), None)[0] - q.divergence()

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
            At = tile.features.At if basis is None else basis.cross(tile.features)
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
        (pull, *sums), rows = stream(one, shared, (self.tiles, *found[1:]), self.mesh)
        return (pull if Ut is None else each_times(Ut, pull), *sums), rows

    def step(self, sites: Array) -> tuple[Array, Found]:
        """The natural gradient, which leads to the sites' ideal values, and what the sites give."""
        found = self.marginals(self.gaussians(sites))
        _, slope, ideal = self.with_mean_moved(found, jnp.zeros_like(found.q.values))[1]
        return jnp.stack([slope + ideal * self.offsets(found), ideal]) - sites, found

    def offsets(self, found: Found) -> Float[Array, "t b k"]:
        """The mean of each site's t."""
        return self.tiles.mean - self.tiles.centre + found.mean
