"""f at new rows, each given its nearest observations and the nearest new rows before it.

Then f = Bf + shift + scale·ε for a sparse, strictly lower triangular B and standard normal ε
(Katzfuss, Guinness, Gong and Zilber, 2020).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, PRNGKeyArray

from jaxkern.covariance.draws import as_draws
from jaxkern.covariance.matrices import tile_size
from jaxkern.covariance.nystrom import nugget
from jaxkern.gp.inference.vecchia.graphs import Graph
from jaxkern.kernels.base import Kernel
from jaxkern.numerics.execution.tiles import map_rows, take
from jaxkern.numerics.linalg.cholesky import add_diagonal, cholesky
from jaxkern.numerics.precision import matmul, safe_sqrt

_EXACT_UP_TO, _COLOURS, _COLUMNS = 2048, 512, 64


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
        """(I − B)⁻¹ `right`."""
        earlier, B, places = self.graph.earlier, self.B, jnp.arange(len(right))

        def product(x: Array) -> Array:
            subtract = jax.checkpoint(lambda total, j: (total - j[0][:, None] * x[j[1]], None))
            return jax.lax.scan(subtract, x, (B.T, earlier.T))[0]

        def forwards(x: Array, i: Array) -> tuple[Array, None]:
            return x.at[i].set(x[i] + matmul(B[i], x[earlier[i]])), None

        def backwards(x: Array, i: Array) -> tuple[Array, None]:
            return x.at[earlier[i]].add(jax.lax.optimization_barrier(B[i][:, None] * x[i])), None

        solved = jax.lax.custom_linear_solve(
            jax.linearize(product, jnp.zeros_like(right))[1],  # JAX 0.7 transposes no other scan
            right,
            lambda _, x: jax.lax.scan(forwards, x, places)[0],
            lambda _, x: jax.lax.scan(backwards, x, places, reverse=True)[0],
        )
        return jnp.zeros_like(solved).at[self.graph.order].set(solved, unique_indices=True)

    def mean(self) -> Float[Array, "m p"]:
        return self._solve(self.shift)

    def variance(self) -> Float[Array, " m"]:
        """The squared rows of the root (I − B)⁻¹·scale, whose columns of one colour are added.

        Those columns hardly overlap, and random signs leave the rest without bias.
        """
        m = len(self.scale)
        signed = self.scale * np.random.default_rng(0).choice([-1, 1], m).astype(self.scale.dtype)

        def add(total: Array, first: Array) -> tuple[Array, None]:
            chosen = self.graph.colours[:, None] == first + jnp.arange(min(m, _COLUMNS))
            return total + jnp.sum(self._solve(signed[:, None] * chosen) ** 2, axis=1), None

        firsts = jnp.arange(0, count_colours(m), _COLUMNS)
        return jax.lax.scan(jax.checkpoint(add), jnp.zeros_like(self.scale), firsts)[0]

    def covariance(self) -> Float[Array, "m m"]:
        root = self._solve(jnp.diag(self.scale))
        if count_colours(len(root)) < len(root):  # it must stay positive with that diagonal
            own = jnp.sum(root**2, axis=1)
            root *= safe_sqrt(self.variance() / jnp.where(own == 0, 1, own))[:, None]
        return matmul(root, root.T)

    def sample(self, key: PRNGKeyArray, count: int) -> Float[Array, "count m p"]:
        shift = jnp.tile(self.shift, (1, count))
        normals = jax.random.normal(key, shift.shape, shift.dtype)
        return as_draws(self._solve(shift + self.scale[:, None] * normals), count)


def joint(
    kernel: Kernel, X: Array, graph: Graph, whole: Kernel, centers: Array, noise: Array, r: Array
) -> Joint:
    """The distribution under `kernel`, given data whose own kernel is `whole`.

    Every neighbour has at least the nugget for its noise, so rows may meet.
    """
    data, seen = (whole._features(centers), noise, r), kernel._features(centers)
    new, j = kernel._features(X[graph.order]), graph.observed.shape[1]

    def one(place: Array, observed: Array, earlier: Array) -> Any:
        (G, known, targets), F = take(data, observed), take(new, jnp.append(earlier, place))
        cross = kernel._block(take(seen, observed), F)
        K = jnp.block([[whole._block(G, G), cross], [cross.T, kernel._block(F, F)]])
        present, variance = jnp.append(observed, earlier) >= 0, jnp.diagonal(K)[:-1]
        floor = jnp.where(variance == 0, 1, nugget(K.dtype) * variance)
        noises = jnp.where(present, jnp.maximum(jnp.pad(known, (0, len(earlier))), floor), 1)
        L = cholesky(add_diagonal(jnp.where(present[:, None] & present, K[:-1, :-1], 0), noises))
        w = solve_triangular(L, jnp.where(present, K[-1, :-1], 0), lower=True)
        weights = solve_triangular(L, w, lower=True, trans=1)
        return weights[j:], matmul(weights[:j], targets), safe_sqrt(K[-1, -1] - jnp.sum(w**2))

    rows = jnp.arange(len(X), dtype=jnp.int32), graph.observed, graph.earlier
    size = max(1, tile_size() ** 2 // (j + graph.earlier.shape[1]) ** 2)
    return Joint(graph, *map_rows(lambda tile: jax.vmap(one)(*tile), rows, size))
