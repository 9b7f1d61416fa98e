"""The Kalman filter for any sum of chains, which takes the times in blocks."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxkern.core.errors import or_impossible, unless
from jaxkern.core.parameters import replace
from jaxkern.core.precision import matmul
from jaxkern.covariance.draws import as_draws
from jaxkern.covariance.matrices import tile_size
from jaxkern.inference.base import Conditioned, Evidence, Inference, Smoother, with_noise
from jaxkern.inference.state_space.kalman import among, by_time, unsort
from jaxkern.kernels.algebra import Sum
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.chains import At, Process, truncated
from jaxkern.linalg.cholesky import add_diagonal, least_jitter, pivots_hold
from jaxkern.runtime.tiles import map_rows, take, to_tiles

# The Cholesky factor of a covariance whose distant blocks have low rank, a block at a time.
#
# Block j of the rows has the covariance Cⱼ within itself, and Uⱼ Aⱼ₋₁ ⋯ Aᵢ₊₁ Vᵢᵀ with an earlier
# block i. This is the Kalman filter with each block as one observation, so a large state costs a
# few dense products for each block. It tracks D, the part of the state's covariance that is known.


class Block(NamedTuple):
    """Some consecutive rows, between the states at their start and at their end."""

    C: Float[Array, "c c"]
    U: Float[Array, "c s"]  # the forecast of the rows from the first state
    V: Float[Array, "c s"]  # their covariance with the second
    A: Float[Array, "s s"]  # the forecast of the second state from the first


class Factor(NamedTuple):
    """A block, given all the earlier ones. It is NaN from the first that does not factorise."""

    L: Float[Array, "c c"]  # the root of the rows' covariance
    U: Float[Array, "c s"]
    W: Float[Array, "c s"]  # the covariance of the whitened rows with the second state
    A: Float[Array, "s s"]
    D: Float[Array, "s s"]  # of the first state

    def whiten(self, B: Array, trans: int = 0) -> Array:
        return solve_triangular(self.L, B, trans, lower=True)

    def forward(self, m: Float[Array, "s p"], y: Float[Array, "c p"]) -> tuple[Array, Array]:
        """From the mean of the first state: that of the second, and the rows' innovations e."""
        e = self.whiten(y - matmul(self.U, m))
        return matmul(self.A, m) + matmul(self.W.T, e), e

    def backward(self, r: Float[Array, "s p"], e: Float[Array, "c p"]) -> tuple[Array, Array]:
        """From the log density's slope in the second state: that in the first, and α = C⁻¹y."""
        alpha = self.whiten(e - matmul(self.W, r), trans=1)
        return matmul(self.A.T, r) + matmul(self.U.T, alpha), alpha

    def information(self, N: Float[Array, "s s"]) -> Array:
        """From the covariance of that slope in the second state, the one in the first."""
        U = self.whiten(self.U)
        F = self.A - matmul(self.W.T, U)
        return matmul(U.T, U) + matmul(F.T, matmul(N, F))

    def precision(self, N: Float[Array, "s s"]) -> Float[Array, " c"]:
        """The rows' entries on the diagonal of C⁻¹."""
        root = self.whiten(jnp.eye(len(self.L), dtype=N.dtype), trans=1)
        gain = matmul(root, self.W)
        return jnp.sum(root**2, axis=1) + jnp.sum(matmul(gain, N) * gain, axis=1)


def _factorise(D: Array, block: Block) -> tuple[Array, Factor]:
    C, U, V, A = block
    UD = matmul(U, D)
    L = jnp.linalg.cholesky(C - matmul(UD, U.T))
    L = unless(~pivots_hold(jnp.diagonal(L), jnp.diagonal(C)), L)
    W = solve_triangular(L, V - matmul(UD, A.T), lower=True)
    return matmul(matmul(A, D), A.T) + matmul(W.T, W), Factor(L, U, W, A, D)


def _scan(step: Callable[..., Any], first: Any, items: Any, reverse: bool = False) -> Any:
    return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), first, items, reverse=reverse)


def _nothing_known(block: Callable[[Any], Block], items: Any) -> Array:
    A = jax.eval_shape(block, take(items, 0)).A
    return jnp.zeros(A.shape, A.dtype)


def factorise(block: Callable[[Any], Block], items: Any) -> Factor:
    """The stacked factors, where `block` builds one block from each of the items."""
    return _scan(lambda D, item: _factorise(D, block(item)), _nothing_known(block, items), items)[1]


def log_density(block: Callable[[Any], Block], items: Any, y: Float[Array, "b c p"]) -> Array:
    """Σⱼ log N(y[..., j]; 0, C), or −inf. It keeps no factor, and under `grad` only each D."""

    def step(state: tuple[Array, Array], rows: Any) -> tuple[Any, Array]:
        D, factor = _factorise(state[0], block(rows[0]))
        m, e = factor.forward(state[1], rows[1])
        volume = jnp.sum(jnp.log(math.sqrt(2 * math.pi) * jnp.diagonal(factor.L)))
        return (D, m), -0.5 * jnp.sum(e**2) - y.shape[2] * volume

    D = _nothing_known(block, items)
    first = D, jnp.zeros((len(D), y.shape[2]), D.dtype)
    return or_impossible(jnp.sum(_scan(step, first, (items, y))[1]))


class Sweeps(NamedTuple):
    """What the earlier and the later blocks say of each, for some columns of targets."""

    m: Float[Array, "b s p"]  # at its start
    e: Float[Array, "b c p"]
    r: Float[Array, "b s p"]  # at its end
    alpha: Float[Array, "b c p"]


def _no_state(factors: Factor, columns: int) -> Array:
    return jnp.zeros((factors.A.shape[1], columns), factors.A.dtype)


def sweep(factors: Factor, y: Float[Array, "b c p"]) -> Sweeps:
    """Solve for y, forwards and then backwards."""

    def forward(m: Array, item: tuple[Factor, Array]) -> Any:
        following, e = item[0].forward(m, item[1])
        return following, (m, e)

    def backward(r: Array, item: tuple[Factor, Array]) -> Any:
        previous, alpha = item[0].backward(r, item[1])
        return previous, (r, alpha)

    m, e = _scan(forward, zeros := _no_state(factors, y.shape[2]), (factors, y))[1]
    return Sweeps(m, e, *_scan(backward, zeros, (factors, e), reverse=True)[1])


def information(factors: Factor) -> Float[Array, "b s s"]:
    """N, the covariance of r."""
    zeros = jnp.zeros_like(factors.D[0])
    return _scan(lambda N, factor: (factor.information(N), N), zeros, factors, reverse=True)[1]


def explained(factors: Factor, columns: Callable[[Any], Array], items: Any, count: int) -> Array:
    """BᵀC⁻¹B, where `columns` builds a block's rows of B from each of the items."""

    def step(state: tuple[Array, Array], item: tuple[Factor, Any]) -> Any:
        m, e = item[0].forward(state[0], columns(item[1]))
        return (m, state[1] + matmul(e.T, e)), None

    first = _no_state(factors, count), jnp.zeros((count, count), factors.A.dtype)
    return _scan(step, first, (factors, items))[0][1]


def correlate(factors: Factor, e: Float[Array, "b c k"]) -> Float[Array, "b c k"]:
    """The rows that have these innovations: draws from N(0, C), for standard normal ones."""

    def step(m: Array, item: tuple[Factor, Array]) -> tuple[Array, Array]:
        (L, U, W, A, _), e = item
        return matmul(A, m) + matmul(W.T, e), matmul(U, m) + matmul(L, e)

    return _scan(step, _no_state(factors, e.shape[2]), (factors, e))[1]


# The filter for any sum of chains, which takes the times in blocks.


class _Span(NamedTuple):
    """A block's times, which lie between the last one of the block before and its own last."""

    t: Float[Array, " c"]
    noise: Float[Array, " c"]
    real: Bool[Array, " c"]  # false in the padding
    start: Float[Array, ""]
    end: Float[Array, ""]

    def at(self, process: Process) -> At:
        return At(self.t, [jnp.where(self.real[:, None], v, 0) for v in process.at(self.t).values])

    def shared(self, process: Process, factor: Factor, at: At) -> "_Shared":
        """For times in this block."""
        u = process.ahead(at, self.start)
        known = matmul(u, factor.D)
        w = factor.whiten(process.covariance(self.at(process), at) - matmul(factor.U, known.T)).T
        z = process.behind(at, self.end) - matmul(known, factor.A.T) - matmul(w, factor.W)
        left = process.variance(at) - jnp.sum(u * known, axis=1) - jnp.sum(w**2, axis=1)
        return _Shared(u, w, z, left)


class _Shared(NamedTuple):
    """What f at some times of a block shares with the past, with that block and with the future."""

    past: Float[Array, "m s"]
    block: Float[Array, "m c"]
    future: Float[Array, "m s"]
    left: Float[Array, " m"]  # its variance, given the first two

    def mean(self, sweeps: Sweeps) -> Float[Array, "m p"]:
        known = matmul(self.past, sweeps.m) + matmul(self.block, sweeps.e)
        return known + matmul(self.future, sweeps.r)

    def variance(self, N: Float[Array, "s s"]) -> Float[Array, " m"]:
        return self.left - jnp.sum(matmul(self.future, N) * self.future, axis=-1)


class _Series(NamedTuple):
    """A process at some times, which are sorted and cut into blocks of up to `length`."""

    process: Process
    order: Array
    spans: _Span
    length: int

    @classmethod
    def of(cls, process: Process, t: Array, noise: Array, order: Array, length: int) -> Self:
        t, noise = to_tiles((t[order], noise[order]), length, mode="edge")
        real = to_tiles(jnp.ones(len(order), bool), length)
        edges = jnp.pad(t[:-1, -1], 1, constant_values=(-jnp.inf, jnp.inf))
        return cls(process, order, _Span(t, noise, real, edges[:-1], edges[1:]), length)

    def split(self, rows: Array) -> Array:
        return to_tiles(rows[self.order], self.length)

    def join(self, blocks: Array) -> Array:
        return unsort(blocks.reshape(-1, *blocks.shape[2:])[: len(self.order)], self.order)

    def blocks(self, jitter: Any = 0) -> Callable[[_Span], Block]:
        def block(span: _Span) -> Block:
            process, at = self.process, span.at(self.process)
            # This variance gives a zero in the padding the density 1.
            noise = jnp.where(span.real, span.noise + jitter, 0.5 / math.pi)
            return Block(
                add_diagonal(process.covariance(at, at), noise),
                process.ahead(at, span.start),
                process.behind(at, span.end),
                process.transition(span.end - span.start),
            )

        return block

    def log_density(self, y: Array, jitter: Any = 0) -> Array:
        return log_density(self.blocks(jitter), self.spans, self.split(y))

    def factors(self, jitter: Any = 0) -> Factor:
        return factorise(self.blocks(jitter), self.spans)

    def least_jitter(self) -> Array:
        held = jax.tree.map(lambda x: jax.lax.stop_gradient(x) if eqx.is_array(x) else x, self)
        process, t = held.process, held.spans.t.ravel()
        scale = jnp.mean(map_rows(lambda t: process.variance(process.at(t)), t, 4096))
        zeros = jnp.zeros((len(self.order), 1), t.dtype)
        return least_jitter(lambda jitter: jnp.isfinite(held.log_density(zeros, jitter)), scale)


def _block_length(process: Process) -> int:
    """A block costs the cube of the state's size, so a large state takes long ones."""
    size = len(jax.eval_shape(process.transition, process.origin))
    return max(tile_size() // 16, min(256, size // 64 * 32))


def _process(kernel: Kernel, t: Array, harmonics: int | tuple[int, ...]) -> Process:
    return Process(truncated(kernel._markov(), harmonics), jax.lax.stop_gradient(t[0]))


def _draws(key: PRNGKeyArray, process: Process, t: Array, count: int) -> Float[Array, "m count"]:
    """From the prior, with the least jitter that they need."""
    series = _Series.of(process, t, jnp.zeros_like(t), jnp.argsort(t), _block_length(process))
    normals = jax.random.normal(key, (*series.spans.t.shape, count), t.dtype)
    return series.join(correlate(series.factors(series.least_jitter()), normals))


class Swept(Conditioned):
    """The posterior of `Blockwise`: for each block of times, what its past and its future say."""

    kernel: Kernel
    order: Array
    residual: Float[Array, "n p"]
    noise: Float[Array, " n"]
    factors: tuple[Array, ...]
    sweeps: tuple[Array, ...]
    N: Float[Array, "b s s"]
    harmonics: int | tuple[int, ...] = eqx.field(static=True)
    length: int = eqx.field(static=True)
    parts: tuple[int, ...] = eqx.field(static=True)  # the chains that are predicted
    column: int = eqx.field(static=True)

    def _series(self) -> _Series:
        process = _process(self.kernel, t := self.centers[:, self.column], self.harmonics)
        return _Series.of(process, t, self.noise, self.order, self.length)

    def _predicted(self, process: Process, t: Array) -> At:
        return At(t, [values * (i in self.parts) for i, values in enumerate(process.at(t).values)])

    def _swept(self, B: Float[Array, "n k"]) -> Sweeps:
        return sweep(Factor(*self.factors), self._series().split(B))

    def restricted(self, kernel: Sum, indices: tuple[int, ...]) -> Self:
        return replace(self, parts=among(self.parts, kernel, indices))

    def moments(self, kernel: Kernel, X: Array) -> tuple[Array, Array]:
        kernel._markov()  # which refuses observations
        series = self._series()
        blocks = series.spans, Factor(*self.factors), Sweeps(*self.sweeps), self.N

        def one(t: Array) -> tuple[Array, Array]:
            span, factor, sweeps, N = take(blocks, jnp.searchsorted(series.spans.end[:-1], t))
            shared = span.shared(series.process, factor, self._predicted(series.process, t[None]))
            return shared.mean(sweeps)[0], shared.variance(N)[0]

        numbers = sum(leaf[0].size for leaf in jax.tree.leaves(blocks))
        return map_rows(jax.vmap(one), X[:, self.column], max(1, 4 * tile_size() ** 2 // numbers))

    def covariance(self, kernel: Kernel, X: Array) -> Array:
        series = self._series()
        process, at = series.process, self._predicted(series.process, X[:, self.column])

        def cross(span: _Span) -> Array:
            return process.covariance(span.at(process), at)

        known = explained(Factor(*self.factors), cross, series.spans, len(X))
        return process.covariance(at, at) - known

    def sample(self, key: PRNGKeyArray, kernel: Kernel, X: Array, count: int) -> Array:
        # Matheron's rule: a prior draw, plus the posterior mean of the data less its own.
        (chains, origin), (n, p) = self._series().process, self.residual.shape
        keys = jax.random.split(key, 3)
        own, t = [chains[i] for i in self.parts], self.centers[:, self.column]
        prior = _draws(
            keys[0], Process(own, origin), jnp.concatenate([t, X[:, self.column]]), count * p
        )
        seen = with_noise(keys[1], prior[:n], self.noise + self.jitter)
        if others := [chain for i, chain in enumerate(chains) if i not in self.parts]:
            seen += _draws(keys[2], Process(others, origin), t, count * p)
        missed = replace(self, sweeps=self._swept(jnp.tile(self.residual, count) - seen))
        return as_draws(prior[n:] + missed.moments(kernel, X)[0], count)

    def _explained(self, key: PRNGKeyArray, kernel: Kernel, values: Array) -> Array:
        return self._series().join(
            self._swept(with_noise(key, values, self.noise + self.jitter)).alpha
        )


class Blockwise(Inference):
    """`StateSpace` for a state of any size. It has the rounding errors of `Exact`."""

    column: int = eqx.field(static=True)
    harmonics: int | tuple[int, ...] = eqx.field(static=True)

    def _series(self, kernel: Kernel, X: Array, noise: Array) -> _Series:
        process = _process(kernel, t := X[:, self.column], self.harmonics)
        return _Series.of(process, t, noise, by_time(t, noise), _block_length(process))

    def _evidence(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Evidence:
        return Evidence(self._series(kernel, X, noise).log_density(residual))

    def _condition(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Swept:
        series = self._series(kernel, X, noise)
        factors = series.factors(jitter := series.least_jitter())
        sweeps, N = (
            sweep(factors, series.split(residual)),
            information(factors),
        )
        data = kernel, series.order, residual, noise
        parts = tuple(range(len(series.process.chains)))
        layout = self.harmonics, series.length, parts, self.column
        return Swept(
            X, series.join(sweeps.alpha), jitter, *data, tuple(factors), tuple(sweeps), N, *layout
        )

    def _solved(self, kernel: Kernel, X: Array, B: Array, noise: Array) -> Array:
        series = self._series(kernel, X, noise)
        return series.join(sweep(series.factors(), series.split(B)).alpha)

    def _smoother(self, kernel: Kernel, X: Array, noise: Array) -> Smoother:
        series = self._series(kernel, X, noise)
        process, spans, factors = series.process, series.spans, series.factors()
        shared = jax.lax.map(
            lambda b: b[0].shared(process, b[1], b[0].at(process)), (spans, factors)
        )

        def solve(B: Array) -> tuple[Array, Array]:
            sweeps = sweep(factors, series.split(B))
            return series.join(shared.mean(sweeps)), series.join(sweeps.alpha)

        def log_det() -> Array:
            pivots = jnp.diagonal(factors.L, axis1=1, axis2=2)
            return jnp.sum(jnp.log(pivots**2 / spans.noise), where=spans.real)

        return Smoother(solve, lambda: series.join(shared.variance(information(factors))), log_det)

    def _sample_prior(
        self, key: PRNGKeyArray, kernel: Kernel, X: Array, count: int, p: int
    ) -> Array:
        process = _process(kernel, t := X[:, self.column], self.harmonics)
        return as_draws(_draws(key, process, t, count * p), count)

    def _leave_one_out(
        self, kernel: Kernel, X: Array, residual: Array, noise: Array
    ) -> tuple[Array, Array]:
        series = self._series(kernel, X, noise)
        factors = series.factors()
        alpha = series.join(sweep(factors, series.split(residual)).alpha)
        pairs = factors, information(factors)
        variance = 1 / series.join(jax.lax.map(lambda pair: pair[0].precision(pair[1]), pairs))
        return alpha * variance[:, None], variance
