"""f at new rows, each given some observations and the nearest new rows before it.

Then f = Bf + shift + scale·ε for a sparse, strictly lower triangular B and standard normal ε
(Katzfuss, Guinness, Gong and Zilber, 2020). Beside a low-rank part, f is what remains.

Earlier rows carry the data round a gap into it. But under parts on different columns they may be
far away, and one that is seen without its own observations misleads: a new station's level is
confused with the weather of that day. There each row has its mean and variance from observations
alone, and only its correlations from B.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxkern.core.precision import matmul, safe_sqrt
from jaxkern.covariance.draws import as_draws
from jaxkern.covariance.matrices import tile_size
from jaxkern.inference.base import AtRows
from jaxkern.inference.vecchia.landmarks import remainder
from jaxkern.inference.vecchia.neighbours import Graph
from jaxkern.inference.vecchia.selection import floored
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import add_diagonal, cholesky
from jaxkern.runtime.tiles import map_rows, on_cpu, take

_EXACT_UP_TO, _COLOURS = 2048, 512


def count_colours(m: int) -> int:
    """How many columns the variances of m rows take. With one for each row they are exact."""
    return m if m <= _EXACT_UP_TO else _COLOURS


class Joint(NamedTuple):
    """The distribution of f. Its arrays are in the graph's order, and its results in the rows'."""

    graph: Graph
    B: Float[Array, "m k"]  # the weights on `graph.earlier`
    shift: Float[Array, "m p"]
    scale: Float[Array, " m"]

    def _solve(self, right: Float[Array, "m c"]) -> Float[Array, "m c"]:
        """(I − B)⁻¹ `right`. The rows of a level do not depend on each other, so share a step."""
        earlier, levels, B, m = self.graph.earlier, self.graph.levels, self.B, len(right)
        width = jnp.arange(min(m, 4 if on_cpu() else 1024), dtype=jnp.int32)

        def product(x: Array) -> Array:
            subtract = jax.checkpoint(lambda total, j: (total - j[0][:, None] * x[j[1]], None))
            return jax.lax.scan(subtract, x, (B.T, earlier.T))[0]

        def sweep(x: Array, first: int, sign: int) -> Array:
            def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
                x, done = state
                rows = jnp.clip(first + sign * (done + width), 0, m - 1)
                is_ready = (done + width < m) & (levels[rows] == levels[rows[0]])
                weights = jnp.where(is_ready[:, None], B[rows], 0)[..., None]
                if sign > 0:
                    places, change = rows, jnp.sum(weights * x[earlier[rows]], axis=1)
                else:
                    places, change = earlier[rows], weights * x[rows][:, None]
                x = x.at[places].add(jax.lax.optimization_barrier(change))
                return x, done + jnp.sum(is_ready, dtype=done.dtype)

            return jax.lax.while_loop(lambda state: state[1] < m, step, (x, jnp.int32(0)))[0]

        solved = jax.lax.custom_linear_solve(
            jax.linearize(product, jnp.zeros_like(right))[1],  # JAX 0.7 transposes no other scan
            right,
            lambda _, x: sweep(x, 0, 1),
            lambda _, x: sweep(x, m - 1, -1),
        )
        return jnp.zeros_like(solved).at[self.graph.order].set(solved, unique_indices=True)

    def variance(self) -> Float[Array, " m"]:
        """The squared rows of the root (I − B)⁻¹·scale, whose columns of one colour are added.

        Those columns hardly overlap, and random signs leave the rest without bias.
        """
        m = len(self.scale)
        signed = self.scale * np.random.default_rng(0).choice([-1, 1], m).astype(self.scale.dtype)
        columns = min(m, 64 if on_cpu() else max(64, min(_COLOURS, 2**26 // m)))

        def add(total: Array, first: Array) -> tuple[Array, None]:
            chosen = self.graph.colours[:, None] == first + jnp.arange(columns)
            return total + jnp.sum(self._solve(signed[:, None] * chosen) ** 2, axis=1), None

        firsts = jnp.arange(0, count_colours(m), columns)
        return jax.lax.scan(jax.checkpoint(add), jnp.zeros_like(self.scale), firsts)[0]

    def covariance(self) -> Float[Array, "m m"]:
        """That of all the rows."""
        root = self._solve(jnp.diag(self.scale))
        if count_colours(len(root)) < len(root):  # it must stay positive with that diagonal
            own = jnp.sum(root**2, axis=1)
            root *= safe_sqrt(self.variance() / jnp.where(own == 0, 1, own))[:, None]
        return matmul(root, root.T)

    def at_rows(self, p: int) -> AtRows:
        """The distribution, with draws for the first p columns of the targets."""

        def sample(key: PRNGKeyArray, count: int) -> Array:
            shift = jnp.tile(self.shift[:, :p], (1, count))
            normals = jax.random.normal(key, shift.shape, shift.dtype)
            return as_draws(self._solve(shift + self.scale[:, None] * normals), count)

        return AtRows(lambda: (self._solve(self.shift), self.variance()), self.covariance, sample)


class Seen(NamedTuple):
    """The data, as new rows depend on them."""

    X: Array
    basis: Float[Array, "n r"]
    noise: Float[Array, " n"]
    targets: Float[Array, "n p"]


class NewRows(NamedTuple):
    """Rows of f under `kernel`, each with some rows of data whose own kernel is `whole`.

    The columns of their means are for the targets, and then for the data's basis.
    """

    kernel: Kernel
    X: Array
    basis: Float[Array, "m r"]
    observed: Int[Array, "m j"]
    whole: Kernel
    seen: Seen

    def _given(self, order: Array, earlier: Int[Array, "m k"]) -> tuple[Array, Array, Array]:
        """B, the shift and the scale. Every neighbour has at least the nugget for its noise."""
        kernel, whole, seen, j = self.kernel, self.whole, self.seen, self.observed.shape[1]
        data = seen._replace(X=(whole._features(seen.X), kernel._features(seen.X)))  # type: ignore[arg-type]
        new = kernel._features(self.X[order]), self.basis[order]

        def one(place: Array, observed: Array, earlier: Array) -> Any:
            near, (F, own) = take(data, observed), take(new, jnp.append(earlier, place))
            among, cross = whole._block(near.X[0], near.X[0]), kernel._block(near.X[1], F)
            K = jnp.block([[among, cross], [cross.T, kernel._block(F, F)]])
            family = jnp.hstack([observed, earlier, place])
            variance = jnp.append(whole._diagonal(near.X[0]), kernel._diagonal(F))[:-1]
            K = remainder(K, jnp.vstack([near.basis, own]), family)
            noises = floored(jnp.pad(near.noise, (0, len(earlier))), variance)
            L = cholesky(add_diagonal(K[:-1, :-1], jnp.where(family[:-1] >= 0, noises, 1)))
            w = solve_triangular(L, K[-1, :-1], lower=True)
            weights = solve_triangular(L, w, lower=True, trans=1)
            shift = jnp.append(matmul(weights[:j], near.targets), matmul(weights[:j], near.basis))
            return weights[j:], shift, safe_sqrt(K[-1, -1] - jnp.sum(w**2))

        rows = jnp.arange(len(order), dtype=jnp.int32), self.observed[order], earlier
        k = j + earlier.shape[1]
        size = max(1, 2 * tile_size() ** 2 // (k * (k + self.basis.shape[1])))
        return map_rows(lambda tile: jax.vmap(one)(*tile), rows, size)

    def joint(self, graph: Graph) -> Joint:
        """Their distribution, with each given the earlier ones too."""
        return Joint(graph, *self._given(graph.order, graph.earlier))

    def alone(self) -> tuple[Float[Array, "m c"], Float[Array, " m"]]:
        """The mean and standard deviation of each, given its observations alone."""
        return self._given(jnp.arange(len(self.X)), self.observed[:, :0])[1:]


def with_marginals(joint: Callable[[], Joint], mean: Array, std: Array, p: int) -> AtRows:
    """The distribution with these moments and the correlations of `joint`, which is made on use."""

    def standardised() -> tuple[AtRows, Array]:
        f = joint()
        own = f.variance()
        return f._replace(shift=0 * mean).at_rows(p), std * jax.lax.rsqrt(
            jnp.where(own > 0, own, 1)
        )

    def covariance() -> Array:
        f, factor = standardised()
        return f.covariance() * factor * factor[:, None]

    def sample(key: PRNGKeyArray, count: int) -> Array:
        f, factor = standardised()
        return mean[:, :p] + factor[:, None] * f.sample(key, count)

    return AtRows(lambda: (mean, std**2), covariance, sample)
