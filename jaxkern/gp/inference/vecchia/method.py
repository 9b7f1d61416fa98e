"""Inference in linear time by conditioning on near neighbours (Vecchia, 1988)."""

import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxkern.covariance.matrices import diagonal
from jaxkern.errors import about_precision, is_traced
from jaxkern.gp.inference.base import (
    NOT_POSITIVE,
    AtRows,
    Conditioned,
    Evidence,
    Inference,
    is_heard,
)
from jaxkern.gp.inference.exact import Exact
from jaxkern.gp.inference.vecchia.density import Rows, Terms, log_density, precision
from jaxkern.gp.inference.vecchia.graphs import families, graph, sites_of
from jaxkern.gp.inference.vecchia.joint import count_colours, joint
from jaxkern.inputs import as_count
from jaxkern.kernels.base import Kernel
from jaxkern.numerics.linalg.cholesky import jitter_cap
from jaxkern.numerics.linalg.jitter import least_jitter
from jaxkern.numerics.poison import or_impossible
from jaxkern.numerics.precision import matmul

_SKETCHED = 3000  # terms


def _as_ordering(ordering: Any) -> str:
    if not isinstance(ordering, str) or ordering not in ("maxmin", "given"):
        raise ValueError(f"ordering is {ordering!r}, but must be 'maxmin' or 'given'.")
    return ordering


def _heard(kernel: Kernel, X: Array, noise: Array) -> Array:
    """The rows that are no gaps. One with a NaN counts, so that it spoils the result."""
    variance = diagonal(kernel, X)
    return is_heard(variance, noise) | jnp.isnan(variance + noise)


class Vecchia(Inference):
    """Inference in which each row depends on its nearest earlier rows: O(n·neighbors³) time.

    It takes any kernel, and suits rough functions of up to about four columns. Neighbours are
    Euclidean in the columns that the kernel reads, and chordal under `Geographic`. The host finds
    them once for each set of rows, by a callback under `jit`. With `neighbors` ≥ n − 1 it is
    `Exact`.

    A predicted row depends on as many observations, and on as many of the other predicted rows,
    which carry distant data into a gap. So predict a map in one call.

    Attributes:
        neighbors: How many rows each depends on.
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
        return self.neighbors >= len(X) - 1

    def _terms(self, kernel: Kernel, X: Array, noise: Array) -> Terms:
        heard = _heard(kernel, X, noise)
        members = families(sites_of(kernel, X), heard, self.neighbors, self.ordering)
        return Terms(members, (members[:, -1] >= 0).astype(noise.dtype))

    def _sketch(self, rows: int) -> Inference | None:
        return _Sketch(self.neighbors, ordering=self.ordering) if rows > 3 * _SKETCHED else None

    def _evidence(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Evidence:
        if self._covers(X):
            return Exact()._evidence(kernel, X, residual, noise)
        rows = Rows.of(kernel, X, noise, residual)
        value = log_density(kernel, rows, self._terms(kernel, X, noise))
        # A row that says nothing of f is its noise alone.
        heard = _heard(kernel, X, noise)[:, None]
        alone = jnp.where(heard, 1, noise[:, None])
        rest = jnp.sum(~heard * (residual**2 / alone + jnp.log(2 * math.pi * alone)))
        return Evidence(or_impossible(value - rest / 2))

    def _precision(self, kernel: Kernel, X: Array, B: Array, noise: Array) -> tuple[Array, Array]:
        """C⁻¹B and the diagonal of C⁻¹, for the C of the evidence."""
        rows = Rows.of(kernel, X, noise, B)
        solved, own = precision(kernel, rows, self._terms(kernel, X, noise))
        heard = _heard(kernel, X, noise)
        alone = ~heard / jnp.where(heard, 1, noise)
        return solved + alone[:, None] * B, own + alone

    def _solved(self, kernel: Kernel, X: Array, B: Array, noise: Array) -> Array:
        if self._covers(X):
            return Exact()._solved(kernel, X, B, noise)
        return self._precision(kernel, X, B, noise)[0]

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
        terms, heard = self._terms(kernel, X, noise), _heard(kernel, X, noise)
        held, rows = jax.lax.stop_gradient((kernel, Rows.of(kernel, X, noise, 0 * noise[:, None])))

        def factorises(jitter: Array) -> Array:
            raised = rows._replace(variance=rows.variance + jitter)
            return jnp.isfinite(log_density(held, raised, terms))

        count = jnp.maximum(jnp.sum(heard), 1).astype(noise.dtype)
        scale = jnp.sum(held._diagonal(rows.features) * heard) / count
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
        # The posterior, given one row that is not heard.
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
        # One `Joint` serves all: XLA runs two at once, and their batched solves can deadlock.
        heard = _heard(self.kernel, self.centers, self.noise)
        sites = sites_of(kernel, X), sites_of(kernel, self.centers)
        found = graph(*sites, heard, self.method.neighbors, "maxmin", count_colours(len(X)))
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

    def vouched(self, values: Array) -> Array:
        if not is_traced(values) and np.isnan(values).any():
            raise ValueError(about_precision(NOT_POSITIVE.format(cap=jitter_cap(values.dtype))))
        return values
