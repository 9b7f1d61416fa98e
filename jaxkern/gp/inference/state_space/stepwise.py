"""The filter for sums of Matérn processes, whose state is small, a time at a step."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, PRNGKeyArray

from jaxkern.covariance.draws import as_draws
from jaxkern.gp.inference.base import Conditioned, Evidence, Inference, with_noise
from jaxkern.gp.inference.state_space.common import among, by_time, times_of, unsort
from jaxkern.kernels.algebra import Sum
from jaxkern.kernels.base import Kernel
from jaxkern.numerics.execution.tiles import map_rows
from jaxkern.numerics.linalg.jitter import least_jitter
from jaxkern.numerics.markov import MaternProcess, gaps
from jaxkern.numerics.precision import safe_sqrt
from jaxkern.numerics.series.kalman import Filter, following, kalman_filter, log_density
from jaxkern.numerics.series.recursions import linear_recursion, times
from jaxkern.parameters import replace

_TILE = 16384


def _process(kernel: Kernel, X: Array) -> MaternProcess:
    rates, orders = zip(*(chain.lags[0] for chain in kernel._markov()), strict=True)
    variances = [chain.variance for chain in kernel._markov()]
    times_of(X)
    return MaternProcess(jnp.stack(rates), jnp.stack(variances), orders)


def _one_way(process: MaternProcess, t: Array, residual: Array, noise: Array) -> Array:
    order = by_time(t, noise)
    return log_density(*process.steps(gaps(t[order])), noise[order], residual[order])


_both_ways = jax.custom_jvp(_one_way)


def _both_ways_jvp(primals: Any, tangents: Any) -> Any:
    # Matern12 has a corner at tied times, where the filter finds the slope on one side. Running
    # time backwards finds the other, and their mean is what the kernel itself reports.
    moving = jax.tree.map(lambda t: not isinstance(t, SymbolicZero), tangents)

    def value(moved: Any) -> Array:
        process, t, *data = eqx.combine(moved, primals)
        forwards = _one_way(process, t, *data)
        return (forwards + _one_way(process, -t, *data)) / 2 if moving[1] else forwards

    return jax.jvp(value, (eqx.filter(primals, moving),), (eqx.filter(tangents, moving),))


_both_ways.defjvp(_both_ways_jvp, symbolic_zeros=True)


def _least_jitter(A: Array, Q: Array, noise: Array) -> Array:
    A, Q, noise = jax.lax.stop_gradient((A, Q, noise))
    return least_jitter(lambda jitter: kalman_filter(A, Q, noise + jitter).factorises, Q[0, 0, 0])


class Smoothed(Conditioned):
    """The posterior of `Stepwise`: for each sorted time, what its past and its future say."""

    process: MaternProcess
    order: Array  # the rows of `centers`, by time
    residual: Float[Array, "n p"]  # this and the noise are in the order of `centers`
    noise: Float[Array, " n"]
    m: Float[Array, "n d p"]
    P: Float[Array, "n d d"]
    r: Float[Array, "n d p"]
    N: Float[Array, "n d d"]
    parts: tuple[int, ...] = eqx.field(static=True)  # those of the process that are predicted

    def _sorted(self) -> tuple[Array, Array]:
        return self.centers[self.order, 0], self.noise[self.order] + self.jitter

    def _filter(self) -> Filter:
        t, noise = self._sorted()
        return kalman_filter(*self.process.steps(gaps(t)), noise)

    def restricted(self, kernel: Sum, indices: tuple[int, ...]) -> Self:
        return replace(self, parts=among(self.parts, kernel, indices))

    def moments(self, kernel: Kernel, X: Array) -> tuple[Array, Array]:
        _process(kernel, X)
        t, h = self._sorted()[0], self.process.readout(self.parts)
        ends = jnp.pad(t, 1, constant_values=(-jnp.inf, jnp.inf))

        def tile(x: Array) -> tuple[Array, Array]:
            # Step from the last time at or before x, and on to the next. Past either end the gap
            # is infinite, so A is zero and the neighbour drops out.
            i = jnp.searchsorted(t, x, side="right")
            before, after = jnp.maximum(i - 1, 0), jnp.minimum(i, len(t) - 1)
            A, Q = self.process.steps(x - ends[i])
            cross = times(h, times(A, self.P[before], A.mT) + Q)
            u = times(cross, self.process.steps(ends[i + 1] - x)[0].mT)
            mean = times(h, A, self.m[before]) + times(u, self.r[after])
            variance = times(cross, h.T) - times(u, self.N[after], u.mT)
            return mean[:, 0], variance[:, 0, 0]

        return map_rows(tile, X[:, 0], _TILE)

    def _merged(self, X: Array) -> tuple[Array, Array, Array]:
        """The order of the data and then the queries by time, with those times and their noise."""
        t = jnp.concatenate([self.centers[:, 0], X[:, 0]])
        noise = jnp.pad(self.noise + self.jitter, (0, len(X)), constant_values=jnp.inf)
        order = by_time(t, noise)
        return order, t[order], noise[order]

    def covariance(self, kernel: Kernel, X: Array) -> Array:
        # For x before z it is h (I − P_z Ñ_z) F_z ⋯ F_x₊₁ P_x hᵀ, where F carries the filter's
        # mean over one step, and Ñ is what the later steps say.
        _process(kernel, X)
        (order, t, noise), n = self._merged(X), len(self.centers)
        f = kalman_filter(*self.process.steps(gaps(t)), noise)
        h, asked = self.process.readout(self.parts), order >= n
        (rows,) = jnp.nonzero(asked, size=len(X))
        F, restart = times(f.G, f.A), jnp.roll(asked, 1)[:, None, None]
        between = linear_recursion(jnp.where(restart, 0, F), jnp.where(restart, F, 0))[rows]
        A, N, cross = following(f.A)[rows], following(f.information()[0])[rows], times(h, f.P[rows])
        left = h - times(cross, A.mT, N, A)
        carried = linear_recursion(between, cross.mT * jnp.eye(len(X), dtype=t.dtype)[:, None])
        lower = times(left, carried)[:, 0]
        place = jnp.argsort(order[rows])
        return (lower + jnp.tril(lower, -1).T)[place][:, place]

    def sample(self, key: PRNGKeyArray, kernel: Kernel, X: Array, count: int) -> Array:
        # Matheron's rule: a prior draw, plus the posterior mean of the data less its own.
        _process(kernel, X)
        (order, t, _), (n, p) = self._merged(X), self.residual.shape
        prior_key, noise_key = jax.random.split(key)
        states = unsort(self.process.simulate(prior_key, t, count * p), order)
        normals = jax.random.normal(noise_key, (n, count * p), t.dtype)
        errors = safe_sqrt(self.noise + self.jitter)[:, None] * normals
        missed = jnp.tile(self.residual, count) - states[:n, 0] - errors
        f = self._filter()
        m, v = f.forward(missed[self.order])
        draws = replace(self, m=m, r=f.backward(v)[0]).moments(kernel, X)[0]
        draws += times(self.process.readout(self.parts), states[n:])[:, 0]
        return as_draws(draws, count)

    def solve(self, B: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """(K + noise + jitter)⁻¹B."""
        f = self._filter()
        return unsort(f.backward(f.forward(B[self.order])[1])[1], self.order)

    def _explained(self, key: PRNGKeyArray, kernel: Kernel, values: Array) -> Array:
        return self.solve(with_noise(key, values, self.noise + self.jitter))


class Stepwise(Inference):
    """`StateSpace` for sums of Matérn kernels. It keeps its digits at tiny gaps without noise."""

    def _evidence(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Evidence:
        process = _process(kernel, X)
        density = _both_ways if 0 in process.orders else _one_way
        return Evidence(density(process, X[:, 0], residual, noise))

    def _condition(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Smoothed:
        process, order = _process(kernel, X), by_time(X[:, 0], noise)
        A, Q = process.steps(gaps(X[order, 0]))
        jitter = _least_jitter(A, Q, noise[order])
        f = kalman_filter(A, Q, noise[order] + jitter)
        m, v = f.forward(residual[order])
        (r, alpha), N = f.backward(v), f.information()[0]
        parts = tuple(range(len(process.orders)))
        return Smoothed(
            X, unsort(alpha, order), jitter, process, order, residual, noise, m, f.P, r, N, parts
        )

    def _sample_prior(
        self, key: PRNGKeyArray, kernel: Kernel, X: Array, count: int, p: int
    ) -> Array:
        process, order = _process(kernel, X), jnp.argsort(X[:, 0])
        draws = unsort(process.simulate(key, X[order, 0], count * p)[:, 0], order)
        return as_draws(draws, count)

    def _leave_one_out(
        self, kernel: Kernel, X: Array, residual: Array, noise: Array
    ) -> tuple[Array, Array]:
        process, order = _process(kernel, X), by_time(X[:, 0], noise)
        f = kalman_filter(*process.steps(gaps(X[order, 0])), noise[order])
        variance = jnp.where(f.factorises, 1 / f.information()[1], jnp.nan)
        error = f.backward(f.forward(residual[order])[1])[1] * variance[:, None]
        return unsort(error, order), unsort(variance, order)
