"""The Kalman filter that takes a time at a step, with its adjoint and its recursions."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxkern.core.arrays import along
from jaxkern.kernels.algebra import Sum
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import pivots_hold
from jaxkern.runtime.tiles import count_rows

# Recursions over a sequence of small matrices, each of which starts from zero.
#
# A CPU takes the steps one by one. An accelerator composes them pairwise, in a logarithmic number
# of rounds, because each kind of step is closed under composition.


def times(*factors: Array) -> Array:
    """The product of stacks of small matrices, as elementwise work that XLA fuses."""

    def pair(a: Array, b: Array) -> Array:
        terms = (a[..., :, k, None] * b[..., None, k, :] for k in range(a.shape[-1]))
        return functools.reduce(jnp.add, terms)

    return functools.reduce(pair, factors)


def _one_by_one(step: Any, start: Array, steps: Any, reverse: bool = False) -> Array:
    return jax.lax.scan(lambda x, s: (step(x, s),) * 2, start, steps, reverse=reverse)[1]


def _by_doubling(compose: Any, steps: Any, reverse: bool = False) -> Any:
    """Each step composed with all those before it. Round j joins runs that are 2ʲ apart."""
    n = count_rows(steps)
    places = jnp.arange(n)[::-1] if reverse else jnp.arange(n)

    def join(runs: Any, distance: Array) -> tuple[Any, None]:
        earlier = jax.tree.map(lambda a: jnp.roll(a, -distance if reverse else distance, 0), runs)
        growing = (places >= distance)[:, None, None]
        return jax.tree.map(
            functools.partial(jnp.where, growing), compose(earlier, runs), runs
        ), None

    return jax.lax.scan(jax.checkpoint(join), steps, 2 ** jnp.arange((n - 1).bit_length()))[0]


def _affine(step: Any, F: Array, B: Array, reverse: bool) -> Array:
    def compose(first: Any, second: Any) -> Any:
        return times(second[0], first[0]), step(first[1], second)

    return jax.lax.platform_dependent(
        cpu=lambda: _one_by_one(step, jnp.zeros_like(B[0]), (F, B), reverse),
        default=lambda: _by_doubling(compose, (F, B), reverse)[1],
    )


def linear_recursion(
    F: Float[Array, "n d d"], B: Float[Array, "n d p"], *, reverse: bool = False
) -> Float[Array, "n d p"]:
    """xₜ = Fₜ xₜ₋₁ + Bₜ, or with xₜ₊₁ in `reverse`."""
    return _affine(lambda x, s: times(s[0], x) + s[1], F, B, reverse)


def quadratic_recursion(
    F: Float[Array, "n d d"], B: Float[Array, "n d d"], *, reverse: bool = False
) -> Float[Array, "n d d"]:
    """Xₜ = Fₜ Xₜ₋₁ Fₜᵀ + Bₜ, or with Xₜ₊₁ in `reverse`."""
    return _affine(lambda X, s: times(s[0], X, s[0].mT) + s[1], F, B, reverse)


def observe(P: Array, noise: Array, M: Array) -> Array:
    """(I − k e₀ᵀ) M, for the gain k of observing coordinate 0 of a state with covariance P.

    Row 0 is a product and not a difference, so that it keeps its digits as the noise vanishes.
    """
    noise = noise[..., None, None]
    precision = 1 / (P[..., :1, :1] + noise)
    kept = jnp.where(jnp.isinf(noise), 1, jnp.where(jnp.isinf(noise), 0, noise) * precision)
    first = jnp.arange(P.shape[-1])[:, None] == 0
    return jnp.where(first, kept * M, M - P[..., :, :1] * precision * M[..., :1, :])


def _observed_covariance(P: Array, noise: Array) -> Array:
    after = observe(P, noise, P)
    index = jnp.arange(P.shape[-1])
    return jnp.where(index[:, None] <= index, after, after.mT)


def riccati_recursion(
    A: Float[Array, "n d d"], Q: Float[Array, "n d d"], noise: Float[Array, " n"]
) -> Float[Array, "n d d"]:
    """Pₜ: the covariance Aₜ Pₜ₋₁ Aₜᵀ + Qₜ, after coordinate 0 is observed with the given noise."""

    def step(P: Array, s: Any) -> Array:
        return _observed_covariance(times(s[0], P, s[0].mT) + s[1], s[2])

    return jax.lax.platform_dependent(
        cpu=lambda: _one_by_one(step, jnp.zeros_like(Q[0]), (A, Q, noise)),
        default=lambda: _riccati_by_doubling(A, Q, noise),
    )


def _eliminate(M: Float[Array, "n d d"], B: Float[Array, "n d k"]) -> Float[Array, "n d k"]:
    """M⁻¹B by Gauss–Jordan steps with pivoting, as elementwise work. A TPU has no LU in float64."""
    d = M.shape[-1]
    rows = jnp.arange(d)[:, None]

    def step(j: Array, both: Array) -> Array:
        sizes = jnp.where(rows >= j, jnp.abs(both[:, :, j, None]), -1)
        chosen = rows == jnp.argmax(sizes, axis=1, keepdims=True)
        pivot = jnp.sum(jnp.where(chosen, both, 0), axis=1, keepdims=True)
        both, pivot = jnp.where(chosen, both[:, j, None], both), pivot / pivot[:, :, j, None]
        return jnp.where(rows == j, pivot, both - both[:, :, j, None] * pivot)

    return jax.lax.fori_loop(0, d, step, jnp.concatenate([M, B], axis=-1))[..., d:]


def _riccati_by_doubling(A: Array, Q: Array, noise: Array) -> Array:
    # Särkkä and García-Fernández (2021): a run of steps maps P to F (P⁻¹ + J)⁻¹ Fᵀ + C.
    def compose(first: Any, second: Any) -> Any:
        (F1, C1, J1), (F2, C2, J2) = first, second
        system = jnp.eye(A.shape[-1], dtype=A.dtype) + times(C1, J2)
        F, C = jnp.split(_eliminate(system, jnp.concatenate([F1, C1], -1)), 2, axis=-1)
        return times(F2, F), times(F2, C, F2.mT) + C2, times(F1.mT, J2, F) + J1

    J = times(A[:, :1].mT, A[:, :1]) / (Q[:, :1, :1] + noise[:, None, None])
    steps = observe(Q, noise, A), _observed_covariance(Q, noise), J
    return _by_doubling(compose, steps)[1]


# The Kalman filter and its adjoint, for xₜ = Aₜ xₜ₋₁ + N(0, Qₜ) and yₜ = xₜ[0] + N(0, noiseₜ).
#
# The backward pass is that of Bryson and Frazier, which inverts no matrix, so that steps of length
# zero and observations without noise need no special care. Infinite noise marks a step with no
# observation. The process is stationary, and starts with A₀ = 0. C is the covariance of all the yₜ.


def previous(values: Array) -> Array:
    """Row t − 1 at row t, and zero at the first."""
    return jnp.concatenate([jnp.zeros_like(values[:1]), values[:-1]])


def following(values: Array) -> Array:
    """Row t + 1 at row t, and zero at the last."""
    return jnp.concatenate([values[1:], jnp.zeros_like(values[:1])])


class Filter(NamedTuple):
    """The part of the filter that does not depend on the observed values."""

    A: Float[Array, "n d d"]
    P: Float[Array, "n d d"]  # the covariance of xₜ, given y up to t
    s: Float[Array, " n"]  # the variance of yₜ given the earlier ones: C's squared Cholesky pivot
    k: Float[Array, "n d 1"]  # the gain
    G: Float[Array, "n d d"]  # I − k e₀ᵀ
    factorises: Bool[Array, ""]  # whether C is numerically positive definite

    def forward(self, y: Float[Array, "n p"]) -> tuple[Float[Array, "n d p"], Float[Array, "n p"]]:
        """m, the mean of xₜ given y up to t, and v, each yₜ less its forecast."""
        m = linear_recursion(times(self.G, self.A), self.k * y[:, None])
        return m, y - times(self.A[:, :1], previous(m))[:, 0]

    def backward(self, v: Float[Array, "n p"]) -> tuple[Float[Array, "n d p"], Float[Array, "n p"]]:
        """r, the log density's slope in the forecast of xₜ, and α = C⁻¹y."""
        ahead, scaled = following(self.A), v / self.s[:, None]
        own = jnp.pad(scaled[:, None], ((0, 0), (0, self.A.shape[1] - 1), (0, 0)))
        r = linear_recursion(times(ahead, self.G).mT, own, reverse=True)
        return r, scaled - times(times(ahead, self.k).mT, following(r))[:, 0]

    def information(self) -> tuple[Float[Array, "n d d"], Float[Array, " n"]]:
        """N, the covariance of r, and the diagonal of C⁻¹."""
        ahead, rest = following(self.A), (0, self.A.shape[1] - 1)
        own = jnp.pad(1 / self.s[:, None, None], ((0, 0), rest, rest))
        N = quadratic_recursion(times(ahead, self.G).mT, own, reverse=True)
        gain = times(ahead, self.k)
        return N, 1 / self.s + times(gain.mT, following(N), gain)[:, 0, 0]


def kalman_filter(A: Array, Q: Array, noise: Array) -> Filter:
    """Run the filter's covariances."""
    P = riccati_recursion(A, Q, noise)
    forecast = times(A, previous(P), A.mT) + Q
    s = forecast[:, 0, 0] + noise
    G = observe(forecast, noise, jnp.eye(A.shape[1], dtype=A.dtype))
    # With some negative noise, the posterior is proper just when C has as many negative pivots.
    holds = pivots_hold(jnp.sqrt(jnp.abs(s)), Q[0, 0, 0] + jnp.abs(noise))
    holds &= jnp.sum(s < 0) == jnp.sum(noise < 0)
    return Filter(A, P, s, forecast[:, :, :1] / s[:, None, None], G, holds)


def _value(f: Filter, v: Array) -> Array:
    terms = jnp.sum(v**2, axis=1) / f.s + v.shape[1] * jnp.log(2 * math.pi * jnp.abs(f.s))
    value = -0.5 * jnp.sum(terms)
    return jnp.where(f.factorises & ~jnp.isnan(value), value, -jnp.inf)


@jax.custom_jvp
def log_density(
    A: Float[Array, "n d d"],
    Q: Float[Array, "n d d"],
    noise: Float[Array, " n"],
    y: Float[Array, "n p"],
) -> Float[Array, ""]:
    """Σⱼ log N(y[:, j]; 0, C), or −inf where C does not factorise."""
    f = kalman_filter(A, Q, noise)
    return _value(f, f.forward(y)[1])


@log_density.defjvp
def _log_density_jvp(primals: Any, tangents: Any) -> Any:
    # The backward pass is the filter's adjoint, so nothing is differentiated through a recursion.
    A, Q, noise, y = primals
    f, p = kalman_filter(A, Q, noise), y.shape[1]
    m, v = f.forward(y)
    (r, alpha), (N, precision) = f.backward(v), f.information()
    W = _outer(r, r) - p * N  # twice the slope in the forecast's covariance
    slopes = (
        _outer(r, previous(m)) + times(W, A, previous(f.P)),
        0.5 * W,
        0.5 * (jnp.sum(alpha**2, axis=1) - p * precision),
        -alpha,
    )
    tangent = along(slopes, tangents)
    return _value(f, v), tangent * jnp.where(f.factorises, 1, jnp.nan).astype(y.dtype)


def _outer(a: Array, b: Array) -> Array:
    return jnp.sum(a[:, :, None] * b[:, None], axis=-1)


# What both filters do with their rows and their kernel.


def time_column(kernel: Kernel, X: Array) -> int:
    """The one column that the kernel reads."""
    kernel._markov()  # which refuses a kernel that has no finite state
    columns: Any = list(kernel._coordinates(X, tuple(range(X.shape[1])))) or [0]
    if len(columns) > 1:
        raise ValueError(
            f"X has shape {X.shape}, but StateSpace needs a kernel that reads one input column, "
            "such as Columns(Matern32(), [0]); a Trend may read the others. For several, use "
            "inference=Exact(), Vecchia(), Iterative() or Sparse(points)."
        )
    return columns[0]


def by_time(t: Array, noise: Array) -> Int[Array, " n"]:
    """The rows by time. Among ties the least noisy is first, which an accelerator's scan needs."""
    t, noise = jax.lax.stop_gradient((t, noise))
    rows = jnp.arange(len(t))
    rising = jnp.where(t[1:] == t[:-1], noise[1:] >= noise[:-1], t[1:] > t[:-1])
    return jax.lax.cond(
        rising.all(), lambda: rows, lambda: jax.lax.sort((t, noise, rows), 0, True, 2)[2]
    )


def unsort(values: Array, order: Array) -> Array:
    """The inverse of `values[order]`."""
    return jnp.zeros_like(values).at[order].set(values, unique_indices=True)


def among(parts: tuple[int, ...], kernel: Sum, indices: tuple[int, ...]) -> tuple[int, ...]:
    """Of the numbers of a sum's chains, those that belong to the kernels at `indices`."""
    owners = [i for i, part in enumerate(kernel.kernels) for _ in part._markov()]
    return tuple(part for part, owner in zip(parts, owners, strict=True) if owner in indices)
