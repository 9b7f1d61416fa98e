"""Any kernel within the groups: a Cholesky factor for each, a class of sizes at a time."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxkern.core.arrays import add
from jaxkern.core.errors import unless
from jaxkern.core.precision import matmul
from jaxkern.covariance.matrices import dense, diagonal, tile_size
from jaxkern.inference.base import Conditioned, Smoother
from jaxkern.inference.panel.groups import Within, inverse_roots, labels_at, look_up
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import add_diagonal
from jaxkern.optimise.implicit import best_choice
from jaxkern.runtime.tiles import map_rows, take


def _at_once(size: int) -> int:
    """How many blocks of this side make a tile."""
    return max(1, tile_size() ** 2 // size**2)


class _Class(NamedTuple):
    """Groups of one size: their members, and those rows' features and noise."""

    members: Int[Array, "g b"]
    features: Any
    noise: Float[Array, "g b"]

    def blocks(self, kernel: Kernel) -> tuple[Float[Array, "g b b"], Float[Array, "g b b"]]:
        """K and K + N. A missing member has no covariance, and a noise of one."""
        K, is_there = jax.vmap(kernel._block)(self.features, self.features), self.members >= 0
        K = jnp.where(is_there[..., None] & is_there[:, None], K, 0)
        return K, jax.vmap(add_diagonal)(K, self.noise)

    def of(self, B: Float[Array, "n k"]) -> Float[Array, "g b k"]:
        """The members' rows."""
        return jnp.where(self.members[..., None] >= 0, B[self.members], 0)

    def in_tiles(self, fn: Callable[..., Any], *others: Any) -> Any:
        """`fn(self, *others)`, a few groups at a time."""
        return map_rows(lambda some: fn(*some), (self, *others), _at_once(self.members.shape[1]))


def _factors(problem: tuple[Kernel, _Class]) -> tuple[Array, Array]:
    """K, and the U with (K + N)⁻¹ = UUᵀ."""
    kernel, groups = problem

    def some(groups: _Class) -> tuple[Array, Array]:
        K, D = groups.blocks(kernel)
        return K, inverse_roots(D)

    return groups.in_tiles(some)


def _solved(U: Array, B: Array) -> Array:
    return matmul(U, matmul(U.mT, B))


def _smoothed(B: Float[Array, "n k"], groups: _Class, K: Array, U: Array) -> tuple[Array, Array]:
    alpha = _solved(U, groups.of(B))
    return matmul(K, alpha), alpha


def _variance(groups: _Class, K: Array, U: Array) -> Float[Array, "g b"]:
    # K − KD⁻¹K equals N − ND⁻¹N, and each row takes the one that cancels less.
    prior, noise = jnp.diagonal(K, axis1=1, axis2=2), groups.noise
    w = jnp.where((noise > prior)[..., None], matmul(K, U), noise[..., None] * U)
    return jnp.where(noise > prior, prior, noise) - jnp.sum(w**2, axis=2)


def _log_det(U: Array, noise: Array) -> Array:
    return -jnp.sum(jnp.log(jnp.diagonal(U, axis1=1, axis2=2) ** 2 * noise))


def _best(problem: tuple[Kernel, _Class, Array]) -> tuple[Array, Array]:
    U = _factors(problem[:2])[1]
    return U, _solved(U, problem[2])


def _products(kernel: Kernel, groups: _Class, B: Float[Array, "g b k"]) -> tuple[Array, Array]:
    """The greatest 2αᵀB − αᵀDα, and the least tr(UᵀDU − I) − log det NUUᵀ.

    So their gradients need not go through the factors.
    """
    U, alpha = best_choice((kernel, groups, B), solve=_best)

    def some(groups: _Class, U: Array, alpha: Array) -> tuple[Array, Array]:
        D = groups.blocks(kernel)[1]
        return matmul(D, alpha), jnp.sum(matmul(U, U.mT) * D, axis=(1, 2)) - D.shape[1]

    again, traces = groups.in_tiles(some, U, alpha)
    G = matmul(alpha.reshape(-1, B.shape[2]).T, (2 * B - again).reshape(-1, B.shape[2]))
    return (G + G.T) / 2, traces.sum() + _log_det(U, groups.noise)


def _in_tiles(groups: Int[Array, " m"], count: int, size: int) -> Int[Array, "t size"]:
    """The rows whose group is below `count`, in tiles that each lie within one group."""
    m, order = len(groups), jnp.argsort(groups)
    groups, tiles = groups[order], m // size + min(count, m)
    place = (jnp.arange(m) - jnp.searchsorted(groups, groups)) % size
    tile = jnp.where(groups < count, jnp.cumsum(place == 0) - 1, tiles)
    return jnp.full((tiles, size), m, order.dtype).at[tile, place].set(order, mode="drop")


class Blocks(Conditioned):
    """For each class, its groups' members and the roots of the inverses of their blocks."""

    members: tuple[Int[Array, "g b"], ...]
    roots: tuple[Float[Array, "g b b"], ...]
    column: int = eqx.field(static=True)

    def _each_class(self, kernel: Kernel, X: Array, keep: Callable[[Array], Array]) -> list[Any]:
        """Each class's share of the mean, and `keep` of k(x, members)·root, for each row of X."""
        F, G, found = kernel._features(X), kernel._features(self.centers), []
        for members, root in zip(self.members, self.roots, strict=True):
            (count, size), labels = (
                members.shape,
                labels_at(self.centers, self.column, members[:, 0]),
            )
            groups, is_known = look_up(labels, X[:, self.column])
            width = int(np.clip(len(X) // count, 1, min(size, 64)))
            tiles = _in_tiles(jnp.where(is_known, groups, count), count, width)

            def one(rows: Array, at: Any = (members, root, groups)) -> tuple[Array, Array]:
                members, root = take(at[:2], at[2][rows[0]])
                cross = kernel._block(take(F, rows), take(G, members)) * (members >= 0)
                return matmul(cross, self.coefficients[members]), keep(matmul(cross, root))

            def some(tiles: Array, one: Any = jax.vmap(one)) -> Any:
                # Most tiles are spare if the rows belong to other classes.
                blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, tiles))
                return jax.lax.cond(tiles[0, 0] < len(X), one, lambda _: blank, tiles)

            def by_row(values: Array, tiles: Array = tiles) -> Array:
                zeros = jnp.zeros((len(X), *values.shape[2:]), values.dtype)
                return zeros.at[tiles].set(values, mode="drop")

            found.append(jax.tree.map(by_row, map_rows(some, tiles, _at_once(size))))
        return found

    def moments(self, kernel: Kernel, X: Array) -> tuple[Array, Array]:
        mean, explained = add(*self._each_class(kernel, X, lambda w: jnp.sum(w**2, axis=1)))
        return mean, diagonal(kernel, X) - explained

    def covariance(self, kernel: Kernel, X: Array) -> Array:
        w = jnp.hstack([w for _, w in self._each_class(kernel, X, lambda w: w)])
        labels = X[:, self.column]
        return dense(kernel, X) - (labels[:, None] == labels) * matmul(w, w.T)


def by_blocks(
    kernel: Kernel, X: Array, noise: Float[Array, " n"], column: int, *layout: Array
) -> Within:
    """The factorisation, given the result of `in_classes`."""
    *members, places = layout
    F, noise = kernel._features(X), unless((places < 0).any(), noise)
    classes = [_Class(own, take(F, own), jnp.where(own >= 0, noise[own], 1)) for own in members]

    def by_row(fn: Callable[..., Any], factors: list[tuple]) -> Any:
        def joined(*each: Array) -> Array:
            return jnp.concatenate([own.reshape(-1, *own.shape[2:]) for own in each])[places]

        return jax.tree.map(joined, *itertools.starmap(fn, factors))

    def factorised() -> list[tuple[_Class, Array, Array]]:
        return [(groups, *_factors((kernel, groups))) for groups in classes]

    def smoother() -> Smoother:
        factors = factorised()
        return Smoother(
            lambda B: by_row(functools.partial(_smoothed, B), factors),
            lambda: by_row(_variance, factors),
            lambda: add(*(_log_det(U, groups.noise) for groups, _, U in factors)),
        )

    def products(B: Array) -> tuple[Array, Array]:
        return add(*(_products(kernel, groups, groups.of(B)) for groups in classes))

    def precision() -> Array:
        return by_row(lambda groups, K, U: jnp.sum(U**2, axis=2), factorised())

    def condition(B: Array) -> Blocks:
        alpha = by_row(functools.partial(_smoothed, B), factors := factorised())[1]
        roots = tuple(U for _, _, U in factors)
        return Blocks(X, alpha, jnp.zeros((), B.dtype), tuple(members), roots, column)

    return Within(smoother, products, precision, condition)
