"""The filter for any sum of chains, which takes the times in blocks."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxkern.covariance.draws import as_draws
from jaxkern.covariance.matrices import tile_size
from jaxkern.gp.inference.base import Conditioned, Evidence, Inference, with_noise
from jaxkern.gp.inference.state_space.common import among, by_time, times_of, unsort
from jaxkern.kernels.algebra import Sum
from jaxkern.kernels.base import Kernel
from jaxkern.numerics.execution.tiles import map_rows, split_rows, take
from jaxkern.numerics.linalg.cholesky import add_diagonal
from jaxkern.numerics.linalg.jitter import least_jitter
from jaxkern.numerics.precision import matmul
from jaxkern.numerics.series import semiseparable
from jaxkern.numerics.series.chains import Process, Truncation
from jaxkern.numerics.series.semiseparable import Block, Factor, Sweeps
from jaxkern.parameters import replace


class _Span(NamedTuple):
    """A block's times, which lie between the last one of the block before and its own last."""

    t: Float[Array, " c"]
    noise: Float[Array, " c"]
    real: Bool[Array, " c"]  # false in the padding
    start: Float[Array, ""]
    end: Float[Array, ""]

    def values(self, process: Process) -> list[Array]:
        return [jnp.where(self.real[:, None], v, 0) for v in process.values(self.t)]

    def cross(self, process: Process, values: list[Array], x: Array) -> Float[Array, "c m"]:
        """The covariance with f at the times x, where it has these values of the basis."""
        return process.covariance(self.values(process), values, self.t[:, None] - x)


class _Series(NamedTuple):
    """A process at some times, which are sorted and cut into blocks of up to `length`."""

    process: Process
    order: Array
    spans: _Span
    length: int

    @classmethod
    def of(cls, process: Process, t: Array, noise: Array, order: Array, length: int) -> Self:
        t, noise = split_rows((t[order], noise[order]), length)
        real = split_rows(jnp.ones(len(order), bool), length, "constant")
        edges = jnp.pad(t[:-1, -1], 1, constant_values=(-jnp.inf, jnp.inf))
        return cls(process, order, _Span(t, noise, real, edges[:-1], edges[1:]), length)

    def split(self, rows: Array) -> Array:
        return split_rows(rows[self.order], self.length, "constant")

    def join(self, blocks: Array) -> Array:
        return unsort(blocks.reshape(-1, *blocks.shape[2:])[: len(self.order)], self.order)

    def blocks(self, jitter: Any = 0) -> Callable[[_Span], Block]:
        def block(span: _Span) -> Block:
            process, values = self.process, span.values(self.process)
            # This variance gives a zero in the padding the density 1.
            noise = jnp.where(span.real, span.noise + jitter, 0.5 / math.pi)
            return Block(
                add_diagonal(span.cross(process, values, span.t), noise),
                process.ahead(values, span.t - span.start),
                process.behind(values, span.end - span.t),
                process.transition(span.end - span.start),
            )

        return block

    def log_density(self, y: Array, jitter: Any = 0) -> Array:
        return semiseparable.log_density(self.blocks(jitter), self.spans, self.split(y))

    def factors(self, jitter: Any = 0) -> Factor:
        return semiseparable.factorise(self.blocks(jitter), self.spans)

    def least_jitter(self) -> Array:
        held = jax.tree.map(lambda x: jax.lax.stop_gradient(x) if eqx.is_array(x) else x, self)
        process, t = held.process, held.spans.t.ravel()
        scale = jnp.mean(map_rows(lambda t: process.variance(process.values(t)), t, 4096))
        zeros = jnp.zeros((len(self.order), 1), t.dtype)
        return least_jitter(lambda jitter: jnp.isfinite(held.log_density(zeros, jitter)), scale)


def _block_length() -> int:
    return tile_size() // 16


def _process(kernel: Kernel, t: Array, harmonics: int) -> Process:
    return Process(kernel._markov(), Truncation(harmonics, jax.lax.stop_gradient(t[0])))


def _draws(key: PRNGKeyArray, process: Process, t: Array, count: int) -> Float[Array, "m count"]:
    """From the prior, with the least jitter that they need."""
    series = _Series.of(process, t, jnp.zeros_like(t), jnp.argsort(t), _block_length())
    normals = jax.random.normal(key, (*series.spans.t.shape, count), t.dtype)
    return series.join(semiseparable.correlate(series.factors(series.least_jitter()), normals))


class Swept(Conditioned):
    """The posterior of `Blockwise`: for each block of times, what its past and its future say."""

    kernel: Kernel
    order: Array
    residual: Float[Array, "n p"]
    noise: Float[Array, " n"]
    factors: tuple[Array, ...]
    sweeps: tuple[Array, ...]
    N: Float[Array, "b s s"]
    harmonics: int = eqx.field(static=True)
    length: int = eqx.field(static=True)
    parts: tuple[int, ...] = eqx.field(static=True)  # the chains that are predicted

    def _series(self) -> _Series:
        process = _process(self.kernel, t := self.centers[:, 0], self.harmonics)
        return _Series.of(process, t, self.noise, self.order, self.length)

    def _values(self, process: Process, x: Array) -> list[Array]:
        return [values * (i in self.parts) for i, values in enumerate(process.values(x))]

    def _swept(self, B: Float[Array, "n k"]) -> Sweeps:
        return semiseparable.sweep(Factor(*self.factors), self._series().split(B))

    def restricted(self, kernel: Sum, indices: tuple[int, ...]) -> Self:
        return replace(self, parts=among(self.parts, kernel, indices))

    def moments(self, kernel: Kernel, X: Array) -> tuple[Array, Array]:
        kernel._markov()  # which refuses observations
        process, _, spans, _ = self._series()
        blocks = spans, Factor(*self.factors), Sweeps(*self.sweeps), self.N

        def one(x: Array) -> tuple[Array, Array]:
            # u, w and z are what f(x) shares with the past, with its own block and with the future.
            span, factor, (m, e, r, _), N = take(blocks, jnp.searchsorted(spans.end[:-1], x[0]))
            values = self._values(process, x)
            u = process.ahead(values, x - span.start)[0]
            known = matmul(factor.D, u)
            w = factor.whiten(span.cross(process, values, x)[:, 0] - matmul(factor.U, known))
            z = (
                process.behind(values, span.end - x)[0]
                - matmul(factor.A, known)
                - matmul(w, factor.W)
            )
            explained = matmul(u, known) + matmul(w, w) + matmul(z, matmul(N, z))
            return matmul(u, m) + matmul(w, e) + matmul(z, r), process.variance(values)[
                0
            ] - explained

        numbers = sum(leaf[0].size for leaf in jax.tree.leaves(blocks))
        return map_rows(jax.vmap(one), X, max(1, 4 * tile_size() ** 2 // numbers))

    def covariance(self, kernel: Kernel, X: Array) -> Array:
        (process, _, spans, _), x = self._series(), X[:, 0]
        values = self._values(process, x)
        explained = semiseparable.explained(
            Factor(*self.factors), lambda span: span.cross(process, values, x), spans, len(x)
        )
        return process.covariance(values, values, x[:, None] - x) - explained

    def sample(self, key: PRNGKeyArray, kernel: Kernel, X: Array, count: int) -> Array:
        # Matheron's rule: a prior draw, plus the posterior mean of the data less its own.
        (chains, cut), (n, p), keys = (
            self._series().process,
            self.residual.shape,
            jax.random.split(key, 3),
        )
        own, t = [chains[i] for i in self.parts], self.centers[:, 0]
        prior = _draws(keys[0], Process(own, cut), jnp.concatenate([t, X[:, 0]]), count * p)
        seen = with_noise(keys[1], prior[:n], self.noise + self.jitter)
        if others := [chain for i, chain in enumerate(chains) if i not in self.parts]:
            seen += _draws(keys[2], Process(others, cut), t, count * p)
        missed = replace(self, sweeps=self._swept(jnp.tile(self.residual, count) - seen))
        return as_draws(prior[n:] + missed.moments(kernel, X)[0], count)

    def _explained(self, key: PRNGKeyArray, kernel: Kernel, values: Array) -> Array:
        return self._series().join(
            self._swept(with_noise(key, values, self.noise + self.jitter)).alpha
        )


class Blockwise(Inference):
    """`StateSpace` for a state of any size. It has the rounding errors of `Exact`."""

    harmonics: int = eqx.field(static=True)

    def _series(self, kernel: Kernel, X: Array, noise: Array) -> _Series:
        process = _process(kernel, t := times_of(X), self.harmonics)
        return _Series.of(process, t, noise, by_time(t, noise), _block_length())

    def _evidence(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Evidence:
        return Evidence(self._series(kernel, X, noise).log_density(residual))

    def _condition(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Swept:
        series = self._series(kernel, X, noise)
        factors = series.factors(jitter := series.least_jitter())
        sweeps, N = (
            semiseparable.sweep(factors, series.split(residual)),
            semiseparable.information(factors),
        )
        data = kernel, series.order, residual, noise
        layout = self.harmonics, series.length, tuple(range(len(series.process.chains)))
        return Swept(
            X, series.join(sweeps.alpha), jitter, *data, tuple(factors), tuple(sweeps), N, *layout
        )

    def _solved(self, kernel: Kernel, X: Array, B: Array, noise: Array) -> Array:
        series = self._series(kernel, X, noise)
        return series.join(semiseparable.sweep(series.factors(), series.split(B)).alpha)

    def _sample_prior(
        self, key: PRNGKeyArray, kernel: Kernel, X: Array, count: int, p: int
    ) -> Array:
        process = _process(kernel, t := times_of(X), self.harmonics)
        return as_draws(_draws(key, process, t, count * p), count)

    def _leave_one_out(
        self, kernel: Kernel, X: Array, residual: Array, noise: Array
    ) -> tuple[Array, Array]:
        series = self._series(kernel, X, noise)
        factors = series.factors()
        alpha = series.join(semiseparable.sweep(factors, series.split(residual)).alpha)
        pairs = factors, semiseparable.information(factors)
        variance = 1 / series.join(jax.lax.map(lambda pair: pair[0].precision(pair[1]), pairs))
        return alpha * variance[:, None], variance
