"""Inference in linear time by conditioning on near neighbours (Vecchia, 1988)."""

import functools
import math
from typing import Any, NamedTuple, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, PRNGKeyArray

from jaxkern.core.arrays import is_traced
from jaxkern.core.errors import about_precision, or_impossible
from jaxkern.core.inputs import as_count
from jaxkern.core.precision import matmul, safe_sqrt
from jaxkern.covariance.draws import as_draws
from jaxkern.covariance.matrices import diagonal, tile_size
from jaxkern.covariance.nystrom import nugget
from jaxkern.inference.base import (
    NOT_POSITIVE,
    AtRows,
    Conditioned,
    Evidence,
    Inference,
    is_informative,
)
from jaxkern.inference.exact import Exact
from jaxkern.inference.vecchia.density import Rows, Terms, log_density, precision
from jaxkern.inference.vecchia.neighbours import Graph, families, graph, sites_of
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import add_diagonal, cholesky, jitter_cap, least_jitter
from jaxkern.runtime.tiles import map_rows, take

# f at new rows, each given its nearest observations and the nearest new rows before it.
#
# Then f = Bf + shift + scale·ε for a sparse, strictly lower triangular B and standard normal ε
# (Katzfuss, Guinness, Gong and Zilber, 2020).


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


_SKETCHED = 3000  # terms
_MOST_NEIGHBORS = 1000


def _as_ordering(ordering: Any) -> str:
    if not isinstance(ordering, str) or ordering not in ("maxmin", "given"):
        raise ValueError(f"ordering is {ordering!r}, but must be 'maxmin' or 'given'.")
    return str(ordering)


def _informative(kernel: Kernel, X: Array, noise: Array) -> Array:
    """The rows that are no gaps. One with a NaN counts, so that it spoils the result."""
    variance = diagonal(kernel, X)
    return is_informative(variance, noise) | jnp.isnan(variance + noise)


class Vecchia(Inference):
    """Inference in which each row depends on its nearest earlier rows: O(n·neighbors³) time.

    It takes any kernel, and suits rough functions of up to about four columns. Neighbours are
    Euclidean in the columns that the kernel reads, and chordal under `Geographic`. The host finds
    them once for each set of rows, by a callback under `jit`. With `neighbors` ≥ n − 1 it is
    `Exact`.

    A predicted row depends on as many observations, and on as many of the other predicted rows,
    which carry distant data into a gap. So predict a map in one call.

    Attributes:
        neighbors: How many rows each depends on: at most 1,000, unless that is all of them.
        ordering: `"maxmin"` goes from coarse to fine. `"given"` keeps the order of the rows.

    Example:
        ```python
        X = jax.random.uniform(jax.random.key(0), (500, 2))
        gp = jk.GP(jk.Matern12(0.3), noise_variance=0.01, inference=jk.Vecchia(20))
        jk.log_marginal_likelihood(gp, X, jnp.sin(5 * X[:, 0]))
        ```
    """

    neighbors: int = eqx.field(
        static=True, default=30, converter=functools.partial(as_count, name="neighbors")
    )
    ordering: str = eqx.field(static=True, default="maxmin", kw_only=True, converter=_as_ordering)

    def _covers(self, X: Array) -> bool:
        """Whether each row depends on all earlier ones, which `Exact` computes in less time."""
        if _MOST_NEIGHBORS < self.neighbors < len(X) - 1:
            raise ValueError(
                f"neighbors is {self.neighbors:,}, but must be at most {_MOST_NEIGHBORS:,}, since "
                "each row factorises a matrix of that side. From 10 to 100 are usual."
            )
        return self.neighbors >= len(X) - 1

    def _terms(self, kernel: Kernel, X: Array, noise: Array) -> Terms:
        informative = _informative(kernel, X, noise)
        members = families(sites_of(kernel, X), informative, self.neighbors, self.ordering)
        return Terms(members, (members[:, -1] >= 0).astype(noise.dtype))

    def _sketch(self, rows: int) -> Inference | None:
        return _Sketch(self.neighbors, ordering=self.ordering) if rows > 3 * _SKETCHED else None

    def _evidence(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Evidence:
        if self._covers(X):
            return Exact()._evidence(kernel, X, residual, noise)
        rows = Rows.of(kernel, X, noise, residual)
        value = log_density(kernel, rows, self._terms(kernel, X, noise))
        # A row that says nothing of f is its noise alone.
        informative = _informative(kernel, X, noise)[:, None]
        alone = jnp.where(informative, 1, noise[:, None])
        rest = jnp.sum(~informative * (residual**2 / alone + jnp.log(2 * math.pi * alone)))
        return Evidence(or_impossible(value - rest / 2))

    def _precision(self, kernel: Kernel, X: Array, B: Array, noise: Array) -> tuple[Array, Array]:
        """C⁻¹B and the diagonal of C⁻¹, for the C of the evidence."""
        rows = Rows.of(kernel, X, noise, B)
        solved, own = precision(kernel, rows, self._terms(kernel, X, noise))
        informative = _informative(kernel, X, noise)
        alone = ~informative / jnp.where(informative, 1, noise)
        return solved + alone[:, None] * B, own + alone

    def _solved(self, kernel: Kernel, X: Array, B: Array, noise: Array) -> Array:
        if self._covers(X):
            return Exact()._solved(kernel, X, B, noise)
        return self._precision(kernel, X, B, noise)[0]

    def _smoother(self, kernel: Kernel, X: Array, noise: Array) -> NoReturn:
        raise ValueError(
            "Vecchia serves Gaussian noise only: its neighbours say too little where the noise is "
            "as large as that of labels or counts. Use inference=Variational(points)."
        )

    def _leave_one_out(
        self, kernel: Kernel, X: Array, residual: Array, noise: Array
    ) -> tuple[Array, Array]:
        if self._covers(X):
            return Exact()._leave_one_out(kernel, X, residual, noise)
        solved, own = self._precision(kernel, X, residual, noise)
        return solved / own[:, None], 1 / own

    def _condition(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Conditioned:
        if self._covers(X):
            return Exact()._condition(kernel, X, residual, noise)
        terms, informative = self._terms(kernel, X, noise), _informative(kernel, X, noise)
        held, rows = jax.lax.stop_gradient((kernel, Rows.of(kernel, X, noise, 0 * noise[:, None])))

        def factorises(jitter: Array) -> Array:
            raised = rows._replace(variance=rows.variance + jitter)
            return jnp.isfinite(log_density(held, raised, terms))

        count = jnp.maximum(jnp.sum(informative), 1).astype(noise.dtype)
        scale = jnp.sum(held._diagonal(rows.features) * informative) / count
        return Neighboured(X, residual, least_jitter(factorises, scale), kernel, noise, self)

    def _update(self, state: Any, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Any:
        targets = state.coefficients
        if self._covers(state.centers):  # the state is that of `Exact`
            targets = matmul(state.upper.T, matmul(state.upper, targets))
        old, new = (state.centers, targets, state.noise), (X, residual, noise)
        return self._condition(kernel, *map(jnp.concatenate, zip(old, new, strict=True)))

    def _sample_prior(
        self, key: PRNGKeyArray, kernel: Kernel, X: Array, count: int, p: int
    ) -> Array:
        if self._covers(X):
            return super()._sample_prior(key, kernel, X, count, p)
        # The posterior, given one row that is not informative.
        sites = sites_of(kernel, X)
        found = graph(sites, sites[:1], jnp.zeros(1, bool), self.neighbors, self.ordering, len(X))
        nothing = jnp.zeros((1, p), sites.dtype)
        return joint(kernel, X, found, kernel, X[:1], nothing[:, 0], nothing).sample(key, count)


class _Sketch(Vecchia):
    """A weighted sample of the terms. It keeps more of the early ones, which see long distances."""

    def _terms(self, kernel: Kernel, X: Array, noise: Array) -> Terms:
        members, weights = super()._terms(kernel, X, noise)
        edges = np.unique((len(X) * np.linspace(0, 1, _SKETCHED) ** 2).astype(int))
        chosen = np.random.default_rng(0).integers(edges[:-1], edges[1:])
        return Terms(members[chosen], weights[chosen] * np.diff(edges).astype(noise.dtype))


class Neighboured(Conditioned):
    """The posterior of `Vecchia`, which is the data. Its `coefficients` are the targets."""

    kernel: Kernel
    noise: Float[Array, " n"]
    method: Vecchia

    def _at(self, kernel: Kernel, X: Array) -> AtRows:
        informative = _informative(self.kernel, self.centers, self.noise)
        sites = sites_of(kernel, X), sites_of(kernel, self.centers)
        found = graph(*sites, informative, self.method.neighbors, "maxmin", count_colours(len(X)))
        data = self.centers, self.noise + self.jitter, self.coefficients
        f = joint(kernel, X, found, self.kernel, *data)
        return AtRows(lambda: (f.mean(), f.variance()), f.covariance, f.sample)

    def moments(self, kernel: Kernel, X: Array) -> tuple[Array, Array]:
        return self._at(kernel, X).moments()

    def covariance(self, kernel: Kernel, X: Array) -> Array:
        return self._at(kernel, X).covariance()

    def sample(self, key: PRNGKeyArray, kernel: Kernel, X: Array, count: int) -> Array:
        return self._at(kernel, X).sample(key, count)

    def _weights(self) -> Array:
        raise ValueError(
            "Under Vecchia the posterior mean is no sum of kernels, so it has no mean_function. "
            "Use predict(posterior, X).mean, which jax.grad can differentiate."
        )

    def checked_values(self, values: Array) -> Array:
        if not is_traced(values) and np.isnan(np.asarray(values)).any():
            raise ValueError(about_precision(NOT_POSITIVE.format(cap=jitter_cap(values.dtype))))
        return values
