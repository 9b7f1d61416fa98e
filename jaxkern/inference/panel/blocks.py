"""Any kernel within the groups: a Cholesky factor for each, a class of sizes at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxkern.core.errors import unless
from jaxkern.core.precision import matmul
from jaxkern.covariance.matrices import dense, diagonal, tile_size
from jaxkern.inference.base import Conditioned, Smoother
from jaxkern.inference.panel.groups import Within, inverse_roots, labels_at, look_up
from jaxkern.kernels.base import Kernel
from jaxkern.runtime.tiles import map_rows, take


def _at_once(size: int) -> int:
    """How many blocks of this side make a tile."""
    return max(1, tile_size() ** 2 // size**2)


class _Class(NamedTuple):
    """Blocks of one size, with (K + N)⁻¹ = root·rootᵀ. A missing member's row of `root` is zero."""

    members: Int[Array, "g b"]
    K: Float[Array, "g b b"]
    root: Float[Array, "g b b"]
    log_det: Float[Array, " g"]

    @classmethod
    def of(cls, kernel: Kernel, F: Any, noise: Array, members: Array) -> "_Class":
        def some(members: Array) -> tuple[Array, Array, Array]:
            K = jax.vmap(lambda rows: kernel._block(*[take(F, rows)] * 2))(members)
            s = jnp.where(members >= 0, jax.lax.rsqrt(noise[members]), 0)[..., None]
            U = inverse_roots(np.eye(members.shape[1], dtype=K.dtype) + s * K * s.mT)
            return K, s * U, -2 * jnp.log(jnp.diagonal(U, axis1=1, axis2=2)).sum(axis=1)

        return cls(members, *map_rows(some, members, _at_once(members.shape[1])))

    def solve(self, B: Float[Array, "n k"]) -> tuple[Array, Array]:
        alpha = matmul(self.root, matmul(self.root.mT, B[self.members]))
        return matmul(self.K, alpha), alpha

    def variance(self, noise: Array) -> Float[Array, "g b"]:
        # K − KD⁻¹K equals N − ND⁻¹N, and each row takes the one that cancels less.
        prior, noise = jnp.diagonal(self.K, axis1=1, axis2=2), noise[self.members]
        is_weak = noise > prior
        w = jnp.where(is_weak[..., None], matmul(self.K, self.root), noise[..., None] * self.root)
        return jnp.where(is_weak, prior, noise) - jnp.sum(w**2, axis=2)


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
        found = self._each_class(kernel, X, lambda w: jnp.sum(w**2, axis=1))
        mean, explained = (sum(each[1:], each[0]) for each in zip(*found, strict=True))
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
    classes = [_Class.of(kernel, F, noise, own) for own in members]

    def by_row(fn: Callable[[_Class], Any]) -> Any:
        def joined(*each: Array) -> Array:
            return jnp.concatenate([own.reshape(-1, *own.shape[2:]) for own in each])[places]

        return jax.tree.map(joined, *map(fn, classes))

    smoother = Smoother(
        lambda B: by_row(lambda own: own.solve(B)),
        lambda: by_row(lambda own: own.variance(noise)),
        lambda: jnp.concatenate([own.log_det for own in classes]).sum(),
    )

    def condition(B: Array) -> Blocks:
        found = tuple(members), tuple(own.root for own in classes), column
        return Blocks(X, smoother.solve(B)[1], jnp.zeros((), B.dtype), *found)

    return Within(smoother, lambda: by_row(lambda own: jnp.sum(own.root**2, axis=2)), condition)
